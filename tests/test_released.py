"""What commit 2a8ad31 released keeps working. That commit wrote the data in released/, which is never regenerated.

signatures.txt      every public name, with its arguments; `?` marks one that has a default
run/                two steps in format 1, from base/, rows.jsonl and letters.py; $FOLDER stands for their folder
four_steps.jsonl    the metrics of the same run, taken to four steps without a stop
"""

import inspect
import json
import math
import shutil
from functools import reduce
from importlib import import_module

import pytest
import torch
from conftest import ROOT, lines

RELEASED = ROOT / "tests" / "released"


def arguments(thing):
    def spelt(p):
        kind = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**", p.KEYWORD_ONLY: "keyword:"}.get(p.kind, "")
        return kind + p.name + "?" * (p.default is not p.empty)

    return [spelt(p) for p in inspect.signature(thing).parameters.values()]


def test_every_released_name_imports_from_its_path_and_takes_its_arguments():
    for line in (RELEASED / "signatures.txt").read_text().splitlines():
        name, _, old = line.removesuffix(")").partition("(")
        module, *path = name.split(".")
        thing = reduce(getattr, path, import_module(f"minigrpo.{module}"))
        if not (old := old.split()):
            continue
        new = arguments(thing)
        added = [a for a in new if a not in old and a.removesuffix("?") not in old]
        assert all(a.endswith("?") or a.startswith("*") for a in added), line
        for place, argument in enumerate(old):
            candidates = new if argument.startswith(("keyword:", "**")) else new[place : place + 1]
            assert argument in candidates or f"{argument}?" in candidates, line


def test_the_objective_returns_the_loss_and_a_tensor_of_four_sums():
    from minigrpo.grpo import ALGORITHMS, Tokens, objective

    policy, mask = torch.tensor([[0.5, 0.25, 1.0]]).log(), torch.tensor([[True, True, False]])
    tokens = Tokens(policy, torch.full((1, 3), 0.25).log(), policy, mask, torch.ones(1, 1))
    loss, sums = objective(tokens, torch.ones(1), 0.04, ALGORITHMS["grpo"])
    assert float(loss) == pytest.approx(-1.2 - 1)
    assert sums.tolist() == pytest.approx([0, math.log(8), 1, 2])


def test_rotate_takes_tables_of_full_width_whose_first_sines_are_negated():
    from minigrpo.model import rotate

    turned = rotate(torch.tensor([1.0, 2.0]), torch.tensor([0.6, 0.6]), torch.tensor([-0.8, 0.8]))
    assert turned.tolist() == pytest.approx([-1, 2])


def test_a_trainer_built_from_its_nine_parts_takes_the_same_step(trainer):
    from minigrpo.trainer import Trainer

    t = trainer()
    own = Trainer(t.config, t.algorithm, t.examples, t.encode, t.score, t.policy, t.reference, t.sampler, t.optimizer)
    step, usual = next(own.steps()), next(trainer().steps())
    assert step.groups == usual.groups and step.metrics["grad_norm"] == usual.metrics["grad_norm"]
    assert {"sample_seconds", "score_seconds", "learn_seconds"} < step.metrics.keys()


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    for path in (folder / "run").rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml"):
            path.write_text(path.read_text().replace("$FOLDER", str(folder)))
    return folder / "run"


def assert_as_released(metrics):
    for ours, theirs in zip(metrics, lines(RELEASED / "four_steps.jsonl"), strict=True):
        wanted = {name: value for name, value in theirs.items() if "seconds" not in name}
        assert {name: ours[name] for name in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-6)


def test_a_stored_run_resumes_as_the_release_would_have_gone_on(commands, stored):
    assert commands.train("--resume", stored, "--steps", 4).status == 0
    assert_as_released(lines(stored / "metrics.jsonl"))


def test_a_stored_config_repeats_the_releases_run(commands, stored, tmp_path):
    assert commands.train("--config", stored / "config.yaml", "--steps", 4, "--out", tmp_path / "again").status == 0
    assert_as_released(lines(tmp_path / "again" / "metrics.jsonl"))


def test_a_stored_run_evaluates_to_its_stored_figures(commands, stored, tmp_path):
    assert commands.eval(stored, "--out", tmp_path / "again").status == 0
    ours, theirs = (json.loads((folder / "eval.json").read_text()) for folder in (tmp_path / "again", stored))
    assert ours == theirs and (tmp_path / "again" / "report.html").exists()
