"""Intervals and the paired test. All intervals are 95%."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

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


def sign_test(rose: int, fell: int) -> float:
    """The two-sided p of so uneven a split of the rows that changed. On right and wrong it is McNemar's exact test."""
    n, ways, tail = rose + fell, 1, 0
    for k in range(min(rose, fell) + 1):
        tail, ways = tail + ways, ways * (n - k) // (k + 1)
    return min(1.0, 2 * tail / 2**n)
