"""A run from someone else executes none of its code until this user has named it."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT, TOY, lines, recorded

import minigrpo
from minigrpo import UserError, cli, train
from minigrpo.run.checkpoint import own_file

# Importing any of these files leaves a trace.
TRACE = "open('ran', 'w').close()\n"
LENGTH = "def length(completions):\n    return [len(text) for text in completions]\nother = length\n"
ROWS = [{"prompt": f"row {n}"} for n in range(10)]
NAMED = {
    "task": ({"task": "theirs.py"}, "--task"),
    "function": ({"task": None, "reward": "their_reward.py:length", "data": ROWS}, "--reward"),
    "module": ({"task": None, "reward": "their_reward:length", "data": ROWS}, "--reward"),
}


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Switches to a user who has named nothing yet, in a folder of code that has not run for them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("theirs.py").write_text(TRACE + Path(TOY).read_text())
    Path("their_reward.py").write_text(TRACE + LENGTH)

    def switch(user):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / user))
        sys.modules.pop("their_reward", None)
        Path("ran").unlink(missing_ok=True)

    switch("sender")
    return switch


@pytest.fixture
def sent(become, config):
    """Trains a run as one user, and then becomes another."""

    def send(script={}, **settings):  # noqa: B006
        run = train(config(**{"task": "theirs.py", "steps": 1} | settings), **script)
        become("receiver")
        return run

    return send


def edit_config(run, **changes):
    (run / "config.yaml").write_text(yaml.safe_dump(recorded(run) | changes))


@pytest.mark.parametrize("kind", NAMED)
def test_no_command_runs_a_sent_runs_code_until_it_is_named_once(commands, sent, kind):
    settings, flag = NAMED[kind]
    run = sent(**settings)
    results = [commands.eval(run, *mode) for mode in ([], ["--ask", "?"], ["--audit"], ["--rescore"])]
    results += [commands.train("--resume", run), commands.train("--config", run / "config.yaml")]
    assert all(result.status == 2 and f"add: {flag} " in result.err for result in results)
    assert not Path("ran").exists()
    assert commands.eval(run, *shlex.split(results[0].err.partition("add: ")[2])).status == 0 and Path("ran").exists()
    assert commands.train("--resume", run, "--steps", 2).status == 0


def test_the_printed_command_evaluates_the_run(sent):
    refused = subprocess.run([sys.executable, ROOT / "eval.py", sent()], capture_output=True, text=True)
    assert refused.returncode == 2 and not Path("ran").exists()
    assert b"test: accuracy" in subprocess.check_output(shlex.split(refused.stderr.partition("it, run: ")[2]))


def test_python_names_the_file_by_keyword(sent, tmp_path):
    run = sent()
    with pytest.raises(UserError, match=f"pass task='{tmp_path / 'theirs.py'}'"):
        minigrpo.load(run)
    assert not Path("ran").exists() and minigrpo.load(run, task="theirs.py").ask("?").ok


@pytest.mark.parametrize(
    "changes",
    [{"task": "dropped"}, {"task": None, "reward": {"parser": "theirs.py"}}, {"task": "missing/../theirs.py"}],
)
def test_no_other_spelling_runs_the_file(commands, sent, changes):
    edit_config(run := sent(), **changes)
    Path("rewards").mkdir()
    shutil.copy("theirs.py", "rewards/dropped.py")
    assert "you have not named" in commands.eval(run).err and not Path("ran").exists()


def test_a_runs_config_is_no_typed_file_however_short_and_wherever_it_is_copied(commands, sent):
    shutil.copy((run := sent()) / "config.yaml", "copy.yaml")
    (run / "config.yaml").write_text("task: theirs.py")
    for file in ("copy.yaml", run / "config.yaml"):
        assert "you have not named" in commands.train("--config", file).err and not Path("ran").exists()


def test_another_task_in_its_place_does_not_run_it(commands, sent):
    assert commands.eval(sent(), "--task", TOY).status == 0 and not Path("ran").exists()


def test_naming_one_function_allows_no_other_and_a_module_only_in_its_own_folder(commands, sent, monkeypatch):
    run = sent(**NAMED["module"][0])
    assert commands.eval(run, "--reward", "their_reward:length", "--audit").status == 0
    for function in ("their_reward:other", "subprocess:run"):
        edit_config(run, reward={"functions": ["their_reward:length", function]})
        assert f"execute {function}, which" in commands.eval(run).err
    edit_config(run, reward={"functions": ["their_reward:length"]})
    shutil.copy("their_reward.py", run)
    monkeypatch.chdir(run)
    sys.path[:] = [folder for folder in sys.path if folder != str(run.parent)]  # as in a new process
    assert "you have not named" in commands.eval(run).err


@pytest.mark.parametrize("kind", NAMED)
def test_a_confirmed_file_must_be_named_again_once_another_replaces_it(commands, sent, kind):
    settings, flag = NAMED[kind]
    assert commands.eval(run := sent(**settings), flag, settings[flag[2:]], "--audit").status == 0
    for file in ("theirs.py", "their_reward.py"):
        Path(file).write_text("open('replaced', 'w').close()")
    assert "you have not named" in commands.eval(run).err and not Path("replaced").exists()


def test_a_copy_of_a_trusted_file_brings_no_neighbour_in(commands, become, config):
    run = train(config(task="theirs.py", steps=1))
    shutil.copy2("theirs.py", run)
    (run / "__init__.py").write_text("open('neighbour', 'w').close()")
    edit_config(run, task=str(run / "theirs.py"))
    assert "you have not named" in commands.eval(run).err and not Path("neighbour").exists()


def test_a_file_in_the_current_folder_never_replaces_a_built_in_task(commands, sent):
    run = sent(task="json", data=[{"ticket": "Help."}], max_prompt_tokens=4000, max_new_tokens=1, rollouts_per_prompt=2)
    Path("rewards").mkdir()
    shutil.copy("theirs.py", "rewards/json.py")
    for result in (commands.eval(run, "--audit"), commands.eval("--task", "json", "--audit")):
        assert "best constant" in result.out and "give --task rewards/json.py" in result.err
    assert not Path("ran").exists()


def test_a_task_dropped_beside_the_built_in_ones_is_no_built_in_one(commands, sent, monkeypatch, tmp_path):
    Path("rewards").mkdir()
    shutil.copy("theirs.py", "rewards/dropped.py")
    monkeypatch.setattr("minigrpo.rewards.__path__", [str(tmp_path / "rewards")])
    run = sent(task="dropped")
    assert "you have not named" in commands.eval(run).err and not Path("ran").exists()
    result = commands.train("--resume", run, "--task", "dropped", "--steps", 2)
    assert result.status == 0 and "built-in" not in result.err


def test_a_cache_that_cannot_be_written_stops_no_run(become, config):
    become("theirs.py")  # a file, so no folder can be made in it
    assert minigrpo.load(train(config(task="theirs.py", steps=1))).ask("?").ok


class Trace:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_state_is_unpickled_only_for_the_user_who_saved_or_confirmed_it(sent, capsys):
    run = sent({"state": {"kept": Trace()}}, task=TOY)
    flags = ["--resume", str(run), "--task", TOY, "--steps", "2"]
    assert cli.train_command(flags, state={}) == 2 and "add: --trust-state" in capsys.readouterr().err
    assert not Path("unpickled").exists()
    assert cli.train_command([*flags, "--trust-state"], state={}) == 0 and Path("unpickled").exists()
    assert cli.train_command([*flags, "--steps", "3"], state={}) == 0


def with_momentum(weights, rate):
    return torch.optim.SGD(weights, rate, momentum=0.9)


def with_an_object(weights, rate):
    return torch.optim.SGD([{"params": weights, "kept": Trace()}], rate)


def test_a_sent_optimiser_resumes_if_it_is_plain_data(sent, config):
    run = sent({"optimizer": with_momentum}, task=TOY)
    assert len(lines(train(config(steps=2), optimizer=with_momentum, resume=True) / "metrics.jsonl")) == 2
    assert own_file(run, 2).exists()


def test_a_sent_optimiser_runs_no_code(sent, config):
    sent({"optimizer": with_an_object}, task=TOY)
    with pytest.raises(UserError, match="pass trust_state=True"):
        train(config(steps=2), optimizer=with_an_object, resume=True)
    assert not Path("unpickled").exists()
