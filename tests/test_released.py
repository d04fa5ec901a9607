"""What users were promised: the names that the docs show, and the runs that each release stored.

The commit that a folder of released/ is named after wrote it, and it is never regenerated. $FOLDER stands for its path.

run/                two steps: of all weights from 2a8ad31, and of SQL with adapters and a warm start from 4c49053
four_steps.jsonl    the metrics of the same run, taken to four steps without a stop
"""

import json
import shutil

import pytest
from helpers import ROOT, lines, python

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
    return folder / "run"


def assert_as_released(run):
    for ours, theirs in zip(lines(run / "metrics.jsonl"), lines(run.parent / "four_steps.jsonl"), strict=True):
        wanted = {name: value for name, value in theirs.items() if "seconds" not in name}
        assert {name: ours[name] for name in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-6)


def test_a_stored_run_resumes_as_the_release_would_have_gone_on(commands, stored):
    assert commands.train("--resume", stored, "--steps", 4).status == 0
    assert_as_released(stored)


def test_a_stored_config_repeats_the_releases_run(commands, stored):
    again = stored.with_name("again")
    assert commands.train("--config", stored / "config.yaml", "--steps", 4, "--out", again).status == 0
    assert_as_released(again)


def test_a_stored_run_evaluates_to_its_stored_figures(commands, stored, tmp_path):
    assert commands.eval(stored, "--out", tmp_path / "again").status == 0
    ours, theirs = (json.loads((folder / "eval.json").read_text()) for folder in (tmp_path / "again", stored))
    assert ours == theirs and (tmp_path / "again" / "report.html").exists()
