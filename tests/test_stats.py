"""Intervals and the paired test, beside SciPy's."""

import random

import pytest
from scipy import stats

from minigrpo import Score
from minigrpo.evidence.comparison import both_correct, change
from minigrpo.evidence.stats import interval, sign_test


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (0, 20), (7, 20), (113, 256), (200, 200)])
def test_a_share_has_wilsons_interval(right, rows):
    wanted = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert interval([1] * right + [0] * (rows - right)) == pytest.approx(tuple(wanted), abs=1e-12)


def test_any_other_mean_has_the_normal_interval():
    rng = random.Random(0)
    values = [rng.uniform(0, 100) for _ in range(50)]
    assert interval(values) == pytest.approx(stats.norm.interval(0.95, stats.tmean(values), stats.sem(values)))


@pytest.mark.parametrize(("rose", "fell"), [(1, 0), (5, 5), (6, 0), (3, 12), (60, 41), (2000, 1900)])
def test_the_paired_test_is_the_exact_binomial_one(rose, fell):
    assert sign_test(rose, fell) == pytest.approx(stats.binomtest(rose, rose + fell).pvalue)


@pytest.mark.parametrize(
    ("fixed", "broken", "verdict"), [(0, 0, "no change"), (7, 3, "within noise"), (12, 3, "better"), (3, 12, "worse")]
)
def test_the_verdict_follows_the_rows_that_changed(fixed, broken, verdict):
    right, wrong = Score(1, "correct"), Score(0, "wrong")
    pairs = [(wrong, right)] * fixed + [(right, wrong)] * broken + [(right, right), (wrong, wrong)] * 20
    result = change(*zip(*pairs, strict=True))
    assert (result["fixed"], result["broken"], result["verdict"]) == (fixed, broken, verdict)
    assert result["difference"] == pytest.approx((fixed - broken) / len(pairs))


def test_costs_are_compared_only_where_both_models_are_right():
    before = [Score(1, "correct", metrics={"cost": 2, "fact_accuracy": 1}), Score(0, "wrong")]
    after = [Score(1, "correct", metrics={"cost": 1}), Score(1, "correct", metrics={"cost": 50})]
    assert both_correct(before, after) == {"rows": 1, "before": {"cost": 2}, "after": {"cost": 1}}
