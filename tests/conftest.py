import json
import os
from types import SimpleNamespace

import pytest
from helpers import CASES, TOY, outcome
from huggingface_hub.constants import HF_HOME
from sql_helpers import database

import minigrpo
from minigrpo import Config, cli

# At this size threads only wait for each other. Set before torch loads, this reaches child processes too.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The code that tests name is remembered in a cache of their own. Downloaded models stay where they were."""
    os.environ["HF_HOME"] = HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama."""
    from tiny import write_model

    return write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A folder that has a tiny model of each kind."""
    from kinds import write_kinds

    return write_kinds(tmp_path_factory.mktemp("kinds"))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return database(tmp_path_factory.mktemp("db") / "shop.sqlite", (CASES / "shop.sql").read_text(encoding="utf-8"))


def toy_config(model, out, **settings):
    usual = {"task": TOY, "model": str(model), "device": "cpu", "precision": "fp32", "steps": 4, "recipe": "paper"}
    return Config(**usual | {"eval_examples": 0, "general": "none", "out": str(out)} | settings)


@pytest.fixture
def config(tiny, tmp_path):
    """Makes the config of a short run of the toy task."""
    return lambda **settings: toy_config(**{"model": tiny, "out": tmp_path / "run"} | settings)


@pytest.fixture(scope="session")
def straight(tiny, tmp_path_factory):
    """The outcome of that run, taken without a stop."""
    return outcome(minigrpo.train(toy_config(tiny, tmp_path_factory.mktemp("straight"))))


@pytest.fixture
def trainer(config):
    """Makes a trainer for the toy task, as the commands do."""
    from naive import built_trainer

    return lambda **settings: built_trainer(config(**settings, out="never written"))


@pytest.fixture
def commands(capsys):
    """`train` and `eval` as the command line runs them, returning `status`, `out`, `err` and --rescore's `rows`."""

    def runner(command):
        def run(*arguments):
            capsys.readouterr()
            status = command([str(argument) for argument in arguments])
            out, err = capsys.readouterr()
            rows = [json.loads(line) for line in out.splitlines()] if "--rescore" in arguments else None
            return SimpleNamespace(status=status, out=out, err=err, rows=rows)

        return run

    return SimpleNamespace(train=runner(cli.train_command), eval=runner(cli.eval_command))


@pytest.fixture(autouse=True)
def no_plots(request, monkeypatch):
    """Drawing takes longer than a tiny run, so only the report's own tests do it."""
    if request.module.__name__ != "test_report":
        monkeypatch.setattr("minigrpo.evidence.report.find_spec", lambda name: None)
