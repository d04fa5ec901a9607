import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from minigrpo import Config, cli, load_task

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
TOY = str(ROOT / "tests" / "toy.py")


def lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama."""
    import torch
    from tiny import write_model

    torch.set_num_threads(1)  # at this size, threads only wait for each other
    return write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def config(tiny, tmp_path):
    """Makes the config of a short run of the toy task."""
    usual = {"task": TOY, "model": str(tiny), "device": "cpu", "precision": "fp32", "steps": 4, "warmup_steps": 0}
    usual |= {"eval_examples": 0, "general": "none", "out": str(tmp_path / "run")}
    return lambda **settings: Config(**usual | settings)


@pytest.fixture
def trainer(config):
    """Makes a trainer for the toy task."""
    from minigrpo.run.prepare import prepare
    from minigrpo.run.training import build_trainer

    def make(**settings):
        task = load_task(config(**settings))
        return build_trainer(prepare(task.config, task, task.splits()))

    return make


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
