"""Machines that the tests do not run on, simulated: a Mac, Windows, and the oldest torch that the project allows."""

import io
import json
import ntpath
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo
from helpers import ROOT, TOY, lines, recorded, write_config, write_rows
from pretend_cuda import pretend_cuda
from sql_helpers import COUNT, database

from minigrpo import cli, train
from minigrpo.backend import memory
from minigrpo.backend.device import choose_device
from minigrpo.run.stopping import command_line
from minigrpo.sampler import GroupSampler
from rewards.sql.schemas import uri


@pytest.fixture
def short(tiny, tmp_path):
    """Flags for one small step."""
    size = ["--steps", 1, "--prompts-per-step", 2, "--max-new-tokens", 4, "--eval-examples", 0]
    return ["--model", tiny, "--out", tmp_path / "run", *size]


def test_a_mac_trains_on_its_cpu_unless_mps_is_asked_for(commands, short, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert commands.train("--task", TOY, *short).status == 0
    assert recorded(tmp_path / "run")["device"] == "cpu" and choose_device("mps").type == "mps"


def test_adapters_train_on_a_device_that_is_neither_the_cpu_nor_cuda(config, tmp_path, monkeypatch):
    settings = {"lora_rank": 2, "steps": 2, "temperature": 0.1}  # groups then differ in how many sequences they have
    on_cpu = train(config(**settings, out=tmp_path / "cpu"))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert lines(train(config(**settings)) / "samples.jsonl") == lines(on_cpu / "samples.jsonl")


def test_a_run_on_one_drive_finds_its_data_on_another(commands, config, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"row {n}"} for n in range(10)])
    run, relpath = train(config(data=data, steps=1)), os.path.relpath

    def across_drives(path, *start):
        return ntpath.relpath(r"D:\rows.jsonl", r"C:\run") if path == data else relpath(path, *start)

    monkeypatch.setattr(os.path, "relpath", across_drives)
    assert commands.train("--resume", run, "--steps", 2).status == 0
    assert commands.eval(run).status == commands.eval(run, "--ask", "?").status == 0


def test_on_windows_a_printed_command_has_the_quotes_of_cmd(config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platform.system", lambda: "Windows")
    monkeypatch.setattr(cli, "launcher", lambda: [r"C:\venv\python.exe", "train.py"])
    monkeypatch.setattr(sys, "argv", ["train.py", "--config", str(write_config(Path("a.yaml"), config(out="my run")))])
    assert cli.train_command(collect=lambda *_: []) == 2
    assert r'C:\venv\python.exe train.py --resume "my run"' in capsys.readouterr().err
    assert command_line([r"D:\R&D\run", ""]) == r'"D:\R&D\run" ""'


def in_code_page(*arguments, given=b""):
    """Runs Python with its streams redirected, in the code page that Windows then uses in western Europe."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONIOENCODING": "cp1252"}
    return subprocess.run(command, input=given, capture_output=True, env=environment, cwd=ROOT)


ECHO = """
from minigrpo import Answer, Task

class Echo(Task):
    def built_in(self):
        return {"train": [{"prompt": "?"}]}

    def score(self, examples, completions):
        return [0] * len(examples)

    def usable(self, examples, completions):
        return [Answer("Łódź" if example.text == "Malmö" else ascii(example.text)) for example in examples]
"""
ALWAYS_ENDS = "import runpy, minigrpo.tokenizer as t; t.Tokenizer.ended = lambda *_: True; "


def test_redirected_streams_are_utf_8_whatever_the_code_page(config, tmp_path):
    (tmp_path / "echo.py").write_text(ECHO, encoding="utf-8")
    run = train(config(task=tmp_path / "echo.py", steps=1))
    asking = ALWAYS_ENDS + "runpy.run_path('eval.py', run_name='__main__')"
    asked = in_code_page("-c", asking, run, "--ask", given="\ufeffMalmö\n".encode())
    assert (asked.returncode, asked.stdout.decode().strip()) == (0, "Łódź")
    serving = ALWAYS_ENDS + "runpy.run_path('examples/serve.py', run_name='__main__')"
    assert in_code_page("-c", serving, run, given="Åre".encode()).stdout.decode().strip() == ascii("Åre")
    assert "Łódź" in in_code_page("eval.py", "Łódź").stderr.decode()


def test_questions_that_are_not_utf_8_are_refused(commands, config, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Malmö\n".encode("cp1252")), "cp1252"))
    result = commands.eval(train(config(steps=1)), "--ask")
    assert (result.status, result.out) == (2, "") and "not UTF-8" in result.err


@pytest.mark.parametrize("name", [r"\\server\share\a #1%20?.sqlite", r"D:\Malmö\a.sqlite"])
def test_sqlite_opens_the_very_file_that_a_windows_path_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    database(Path(name), "CREATE TABLE t AS SELECT 7")  # here a backslash is a letter like any other
    with closing(sqlite3.connect(f"{uri(PureWindowsPath(name))}?mode=ro", uri=True)) as connection:
        assert connection.execute("SELECT * FROM t").fetchall() == [(7,)]


def test_a_database_on_a_network_share_is_read(commands, shop, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "as_uri", lambda path: PureWindowsPath(f"//server/share{path}").as_uri())
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "?", "query": COUNT, "completion": COUNT}])
    (row,) = commands.eval("--task", "sql", "--db", shop, "--data", data, "--rescore").rows
    assert row["reward"] == 100


def test_without_sysconf_a_run_knows_the_machines_memory(commands, short, monkeypatch):
    windows = SimpleNamespace(LINUX=False, virtual_memory=lambda: SimpleNamespace(total=2e9, available=1e8))
    monkeypatch.setattr(memory, "psutil", windows, raising=False)
    monkeypatch.delattr(os, "sysconf")
    assert "cpu has 2.0 GB free" in commands.train("--task", TOY, "--device", "cpu", *short).err


def test_compile_raises_the_limit_by_the_name_that_torch_2_6_knows(config, monkeypatch):
    settings, limits = torch._dynamo.config, set()
    patch, step = settings.patch, GroupSampler.step

    def as_in_2_6(**changes):
        assert "recompile_limit" not in changes
        return patch(**changes)

    monkeypatch.setattr(type(settings), "patch", lambda _, **changes: as_in_2_6(**changes))
    monkeypatch.setattr(torch, "compile", lambda model, dynamic: model)
    monkeypatch.setattr(GroupSampler, "step", lambda *a: limits.add(settings.cache_size_limit) or step(*a))
    with pretend_cuda():
        train(config(steps=1, device="cuda", compile=True))
    assert limits == {64}


def test_fp16_is_not_answered_with_a_precision_that_the_card_may_lack(commands):
    result = commands.train("--task", "sql", "--precision", "fp16")
    assert result.status == 2 and "Leave it out" in result.err


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_only_a_supported_models_weights_are_downloaded(commands, short, tiny, tmp_path, monkeypatch, kind):
    def download(model, revision, allow_patterns):
        for file in (file for pattern in allow_patterns for file in tiny.glob(pattern)):
            shutil.copy(file, cache)
        settings = json.loads((tiny / "config.json").read_text()) | {"model_type": kind}
        (cache / "config.json").write_text(json.dumps(settings))
        return cache

    (cache := tmp_path / "commit").mkdir()
    monkeypatch.setattr("minigrpo.huggingface.snapshot_download", download)
    result = commands.train("--task", TOY, *short, "--model", "some/model")
    assert (result.status == 0) == (cache / "model.safetensors").exists() == (kind == "llama")
    assert ("'gemma3' is not supported" in result.err) == (kind == "gemma3")
