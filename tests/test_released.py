"""What users were promised: the names that the docs show, and the runs that each release stored.

The commit that a folder of released/ is named after wrote it, and it is never regenerated. $FOLDER stands for its path.

run/                two steps: of all weights from 2a8ad31, of SQL with adapters and a warm start from 4c49053, and
                    of adapters with the whitened optimizer and the summed KL from efbc6f0
four_steps.jsonl    the metrics of the same run, taken to four steps without a stop
"""

import json
import shutil
from operator import itemgetter

import pytest
from helpers import ROOT, lines, outcome, python, recorded

from minigrpo import Config, load_task

DOCUMENTED = """
import sys, minigrpo
from minigrpo import Answer, Config, Example, Probes, Score, Task, UserError, load_task
from minigrpo.backend.allocator import tune_allocator
from minigrpo.task.functions import RewardFunctions
assert minigrpo.cli.train_command and "torch" not in sys.modules

from minigrpo import load, train
from minigrpo.backend.setup import Setup
from minigrpo.grpo import Tokens, token_ratio_loss
from minigrpo.trainer import Group, Trainer, sample_and_score
"""


def test_the_documented_names_import_and_only_those_of_a_model_load_torch():
    python(DOCUMENTED)


@pytest.fixture(params=["2a8ad31", "4c49053", "efbc6f0"])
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


def is_sql(run):
    """That run's prompts and reward have changed since its release."""
    return (run.parent / "shelves.sql").exists()


def assert_as_released(run):
    if is_sql(run):
        assert len(lines(run / "metrics.jsonl")) == 4
        return
    for ours, theirs in zip(lines(run / "metrics.jsonl"), lines(run.parent / "four_steps.jsonl"), strict=True):
        wanted = {name: value for name, value in theirs.items() if "seconds" not in name}
        if not theirs["entropy"]:  # the release logged 0 for what a step without tokens had not measured
            wanted = {name: value for name, value in wanted.items() if name not in ("kl", "entropy", "clip_fraction")}
        assert {name: ours[name] for name in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-6)


def test_a_stored_run_resumes_as_the_release_would_have_gone_on(commands, stored):
    assert commands.train("--resume", stored, "--steps", 4).status == 0
    assert_as_released(stored)


def test_a_stored_config_repeats_the_releases_run(commands, stored, monkeypatch):
    monkeypatch.setattr("minigrpo.backend.device.best_precision", lambda device: "bf16")  # the run was in fp32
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
    for figures in (ours, theirs):  # those releases computed a change's interval in another way
        del figures["splits"]["test"]["change"]["interval"]
    if is_sql(stored):
        held_out, trained = (
            {line["source"] for line in lines(f)} for f in (tmp_path / "again/answers.jsonl", stored / "samples.jsonl")
        )
        assert held_out and not held_out & (trained | {line["source"] for line in lines(stored / "warm/samples.jsonl")})
    assert (is_sql(stored) or ours == theirs) and (tmp_path / "again" / "report.html").exists()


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
        killed.setattr("minigrpo.run.run.Run.save_and_export", lambda _: None)
        commands.train("--resume", stored, "--steps", 3, "--save-every", 1, "--eval-examples", 0)
    assert "step 3 is exported" in commands.eval(stored).err


def test_a_stored_run_is_told_once_of_new_prompts_and_keeps_its_settings(commands, stored):
    before = recorded(stored)
    said = [commands.train("--resume", stored, "--steps", steps, "--eval-examples", 0).err for steps in (3, 4)]
    assert [text.count("today's") for text in said] == [1, 0]
    after = recorded(stored)
    assert "holdout_alike" not in after and "prompt_version" not in after
    wanted = (
        before.get("kl", "sampled"),
        before.get("update_rule", "adamw"),
        before.get("lora_rank", 0),
        before["beta"],
    )
    assert itemgetter("kl", "update_rule", "lora_rank", "beta")(after) == wanted


@pytest.mark.parametrize("change", [("--clip-high", 0.9), ("--recipe", "paper")])
def test_a_stored_run_cannot_change_a_setting_that_its_record_lacks(commands, stored, change):
    assert f"cannot change {change[0]}" in commands.train("--resume", stored, "--steps", 3, *change).err
