"""What a run shows and writes at each step: metrics.jsonl, samples.jsonl, the progress bar and warnings."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from tqdm import tqdm

from ..backend.files import append_lines, read_lines
from ..backend.setup import Setup
from ..errors import say, unknown
from ..task.scoring import means, top_answer_share
from ..trainer import Step
from .alerts import alerts
from .collecting import is_flat
from .folder import rewind
from .trackers import open_tracker


class Log:
    def __init__(self, folder: Path, setup: Setup, done: int, stack: ExitStack) -> None:
        """Continue the logs after step `done`. `stack` closes the bar and the trackers."""
        self.folder, self.setup, config = folder, setup, setup.config
        rewind(folder, done)
        self.history = list(read_lines(folder / "metrics.jsonl"))
        self.could_warm_start = not config.warm_start and any(map(setup.task.right_answer, setup.splits["train"][:32]))
        self.warned: set[str] = set()
        self.trackers = [open_tracker(name, folder, config, done, stack) for name in config.trackers]
        self.bar = stack.enter_context(tqdm(total=config.steps, initial=done, unit="step", smoothing=0.1))

    def record(self, step: Step, extra: dict[str, float]) -> None:
        drawn = [group.replaces or group for group in step.groups]  # resampling must not bias the policy's measures
        scores = [score for group in drawn for score in group.scores]
        completions = [ids for group in drawn for ids in group.completions]
        setup, verdicts = self.setup, Counter(score.verdict for score in scores if score.verdict)
        line: dict[str, Any] = {"step": step.number, "reward": None} | means(scores) | step.metrics | extra
        line |= {
            "seconds": sum(value for name, value in step.metrics.items() if name.endswith("_seconds")),
            "learning_rate": setup.config.rate_at(step.number),
            "reward_std": pstdev([score.reward for score in scores if score.reward is not None] or [0.0]),
            "flat_share": fmean(map(is_flat, step.groups)),
            "replaced_share": fmean(group.replaces is not None for group in step.groups),
            "all_wrong_share": fmean(all(s.verdict not in ("correct", "") for s in group.scores) for group in drawn),
            "completion_length": fmean(map(len, completions)),
            "cut_off_share": 1 - fmean(map(setup.ended, completions)),
            "top_answer_share": top_answer_share(scores, [setup.decode(ids) for ids in completions]),
            **{f"verdict/{verdict}": count / len(scores) for verdict, count in sorted(verdicts.items())},
        }
        samples = [
            {"step": step.number, "group": g, "source": group.example.source, "prompt": group.example.text}
            | {"completion": setup.decode(ids), "reward": score.reward, "advantage": advantage}
            | {"verdict": score.verdict, "reason": score.reason}
            for g, group in enumerate(step.groups)
            for ids, score, advantage in zip(group.completions, group.scores, step.advantages[g].tolist(), strict=True)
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
        if line["reward"] is None:  # a warm start has none
            return
        for message in alerts(self.history, self.could_warm_start):
            self.warn(message)
        if len(self.history) == 1:
            for name in set(chosen) - set(line):
                self.warn(f"not shown until it is measured: {unknown('validation metric', name, line)}")

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            say(f"warning: {message}.")
