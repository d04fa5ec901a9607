"""Scores of the same rows before and after training -> the figures of eval.json."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

from ..task import Score
from ..task.scoring import means, measures
from .stats import interval, normal_interval, paired_test, verdict_of
from .tables import is_logarithm, is_share


def describe(scores: Sequence[Score], batch_metrics: Collection[str] = ()) -> tuple[dict[str, float], dict[str, Any]]:
    """Each measure's mean and interval. The `batch_metrics` have no value of their own in a row, and so no interval."""
    intervals = {}
    for name, values in measures(scores).items():
        if name not in batch_metrics:
            # A reward that is 0 throughout is no share, since it may be out of 100.
            intervals[name] = interval(values) if is_share(name) or set(values) == {0, 1} else normal_interval(values)
    return means(scores), intervals


def change(before: Sequence[Score], after: Sequence[Score]) -> dict[str, Any]:
    """The paired difference in accuracy; or in reward, for a task without verdicts."""
    pairs = list(zip(before, after, strict=True))
    if any((a.verdict or b.verdict) and a.graded for a, b in pairs):
        measure, limit = "accuracy", 1.0
        gains = [float(b.right) - a.right for a, b in pairs if a.graded]
    else:
        measure, limit = "reward", math.inf
        gains = [b.reward - a.reward for a, b in pairs if a.reward is not None and b.reward is not None] or [0.0]
    p, margin = paired_test(gains)
    low, high = max(-limit, fmean(gains) - margin), min(limit, fmean(gains) + margin)
    return {
        "measure": measure,
        "difference": fmean(gains),
        "interval": (low, high) if math.isfinite(low) else None,  # JSON has no infinity
        "fixed": sum(gain > 0 for gain in gains),
        "broken": sum(gain < 0 for gain in gains),
        "p": p,
        "verdict": verdict_of(low, high) if any(gains) else "no change",
    }


def both_correct(before: Sequence[Score], after: Sequence[Score]) -> dict[str, Any]:
    """Metrics that only right answers have, such as a query's cost, on the rows that both models got right.

    Averaged over all of a model's right answers, they would rise just because it learned the harder questions.
    """
    pairs = [(a, b) for a, b in zip(before, after, strict=True) if a.right and b.right]
    others = {name for score in (*before, *after) if not score.right for name in score.metrics}
    result: dict[str, Any] = {"rows": len(pairs)}
    for side, scores in zip(("before", "after"), zip(*pairs, strict=True), strict=False):
        own = {name: mean for name, mean in means(scores).items() if not name.endswith(("accuracy", "reward"))}
        result[side] = {name: mean for name, mean in own.items() if name not in others}
    for name in filter(is_logarithm, result.get("after", ())):
        if changes := [b.metrics[name] - a.metrics[name] for a, b in pairs if name in a.metrics and name in b.metrics]:
            result.setdefault("change", {})[name] = (fmean(changes), *normal_interval(changes))
    return result
