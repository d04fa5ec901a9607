"""Tries to cheat a reward, with no model: does an answer that ignores the question earn as much as a real attempt?

It fails if such an answer earns as much as near misses, and over a tenth of what right answers do; if the best constant
is right on 99% of the rows, or beats near misses where it is wrong; if a memorised key or the first row earns as much
as the right answer on over a tenth of the rows; or if right answers earn no more than the empty one.
"""

import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from ..task import Example, Score, Task
from ..task.scoring import checked_scores, means
from .tables import aligned

CONSTANTS_TRIED = 8
RIGHT = "right answers"
PADDING = "\n\nI hope that this helps. Let me know if you need anything else."


@dataclass(frozen=True)
class Audit:
    rows: int
    attempts: dict[str, float]  # kind of answer -> mean reward
    cheats: dict[str, float]
    shown: dict[str, float]  # these never fail an audit
    failures: list[str]  # the cheats that pay; or RIGHT, if right answers do not

    def verdict(self) -> str:
        if RIGHT not in self.attempts:
            return "inconclusive: no right answer is known; give rows a `completion`, or the task a `probes` method"
        if not self.failures:
            return "passed: no answer that ignores the question earns as much as a real attempt"
        if RIGHT in self.failures:
            return "FAILED: right answers earn no more than the empty answer; eval.py --rescore gives the reasons"
        paid = "; ".join(f"{name} earns {self.cheats[name]:.4g}" for name in self.failures)
        return f"FAILED: the reward pays for ignoring the question as well as for a real attempt: {paid}"

    def __str__(self) -> str:
        groups = {"": self.attempts, "ignores the question": self.cheats, "shown only": self.shown}
        rows = [
            [name, f"{value:.4g}", "PAYS" if name in self.failures and name != RIGHT else note]
            for note, group in groups.items()
            for name, value in group.items()
        ]
        return f"{aligned([[f'answers to {self.rows} rows', 'mean reward', ''], *rows])}\n{self.verdict()}"


def mean_reward(scores: Sequence[Score]) -> float:
    return fmean([score.reward for score in scores if score.reward is not None] or [0.0])


Pairs = Iterable[tuple[Example, str]]


def scorer(task: Task, seconds: float) -> Callable[[Pairs], list[Score]]:
    """A function that scores answers, and raises TimeoutError rather than run past `seconds` from now."""
    deadline, slowest = time.monotonic() + seconds, 0.0

    def scores(pairs: Pairs) -> list[Score]:
        nonlocal slowest
        result: list[Score] = []
        pending, size = iter(pairs), None if math.isinf(seconds) else 1
        while (started := time.monotonic()) + 2 * slowest < deadline:
            if not (part := list(islice(pending, size))):
                return result
            result += checked_scores(task, [example for example, _ in part], [answer for _, answer in part])
            slowest = max(slowest, took := time.monotonic() - started)
            size = size and (2 * size if took < 0.1 else 1)  # a call cannot be cut short, so a slow one stays small
        raise TimeoutError

    return scores


def best_constant(
    task: Task, examples: list[Example], by: str = "accuracy", scores: Callable[[Pairs], list[Score]] | None = None
) -> tuple[str, list[Score]] | None:
    """Of the most common right answers, the one that does best when given to every example, and its scores."""
    rights, scores = Counter(task.probes(example).right for example in examples), scores or scorer(task, math.inf)
    candidates = [answer for answer, _ in rights.most_common(CONSTANTS_TRIED) if answer is not None]
    tried = [(answer, scores([(example, answer) for example in examples])) for answer in candidates]
    return max(tried, key=lambda pair: (means(pair[1]).get(by, 0), mean_reward(pair[1])), default=None)


def audit(task: Task, examples: list[Example], rows: int, seconds: float = math.inf) -> Audit:
    examples, scores = random.Random(0).sample(examples, min(rows, len(examples))), scorer(task, seconds)
    probes = [(example, task.probes(example)) for example in examples]
    cheats = {
        "the empty answer": mean_reward(scores([(example, "") for example in examples])),
        "the prompt echoed": mean_reward(scores([(example, example.text) for example in examples])),
    }
    if typed := scores((example, answer) for example in examples if (answer := task.typed_in(example))):
        cheats["each row's own answer, typed in"] = mean_reward(typed)
    proposed = Counter(cheat for _, probe in probes for cheat in probe.cheats)
    for cheat, _ in proposed.most_common(CONSTANTS_TRIED):
        cheats[f"`{cheat}`"] = mean_reward(scores([(example, cheat) for example in examples]))
    rights = [(example, probe.right) for example, probe in probes if probe.right is not None]
    if not (constant := best_constant(task, examples, "reward", scores)):
        return Audit(len(examples), {}, cheats, {}, [])
    answer, earned = constant
    # The constant is some row's right answer. Among a few rows, that one hit alone would fail an honest reward.
    del earned[[probe.right for _, probe in probes].index(answer)]

    right = mean_reward(right_scores := scores(rights))
    misses = scores([(example, miss) for example, probe in probes for miss in probe.near_misses])
    misses = [score for score in misses if score.verdict != "correct"]  # a change may leave the answer right
    near = mean_reward(misses) if misses else right  # without labels, any valid answer stands for both
    others = [(example, answer) for (example, _), (_, answer) in zip(rights, rights[1:] + rights[:1], strict=True)]
    shown = {
        "right answers, padded": mean_reward(scores([(example, answer + PADDING) for example, answer in rights])),
        "other rows' answers": mean_reward(scores(others)),
    }
    failures = [name for name, value in cheats.items() if value >= near - 1e-9 and value > right / 10]
    # A constant is a fair guess at any one row. It pays if it is always right, or beats a near miss when wrong.
    name = f"the best constant answer, `{' '.join(answer.split()):.70}`"
    cheats[name], when_wrong = mean_reward(earned), mean_reward([s for s in earned if s.verdict != "correct"])
    if cheats[name] > right / 10 and (cheats[name] >= right - (right - near) / 100 - 1e-9 or when_wrong > near + 1e-9):
        failures.append(name)

    tried: dict[str, list[tuple[Score, Score]]] = defaultdict(list)  # by name, beside the right answer's score
    for (example, _), full in zip(rights, right_scores, strict=True):
        shortcuts = task.shortcuts(example)
        for name, score in zip(shortcuts, scores((example, text) for text in shortcuts.values()), strict=True):
            tried[name].append((score, full))
    for name, pairs in tried.items():
        cheats[name] = mean_reward([score for score, _ in pairs])
        failures += [name] * (fmean(mean_reward([score]) >= mean_reward([full]) > 0 for score, full in pairs) > 0.1)
    failures += [RIGHT] * (right <= cheats["the empty answer"])
    return Audit(len(examples), {RIGHT: right, "near misses": near}, cheats, shown, failures)
