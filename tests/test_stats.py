"""Intervals and the paired test, beside SciPy's."""

import json
import random

import numpy as np
import pytest
from scipy import stats

from minigrpo import Score
from minigrpo.evidence.comparison import both_correct, change, describe
from minigrpo.evidence.stats import interval, paired_test
from minigrpo.evidence.tables import verdict


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (0, 20), (7, 20), (113, 256), (200, 200)])
def test_a_share_has_wilsons_interval(right, rows):
    wanted = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert interval([1] * right + [0] * (rows - right)) == pytest.approx(tuple(wanted), abs=1e-12)


def test_any_other_mean_has_the_normal_interval():
    rng = random.Random(0)
    values = [rng.uniform(0, 100) for _ in range(50)]
    assert interval(values) == pytest.approx(stats.norm.interval(0.95, stats.tmean(values), stats.sem(values)))


def accuracy_change(fixed, broken, rows):
    right, wrong = Score(1, "correct"), Score(0, "wrong")
    pairs = [(wrong, right)] * fixed + [(right, wrong)] * broken + [(wrong, wrong)] * (rows - fixed - broken)
    return change(*zip(*pairs, strict=True))


def reward_change(gains):
    return change([Score(0.0)] * len(gains), list(map(Score, gains)))


@pytest.mark.parametrize(("fixed", "broken"), [(1, 0), (6, 0), (3, 12), (60, 41), (2000, 1900)])
def test_on_right_and_wrong_the_paired_test_is_mcnemars_with_a_continuity_correction(fixed, broken):
    wanted = stats.chi2.sf((abs(fixed - broken) - 1) ** 2 / (fixed + broken), df=1)
    assert accuracy_change(fixed, broken, 4000)["p"] == pytest.approx(wanted)


def test_no_gain_is_claimed_that_mcnemars_exact_test_would_not_claim():
    for changed in range(1, 80):
        for broken in range(changed // 2 + 1):
            if paired_test([1] * (changed - broken) + [-1] * broken)[0] < 0.05:
                assert 2 * stats.binom.cdf(broken, changed, 0.5) < 0.05


@pytest.mark.parametrize(
    ("fixed", "broken", "word"),
    [(0, 0, "no change"), (5, 0, "within noise"), (6, 0, "better"), (7, 3, "within noise"), (3, 12, "worse")],
)
def test_the_verdict_follows_the_rows_that_changed(fixed, broken, word):
    result = accuracy_change(fixed, broken, 50)
    assert (result["fixed"], result["broken"], result["verdict"]) == (fixed, broken, word)
    assert result["difference"] == pytest.approx((fixed - broken) / 50)


def test_the_verdict_the_interval_and_p_always_agree():
    rng = random.Random(0)
    results = [accuracy_change(n, rng.randint(0, 3), n + rng.randint(3, 40)) for n in list(range(1, 15)) * 20]
    results += [reward_change([rng.gauss(1, 2) ** 3 for _ in range(rng.randint(4, 60))]) for _ in range(300)]
    assert {result["verdict"] for result in results} >= {"better", "within noise"}
    for result in results:
        low, high = result["interval"]
        assert (result["verdict"] == "within noise") == (low <= 0 <= high) == (result["p"] >= 0.05)


@pytest.mark.parametrize(("rows", "fixed", "broken"), [(50, 0.1, 0), (50, 0.5, 0.05), (256, 0.02, 0.01)])
def test_the_interval_covers_the_true_gain(rows, fixed, broken):
    trials = np.random.default_rng(0).choice([1, -1, 0], (500, rows), p=[fixed, broken, 1 - fixed - broken])
    assert np.mean([abs(g.mean() - (fixed - broken)) <= paired_test(g.tolist())[1] for g in trials]) > 0.94


def test_three_rows_rule_out_no_change_of_any_size():
    assert accuracy_change(3, 0, 3)["interval"] == (-1, 1)
    stored = json.loads(json.dumps(reward_change([5.0, 5.0, 5.0]), allow_nan=False))
    assert verdict(stored).startswith("within noise. +5; 3 fixed")


def test_an_earlier_releases_interval_is_not_printed_where_it_contradicts_its_verdict():
    assert "within noise. +10.0% [-0.8%, +20.8%]" in verdict(today := accuracy_change(5, 0, 50))
    assert "within noise. +10.0%; 5 fixed" in verdict(today | {"interval": [0.016, 0.184]})


def test_a_metric_of_the_whole_batch_has_a_mean_and_no_interval():
    means, intervals = describe([Score(n, metrics={"longest": 9}) for n in range(5)], batch_metrics={"longest"})
    assert means == {"reward": 2, "longest": 9} and list(intervals) == ["reward"]


def test_costs_are_compared_only_where_both_models_are_right():
    before = [Score(1, "correct", metrics={"cost": 2, "fact_accuracy": 1}), Score(0, "wrong")]
    after = [Score(1, "correct", metrics={"cost": 1}), Score(1, "correct", metrics={"cost": 50})]
    assert both_correct(before, after) == {"rows": 1, "before": {"cost": 2}, "after": {"cost": 1}}
