"""Intervals, and the paired test that decides whether a change is more than noise. All intervals are 95%."""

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


def paired_test(gains: Sequence[float]) -> tuple[float, float]:
    """The two-sided p that the rows' mean gain is 0, and the margin of that mean's interval.

    A true mean of m is tested by z = (|sum(gain - m)| - c) / sqrt(sum((gain - m)^2)). The continuity correction c is
    the largest gain or loss, so on right and wrong answers the test of m = 0 is McNemar's, with that correction.
    The interval holds every m with z <= Z, and so it excludes 0 exactly when p < 0.05.
    """
    n, c = len(gains), max(map(abs, gains))
    if not c:
        return 1.0, 0.0
    p = 2 * NormalDist().cdf(-max(0.0, abs(sum(gains)) - c) / math.hypot(*gains))
    if n <= Z**2:  # z stays below sqrt(n), so three rows rule out no mean at all
        return p, math.inf
    scatter = (n - 1) * variance(gains)
    return p, (c + Z * math.sqrt((c**2 + (n - Z**2) * scatter) / n)) / (n - Z**2)  # the root of z = Z


def verdict_of(low: float, high: float) -> str:
    """Every verdict is read from the interval that is printed beside it, so that the two cannot disagree."""
    return "better" if low > 0 else "worse" if high < 0 else "within noise"


def difference_over_seeds(
    ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]], comparisons: int = 1
) -> tuple[float, float, float]:
    """The difference of two means over [seed][row], and an interval for other seeds and other rows.

    The variances of each side's seeds and of the paired rows add up, with Welch's degrees of freedom. With several
    `comparisons`, each gets its share of the 5%. Seeds cannot make up for too few rows, so the interval is never
    narrower than the paired test's.
    """
    by_row = [fmean(a) - fmean(b) for a, b in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)]
    samples = (by_row, list(map(fmean, ours)), list(map(fmean, theirs)))
    terms = [(variance(values) / len(values), len(values) - 1) for values in samples if len(values) > 1]
    total = sum(term for term, _ in terms)
    freedom = total**2 / sum(term**2 / degrees for term, degrees in terms) if total else 1
    margin = max(t_quantile(1 - 0.05 / comparisons, freedom) * math.sqrt(total), paired_test(by_row)[1])
    return fmean(by_row), fmean(by_row) - margin, fmean(by_row) + margin


def t_quantile(coverage: float, freedom: float, steps: int = 4000) -> float:
    """Student's t within which this share lies. With t = sqrt(freedom) tan(a), the density is cos(a)^(freedom - 1)."""
    angles = [(n + 0.5) / steps * math.pi / 2 for n in range(steps)]
    mass = list(accumulate(math.cos(angle) ** (freedom - 1) for angle in angles))
    return math.sqrt(freedom) * math.tan(angles[bisect(mass, coverage * mass[-1])])
