"""Comparing runs over their seeds."""

import numpy as np
import pytest
from helpers import write_rows
from scipy import stats

from minigrpo import train
from minigrpo.evidence import report
from minigrpo.evidence.pooling import pooled
from minigrpo.evidence.stats import difference_over_seeds, t_quantile


def test_two_algorithms_on_three_seeds_give_one_table(commands, config, tmp_path, monkeypatch):
    settings = [{"algorithm": name, "seed": seed} for name in ("grpo", "dr_grpo") for seed in range(3)]
    runs = [train(config(steps=2, eval_examples=12, out=tmp_path / str(n), **s)) for n, s in enumerate(settings)]
    curves = {}
    monkeypatch.setattr(report, "find_spec", lambda name: True)
    monkeypatch.setattr(report, "plot", lambda histories: curves.update(histories) or b"")
    out = commands.eval(*runs, "--out", tmp_path).out
    _, first, second, conclusion = out.partition("test: accuracy on 12 rows\n")[2].splitlines()
    assert first.split()[:2] == ["algorithm=grpo", "3"] and second.split()[:2] == ["algorithm=dr_grpo", "3"]
    assert "±" in second and "[" in second and "no more than rows and seeds" in conclusion
    assert max(map(len, out.splitlines())) <= 120 and list(curves) == ["algorithm=grpo", "algorithm=dr_grpo"]

    commands.eval(runs[-1], "--data", write_rows(tmp_path / "other.jsonl", [{"prompt": "new"}]))
    out = commands.eval(*runs, "--out", tmp_path).out
    assert "not ranked" in out and "--data FILE" in " ".join(out.split())


def test_other_data_under_the_same_name_or_fewer_steps_are_no_other_seed(config, tmp_path):
    runs = [
        train(config(steps=2, seed=n, eval_examples=1, data=[{"prompt": p}, {"prompt": "z"}], out=tmp_path / str(n)))
        for n, p in enumerate("aaab")
    ]
    (runs[2] / "metrics.jsonl").write_text("{}\n")
    assert [len(pool) for pool in pooled(runs).values()] == [2, 1, 1]


def claims(gain, seed_spread, trials=400):
    rng, found = np.random.default_rng(0), 0
    for _ in range(trials):
        ease = rng.normal(0, 1.5, 100)  # of each row; a setting also suits some rows better than others
        sides = [ease + rng.normal(0, 0.5, 100) + rng.normal(mean, seed_spread, (3, 1)) for mean in (gain, 0)]
        _, low, high = difference_over_seeds(*((side + rng.logistic(size=(3, 100)) > 0).tolist() for side in sides))
        found += low > 0 or high < 0
    return found / trials


@pytest.mark.parametrize("seed_spread", [0, 0.3, 1.5])
def test_with_no_true_difference_one_is_seldom_claimed(seed_spread):
    assert claims(0, seed_spread) <= 0.1


def test_seeds_that_agree_do_not_make_up_for_too_few_rows():
    _, low, high = difference_over_seeds([[1.0] * 5 + [0.0] * 45] * 3, [[0.0] * 50] * 3)
    assert low < 0 < high


def test_a_large_difference_is_found():
    assert claims(1.5, 0.2, trials=50) > 0.8


@pytest.mark.parametrize("freedom", [1, 2, 3.5, 250])
def test_students_quantile_is_scipys(freedom):
    assert t_quantile(0.95, freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=5e-3)
