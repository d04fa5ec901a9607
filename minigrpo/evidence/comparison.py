"""Scores of the same rows before and after training -> the figures of eval.json."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from ..task import Example, Score, Task
from ..task.scoring import checked_scores, measures
from .stats import interval, normal_interval, sign_test, t_quantile
from .tables import is_logarithm, is_share

SIGNIFICANT = 0.05
MAX_PARTS, LEAST_IN_A_PART = 20, 2

Intervals = dict[str, tuple[float, float]]


def describe(scores: Sequence[Score]) -> tuple[dict[str, float], Intervals]:
    """Each measure's mean, and its interval. A reward that is 0 throughout is no share: it may be out of 100."""
    values = measures(scores)
    intervals = {k: (interval if is_share(k) or set(v) == {0, 1} else normal_interval)(v) for k, v in values.items()}
    return {name: fmean(v) for name, v in values.items()}, intervals


def batch_intervals(task: Task, examples: list[Example], texts: list[str], means: dict[str, float]) -> Intervals:
    """For metrics that have one value a batch, and so none a row: from how they vary between parts of the rows."""
    count = min(MAX_PARTS, len(examples) // LEAST_IN_A_PART)
    parts = [checked_scores(task, examples[n::count], texts[n::count])[0].metrics for n in range(count)]
    intervals = {}
    for name in task.batch_metrics & means.keys():
        if len(set(values := [part[name] for part in parts if name in part])) > 1:
            margin = t_quantile(0.95, len(values) - 1) * stdev(values) / math.sqrt(len(values))
            if abs(fmean(values) - means[name]) <= margin:  # a count or a maximum depends on the batch's size
                intervals[name] = (means[name] - margin, means[name] + margin)
    return intervals


def change(before: Sequence[Score], after: Sequence[Score]) -> dict[str, Any]:
    """The paired difference in accuracy; or in reward, for a task without verdicts."""
    pairs = list(zip(before, after, strict=True))
    if any((a.verdict or b.verdict) and a.graded for a, b in pairs):
        measure, gains = "accuracy", [float(b.right) - a.right for a, b in pairs if a.graded]
    else:
        measure = "reward"
        gains = [b.reward - a.reward for a, b in pairs if a.reward is not None and b.reward is not None] or [0.0]
    fixed, broken = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    p, difference = sign_test(fixed, broken), fmean(gains)
    limit = 1.0 if measure == "accuracy" else math.inf
    real = p < SIGNIFICANT and (fixed - broken) * difference > 0
    return {
        "measure": measure,
        "difference": difference,
        "interval": tuple(max(-limit, min(limit, bound)) for bound in normal_interval(gains)),
        "fixed": fixed,
        "broken": broken,
        "p": p,
        "verdict": ("better" if difference > 0 else "worse") if real else "within noise" if any(gains) else "no change",
    }


def both_correct(before: Sequence[Score], after: Sequence[Score]) -> dict[str, Any]:
    """Metrics that only right answers have, such as a query's cost, on the rows that both models got right.

    Averaged over all of a model's right answers, they would rise just because it learned the harder questions.
    """
    pairs = [(a, b) for a, b in zip(before, after, strict=True) if a.right and b.right]
    others = {name for score in (*before, *after) if not score.right for name in score.metrics}
    result: dict[str, Any] = {"rows": len(pairs)}
    for side, scores in zip(("before", "after"), zip(*pairs, strict=True), strict=False):
        kept = {k: v for k, v in measures(scores).items() if k not in others and not k.endswith(("accuracy", "reward"))}
        result[side] = {name: fmean(values) for name, values in kept.items()}
    for name in filter(is_logarithm, result.get("after", ())):
        if changes := [b.metrics[name] - a.metrics[name] for a, b in pairs if name in a.metrics and name in b.metrics]:
            result.setdefault("change", {})[name] = (fmean(changes), *normal_interval(changes))
    return result
