"""What a run shows and writes at each step: metrics.jsonl, samples.jsonl, the progress bar and warnings."""

import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from tqdm import tqdm

from ..backend.files import append_lines, read_lines
from ..backend.setup import Setup
from ..errors import unknown
from ..task.scoring import means, top_answer_share
from ..trainer import Step
from .alerts import alerts
from .folder import rewind
from .trackers import open_tracker


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


class Log:
    def __init__(self, folder: Path, setup: Setup, done: int, stack: ExitStack) -> None:
        """Continue the logs after step `done`. `stack` closes the bar and the trackers."""
        self.folder, self.setup, config = folder, setup, setup.config
        rewind(folder, done)
        self.history = list(read_lines(folder / "metrics.jsonl"))
        self.warned: set[str] = set()
        self.trackers = [open_tracker(name, folder, config, done, stack) for name in config.trackers]
        self.bar = stack.enter_context(tqdm(total=config.steps, initial=done, unit="step", smoothing=0.1))

    def record(self, step: Step, extra: dict[str, float]) -> None:
        scores = [score for group in step.groups for score in group.scores]
        completions = [ids for group in step.groups for ids in group.completions]
        texts = [self.setup.decode(ids) for ids in completions]
        rewards = [score.reward for score in scores if score.reward is not None]
        verdicts = Counter(score.verdict for score in scores if score.verdict)
        line: dict[str, Any] = {"step": step.number, "reward": None} | means(scores) | step.metrics | extra
        line |= {
            "seconds": sum(value for name, value in step.metrics.items() if name.endswith("_seconds")),
            "reward_std": pstdev(rewards or [0.0]),
            "flat_share": fmean(len({s.reward for s in group.scores} - {None}) < 2 for group in step.groups),
            "completion_length": fmean(map(len, completions)),
            "cut_off_share": fmean(ids[-1] not in self.setup.tokenizer.stop_ids for ids in completions),
            "top_answer_share": top_answer_share(scores, texts),
            **{f"verdict/{verdict}": count / len(scores) for verdict, count in sorted(verdicts.items())},
        }
        places = [(g, group.example) for g, group in enumerate(step.groups) for _ in group.scores]
        samples = [
            {"step": step.number, "group": g, "source": example.source, "prompt": example.text, "completion": text}
            | {"reward": score.reward, "advantage": advantage, "verdict": score.verdict, "reason": score.reason}
            for (g, example), text, score, advantage in zip(
                places, texts, scores, step.advantages.flatten().tolist(), strict=True
            )
        ]
        append_lines(self.folder / "samples.jsonl", samples)
        append_lines(self.folder / "metrics.jsonl", [line])
        for track in self.trackers:
            track(line)
        self.history.append(line)
        self.show(line)

    def show(self, line: dict[str, Any]) -> None:
        chosen = self.setup.config.validation
        self.bar.set_postfix({name: line[name] for name in ("reward", "kl", *chosen) if name in line}, refresh=False)
        self.bar.update()
        for message in alerts(self.history):
            self.warn(message)
        if len(self.history) == 1:
            for name in set(chosen) - set(line):
                self.warn(f"not shown until it is measured: {unknown('validation metric', name, line)}")

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            say(f"warning: {message}.")
