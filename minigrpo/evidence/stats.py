"""Intervals and the paired test. All intervals are 95%."""

import math
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from statistics import NormalDist, fmean, stdev, variance

Z = NormalDist().inv_cdf(0.975)


def interval(values: Sequence[float]) -> tuple[float, float]:
    """For the mean: Wilson's interval if the values are all 0 or 1, else the normal one."""
    n, mean = len(values), fmean(values)
    if not set(values) <= {0, 1}:
        return normal_interval(values)
    centre = (mean + Z**2 / (2 * n)) / (1 + Z**2 / n)
    margin = Z * math.sqrt(mean * (1 - mean) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def normal_interval(values: Sequence[float]) -> tuple[float, float]:
    margin = Z * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return fmean(values) - margin, fmean(values) + margin


def difference_over_seeds(
    ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]], comparisons: int = 1
) -> tuple[float, float, float]:
    """The difference of two means over [seed][row], and an interval for other seeds and other rows.

    The variances of each side's seeds and of the paired rows add up, with Welch's degrees of freedom. With several
    `comparisons`, each gets its share of the 5%.
    """
    by_row = [fmean(a) - fmean(b) for a, b in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)]
    samples = [values for values in (by_row, list(map(fmean, ours)), list(map(fmean, theirs))) if len(values) > 1]
    terms = [(variance(values) / len(values), len(values) - 1) for values in samples]
    total = sum(term for term, _ in terms)
    freedom = total**2 / sum(term**2 / degrees for term, degrees in terms) if total else 1
    margin = t_quantile(1 - 0.05 / comparisons, freedom) * math.sqrt(total)
    return fmean(by_row), fmean(by_row) - margin, fmean(by_row) + margin


def t_quantile(coverage: float, freedom: float, steps: int = 4000) -> float:
    """Student's t within which this share lies. With t = sqrt(freedom) tan(a), the density is cos(a)^(freedom - 1)."""
    angles = [(n + 0.5) / steps * math.pi / 2 for n in range(steps)]
    mass = list(accumulate(math.cos(angle) ** (freedom - 1) for angle in angles))
    return math.sqrt(freedom) * math.tan(angles[bisect(mass, coverage * mass[-1])])


def detectable_gain(rows: int) -> float:
    """The gain that the paired test finds four times in five, if a quarter of the rows change. It needs 6 that do."""
    return max((Z + NormalDist().inv_cdf(0.8)) * math.sqrt(0.25 / rows), 6 / rows)


def sign_test(rose: int, fell: int) -> float:
    """The two-sided p of so uneven a split of the rows that changed. On right and wrong it is McNemar's exact test."""
    n, ways, tail = rose + fell, 1, 0
    for k in range(min(rose, fell) + 1):
        tail, ways = tail + ways, ways * (n - k) // (k + 1)
    return min(1.0, 2 * tail / 2**n)
