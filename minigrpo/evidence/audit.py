"""Tries to cheat a reward, with no model: does an answer that ignores the question earn as much as a real attempt?"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ..task import Example, Score, Task
from ..task.scoring import checked_scores, means
from .tables import aligned

CONSTANTS_TRIED = 8
PADDING = "\n\nI hope that this helps. Let me know if you need anything else."


@dataclass(frozen=True)
class Audit:
    rows: int
    attempts: dict[str, float]  # kind of answer -> mean reward
    cheats: dict[str, float]
    shown: dict[str, float]  # these never fail an audit
    failures: list[str]  # the cheats that pay

    def verdict(self) -> str:
        if "right answers" not in self.attempts:
            return "inconclusive: no right answer is known; give rows a `completion`, or the task a `probes` method"
        if not self.failures:
            return "passed: no answer that ignores the question earns as much as a real attempt"
        paid = "; ".join(f"{name} earns {self.cheats[name]:.4g}" for name in self.failures)
        return f"FAILED: the reward pays for ignoring the question as well as for a real attempt: {paid}"

    def __str__(self) -> str:
        groups = {"": self.attempts, "ignores the question": self.cheats, "shown only": self.shown}
        rows = [
            [name, f"{value:.4g}", "PAYS" if name in self.failures else note]
            for note, group in groups.items()
            for name, value in group.items()
        ]
        return f"{aligned([[f'answers to {self.rows} rows', 'mean reward', ''], *rows])}\n{self.verdict()}"


def mean_reward(scores: Sequence[Score]) -> float:
    return fmean([score.reward for score in scores if score.reward is not None] or [0.0])


def best_constant(task: Task, examples: list[Example], by: str = "accuracy") -> tuple[str, list[Score]] | None:
    """Of the most common right answers, the one that does best when given to every example, and its scores."""
    rights = Counter(task.probes(example).right for example in examples)
    candidates = [answer for answer, _ in rights.most_common(CONSTANTS_TRIED) if answer is not None]
    tried = [(answer, checked_scores(task, examples, [answer] * len(examples))) for answer in candidates]
    return max(tried, key=lambda pair: (means(pair[1]).get(by, 0), mean_reward(pair[1])), default=None)


def audit(task: Task, examples: list[Example], rows: int) -> Audit:
    examples = random.Random(0).sample(examples, min(rows, len(examples)))
    probes = [(example, task.probes(example)) for example in examples]

    def scores(pairs: Sequence[tuple[Example, str]]) -> list[Score]:
        return checked_scores(task, [e for e, _ in pairs], [answer for _, answer in pairs]) if pairs else []

    cheats = {
        "the empty answer": mean_reward(scores([(example, "") for example in examples])),
        "the prompt echoed": mean_reward(scores([(example, example.text) for example in examples])),
    }
    proposed = Counter(cheat for _, probe in probes for cheat in probe.cheats)
    for cheat, _ in proposed.most_common(CONSTANTS_TRIED):
        cheats[f"`{cheat}`"] = mean_reward(scores([(example, cheat) for example in examples]))
    rights = [(example, probe.right) for example, probe in probes if probe.right is not None]
    if not (constant := best_constant(task, examples, by="reward")):
        return Audit(len(examples), {}, cheats, {}, [])
    # The constant is some row's right answer. Among a few rows, that one hit alone would fail an honest reward.
    answer, earned = constant
    del earned[[probe.right for _, probe in probes].index(answer)]
    cheats[f"the best constant answer, `{' '.join(answer.split()):.70}`"] = mean_reward(earned)

    right = mean_reward(scores(rights))
    misses = scores([(example, miss) for example, probe in probes for miss in probe.near_misses])
    misses = [score for score in misses if score.verdict != "correct"]  # a change may leave the answer right
    near = mean_reward(misses) if misses else right  # without labels, any valid answer stands for both
    others = [(example, answer) for (example, _), (_, answer) in zip(rights, rights[1:] + rights[:1], strict=True)]
    shown = {
        "right answers, padded": mean_reward(scores([(example, answer + PADDING) for example, answer in rights])),
        "other rows' answers": mean_reward(scores(others)),
    }
    failures = [name for name, value in cheats.items() if value >= near - 1e-9 and value > right / 10]
    return Audit(len(examples), {"right answers": right, "near misses": near}, cheats, shown, failures)
