"""What users were promised: the names that the docs show, and the runs that each release stored.

The commit that a folder of released/ is named after wrote it, and it is never regenerated. $FOLDER stands for its path.

run/                two steps: of all weights from 2a8ad31, and of SQL with adapters and a warm start from 4c49053
four_steps.jsonl    the metrics of the same run, taken to four steps without a stop
"""

import json
import shutil
from operator import itemgetter

import pytest
import yaml
from helpers import ROOT, lines, outcome, python

from minigrpo import Config, load_task

DOCUMENTED = """
import sys, minigrpo
from minigrpo import Answer, Config, Example, Probes, Score, Task, UserError, load_task
from minigrpo.backend.allocator import tune_allocator
from minigrpo.task.functions import RewardFunctions
assert minigrpo.cli.train_command and "torch" not in sys.modules

from minigrpo import load, train
from minigrpo.backend.processes import rank
from minigrpo.backend.setup import Setup
from minigrpo.grpo import Tokens, token_ratio_loss
from minigrpo.trainer import Group, Trainer, sample_and_score
"""


def test_the_documented_names_import_and_only_those_of_a_model_load_torch():
    python(DOCUMENTED)


@pytest.fixture(params=["2a8ad31", "4c49053"])
def stored(request, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "released" / request.param, tmp_path / "released")
    for path in (folder / "run").rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml"):
            path.write_text(path.read_text().replace("$FOLDER", str(folder)))
    name_its_reward(folder)
    return folder / "run"


def name_its_reward(folder):
    """The upgrade step for a stored run that has code of its own."""
    if (folder / "letters.py").exists():
        load_task(Config(reward=f"{folder}/letters.py:letters"))


def assert_as_released(run):
    for ours, theirs in zip(lines(run / "metrics.jsonl"), lines(run.parent / "four_steps.jsonl"), strict=True):
        wanted = {name: value for name, value in theirs.items() if "seconds" not in name}
        if not theirs["entropy"]:  # the release logged 0 for what a step without tokens had not measured
            wanted = {name: value for name, value in wanted.items() if name not in ("kl", "entropy", "clip_fraction")}
        assert {name: ours[name] for name in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-6)


def test_a_stored_run_resumes_as_the_release_would_have_gone_on(commands, stored):
    assert commands.train("--resume", stored, "--steps", 4).status == 0
    assert_as_released(stored)


def test_a_stored_config_repeats_the_releases_run(commands, stored):
    again = stored.with_name("again")
    assert commands.train("--config", stored / "config.yaml", "--steps", 4, "--out", again).status == 0
    assert_as_released(again)


def without_slowdown(figures):
    """No release measured it."""
    return {name: value for name, value in figures.items() if name != "ln_slowdown" and (value or name != "change")}


def test_a_stored_run_evaluates_to_its_stored_figures(commands, stored, tmp_path):
    assert commands.eval(stored, "--out", tmp_path / "again").status == 0
    ours = json.loads((tmp_path / "again" / "eval.json").read_text(), object_hook=without_slowdown)
    theirs = json.loads((stored / "eval.json").read_text())
    assert ours == theirs and (tmp_path / "again" / "report.html").exists()


def test_a_stored_run_keeps_its_split_and_its_prompts_where_a_new_one_differs(commands, stored):
    if not (stored.parent / "shelves.sql").exists():
        pytest.skip("this release's run has no database")
    new = stored.with_name("new")
    flags = ["--steps", 1, "--warm-start", 0, "--out", new, "--tidy-schema", "--holdout-alike"]
    assert commands.train("--config", stored / "config.yaml", *flags).status == 0
    assert commands.train("--resume", stored, "--steps", 3).status == 0
    then, now = (lines(run / "samples.jsonl")[-1]["prompt"] for run in (stored, new))
    assert "a INT REFERENCES s(a), b INT REFERENCES s(b)" in then and "FOREIGN KEY (a, b) REFERENCES s(a, b)" in now
    files = (stored / "answers.1.jsonl", stored / "answers.jsonl", new / "answers.jsonl")
    first, resumed, fresh = ([line["source"] for line in lines(file)] for file in files)
    assert first == resumed != fresh


def test_a_stored_run_that_was_killed_after_a_save_gets_the_figure_of_that_save(commands, stored):
    ahead = shutil.copytree(stored.parent, stored.parent.with_name("ahead")) / "run"
    name_its_reward(ahead.parent)
    assert commands.train("--resume", ahead, "--steps", 4).status == 0
    shutil.copyfile(ahead / "checkpoint" / "state.safetensors", stored / "checkpoint" / "state.safetensors")
    card = stored / "model" / "README.md"
    if not card.exists():
        pytest.skip("this release did not say how long its run was")
    assert "step 4 is exported" in commands.eval(stored).err
    assert outcome(stored)[2] == outcome(ahead)[2] and (stored / "eval.1.json").exists()


@pytest.mark.parametrize("card", ["The user's own.", "It was stopped early, and set to 100 steps."])
def test_a_stored_run_that_is_extended_and_killed_knows_that_its_model_is_old(commands, stored, monkeypatch, card):
    (stored / "model" / "README.md").write_text(card)
    with monkeypatch.context() as killed:
        killed.setattr("minigrpo.run.stepping.Loop.save_and_export", lambda _: None)
        commands.train("--resume", stored, "--steps", 3, "--save-every", 1, "--eval-examples", 0)
    assert "step 3 is exported" in commands.eval(stored).err


def test_a_stored_run_keeps_its_cost_its_rows_and_its_kl_term_and_a_new_one_records_every_option(commands, stored):
    if not (stored.parent / "shelves.sql").exists():
        pytest.skip("this release's run has no database")
    new, rows = stored.with_name("new"), stored.parent / "questions.jsonl"
    flags = ["--model", stored.parent / "base", "--data", rows, "--db", stored.parent / "shelves.sql", "--out", new]
    assert commands.train("--task", "sql", *flags, "--steps", 1, "--eval-examples", 0).status == 0
    assert commands.train("--resume", stored, "--steps", 3, "--eval-examples", 0).status == 0
    then, now = (yaml.safe_load((run / "config.yaml").read_text()) for run in (stored, new))
    chosen = itemgetter("cost", "siblings", "slow_kinds", "steps_per_unit")
    assert (then["kl"], chosen(then["reward"])) == ("sampled", ("steps", False, False, 100_000))
    assert (now["kl"], chosen(now["reward"])) == ("summed", ("relative", True, True, 100_000))
