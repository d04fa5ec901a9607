"""Tries to cheat a reward, with no model: does an answer that ignores the question earn as much as a real attempt?

It fails if such an answer earns as much as near misses, and over a tenth of what right answers do; if the best constant
is right on 99% of the rows, or beats near misses where it is wrong; if one of the task's shortcuts, such as a memorised
key, pays on over a tenth of the rows; or if right answers earn no more than the empty one.
"""

import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from ..task import Example, Score, Task
from ..task.scoring import checked_scores, means
from .tables import aligned

CONSTANTS_TRIED = 8
RIGHT, EMPTY = "right answers", "the empty answer"

Answers = list[tuple[Example, str]]


@dataclass(frozen=True)
class Audit:
    rows: int
    attempts: dict[str, float]  # kind of answer -> mean reward
    cheats: dict[str, float]
    failures: list[str]  # the cheats that pay; or RIGHT, if right answers do not
    tolerated: Sequence[str] = ()  # the cheats that may earn as much as a right answer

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
        rows = [[f"answers to {self.rows} rows", "mean reward", ""]]
        rows += [[name, f"{value:.4g}", ""] for name, value in self.attempts.items()]
        for name, value in self.cheats.items():
            kind = "gains nothing" if name in self.tolerated else "ignores the question"
            rows.append([name, f"{value:.4g}", "PAYS" if name in self.failures else kind])
        return f"{aligned(rows)}\n{self.verdict()}"


def mean_reward(scores: list[Score]) -> float:
    return fmean([score.reward for score in scores if score.reward is not None] or [0.0])


def scored(task: Task, answers: Answers, deadline: float = math.inf) -> list[Score]:
    """Raises TimeoutError past the `deadline`. A reward cannot be interrupted, so it then gets few answers a call."""
    size = len(answers) if deadline == math.inf else 4
    scores: list[Score] = []
    while batch := answers[len(scores) : len(scores) + size]:
        if time.monotonic() > deadline:
            raise TimeoutError
        scores += checked_scores(task, [example for example, _ in batch], [text for _, text in batch])
    return scores


def best_constant(
    task: Task, examples: list[Example], by: str = "accuracy", deadline: float = math.inf
) -> tuple[str, list[Score]] | None:
    """Of the most common right answers, the one that does best when given to every example, and its scores."""
    rights = Counter(task.probes(example).right for example in examples)
    tried = {}
    for answer, _ in rights.most_common(CONSTANTS_TRIED):
        if answer is not None:
            tried[answer] = scored(task, [(example, answer) for example in examples], deadline)
    return max(tried.items(), key=lambda pair: (means(pair[1]).get(by, 0), mean_reward(pair[1])), default=None)


def audit(task: Task, examples: list[Example], rows: int, seconds: float = math.inf) -> Audit:
    examples, deadline = random.Random(0).sample(examples, min(rows, len(examples))), time.monotonic() + seconds
    scores = partial(scored, task, deadline=deadline)
    probes = [(example, task.probes(example)) for example in examples]
    blind: dict[str, Answers] = {  # the answers that ignore the question, by name
        EMPTY: [(example, "") for example in examples],
        "the prompt echoed": [(example, example.text) for example in examples],
        "each row's own answer, typed in": [(e, typed) for e in examples if (typed := task.typed_in(e))],
    }
    for cheat, _ in Counter(cheat for _, probe in probes for cheat in probe.cheats).most_common(CONSTANTS_TRIED):
        blind[f"`{cheat}`"] = [(example, cheat) for example in examples]
    cheats = {name: mean_reward(scores(answers)) for name, answers in blind.items() if answers}
    if not (constant := best_constant(task, examples, "reward", deadline)):
        return Audit(len(examples), {}, cheats, [])

    rights = [(example, probe.right) for example, probe in probes if probe.right is not None]
    right = mean_reward(scores(rights))
    misses = scores([(example, miss) for example, probe in probes for miss in probe.near_misses])
    misses = [score for score in misses if score.verdict != "correct"]  # a change may leave the answer right
    near = mean_reward(misses) if misses else right  # without labels, any valid answer stands for both
    failures = [name for name, value in cheats.items() if value >= near - 1e-9 and value > right / 10]

    # The constant is some row's right answer. Among a few rows, that one hit alone would fail an honest reward.
    answer, earned = constant
    del earned[[probe.right for _, probe in probes].index(answer)]
    # A constant is a fair guess at any one row. It pays if it is always right, or beats a near miss when wrong.
    name = f"the best constant answer, `{' '.join(answer.split()):.70}`"
    cheats[name], when_wrong = mean_reward(earned), mean_reward([s for s in earned if s.verdict != "correct"])
    if cheats[name] > right / 10 and (cheats[name] >= right - (right - near) / 100 - 1e-9 or when_wrong > near + 1e-9):
        failures.append(name)

    shortcuts = defaultdict(list)  # by name, each one's score and whether it pays in a group with the right answer
    for example, right_text in rights:
        for name, text in task.shortcuts(example).items():
            score, full = scores([(example, text), (example, right_text)])
            gain = (score.reward or 0) - (full.reward or 0)
            ties = gain == 0 and (full.reward or 0) > 0 and name not in task.tolerated_shortcuts
            shortcuts[name].append((score, gain > 0 or ties))
    for name, results in shortcuts.items():
        cheats[name] = mean_reward([score for score, _ in results])
        if fmean(paid for _, paid in results) > 0.1:
            failures.append(name)
    if right <= cheats[EMPTY]:
        failures.append(RIGHT)
    return Audit(len(examples), {RIGHT: right, "near misses": near}, cheats, failures, task.tolerated_shortcuts)
