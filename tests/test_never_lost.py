"""A run survives signals, failures, a second writer and a move; and it touches only its own files."""

import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import ROOT, TOY, lines, outcome, write_config, write_rows
from toy import Letters

from minigrpo import Score, UserError, huggingface, train
from minigrpo.batch import in_chunks
from minigrpo.evidence.comparison import describe
from minigrpo.evidence.report import some_groups
from minigrpo.run import checkpoint
from minigrpo.run.checkpoint import last_step

# In step 3 this reward says so, and then waits for as long as the file `hang` exists.
HANGING = """
import pathlib, time
import toy
from minigrpo.run import stopping
stopping.GRACE_SECONDS = 1

class Hanging(toy.Letters):
    calls = 0
    def hang(self):
        while self.calls == 3 and pathlib.Path("hang").exists():
            pathlib.Path("hanging").touch()
            time.sleep(0.05)

    def score(self, examples, completions):
        self.calls += 1
        try:
            self.hang()
        finally:
            if pathlib.Path("hang twice").exists():
                self.hang()
        return super().score(examples, completions)
"""


def heed_signals():
    """Tests that run under nohup would pass its ignored SIGHUP on."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def hanging(config, tmp_path, monkeypatch):
    """Starts train.py, and waits until it hangs in step 3."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    shutil.copy(TOY, tmp_path)
    (tmp_path / "hanging.py").write_text(HANGING)
    write_config(tmp_path / "toy.yaml", config(task="hanging.py"))
    (tmp_path / "hang").touch()

    @contextmanager
    def start(*launcher, output=subprocess.PIPE):
        command = [sys.executable, *launcher, ROOT / "train.py", "--config", "toy.yaml", "--out", "run"]
        with subprocess.Popen(command, stdout=output, stderr=output, text=True, preexec_fn=heed_signals) as process:
            try:
                while not (tmp_path / "hanging").exists():
                    assert process.poll() is None
                    time.sleep(0.05)
                yield process
            finally:
                (tmp_path / "hang").unlink()
                process.kill()

    return start


def test_closing_the_terminal_saves_without_waiting_for_a_long_step(hanging, commands, straight, tmp_path):
    ours, theirs = pty.openpty()
    (tmp_path / "hang twice").touch()  # in its clean-up too
    with hanging(output=theirs) as process:
        os.close(theirs)
        os.close(ours)
        process.send_signal(signal.SIGHUP)
        assert process.wait(120) == 0 and last_step(tmp_path / "run") == 2
    assert commands.train("--resume", "run").status == 0 and outcome(tmp_path / "run") == straight


def test_a_second_ctrl_c_saves_the_last_finished_step_and_the_printed_command_resumes(hanging, straight, tmp_path):
    with hanging() as process:
        process.send_signal(signal.SIGINT)
        next(line for line in process.stderr if "finishing this step" in line)
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
        assert process.wait() == 0 and "saved after step 2" in said
    subprocess.run(shlex.split(said.partition("To continue: ")[2].splitlines()[0]), check=True, capture_output=True)
    assert outcome(tmp_path / "run") == straight


def test_torchrun_saves_before_it_kills_its_workers(hanging, tmp_path):
    with hanging("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2") as process:
        process.terminate()
        said = process.communicate(timeout=120)[1]
    assert last_step(tmp_path / "run") == 2 and f"torchrun --nproc-per-node=2 {ROOT / 'train.py'} --resume run" in said


def test_a_second_writer_is_refused_and_a_killed_one_blocks_nobody(hanging, commands, straight, tmp_path):
    with hanging():
        second = commands.train("--resume", "run")
        assert second.status == 2 and "in use by another process" in second.err
    result = commands.train("--resume", "run")
    assert "starts over" in result.err and outcome(tmp_path / "run") == straight


def test_a_run_saves_before_ten_minutes_are_up(config, monkeypatch, tmp_path):
    clock, saved = SimpleNamespace(now=time.monotonic()), []
    monkeypatch.setattr("minigrpo.run.run.time", SimpleNamespace(monotonic=lambda: clock.now))

    class Slow(Letters):
        def score(self, examples, completions):
            clock.now += 250
            saved.append(last_step(tmp_path / "run"))
            return super().score(examples, completions)

    assert last_step(train(config(steps=5), Slow(config()))) == 5 and saved == [0, 0, 2, 2, 4]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda logp: logp * torch.nan, "the gradient is nan at step 3"),
        (lambda logp: torch.empty(2**60, dtype=torch.uint8), "Lower --token-budget"),
        (mock.Mock(side_effect=RuntimeError("MPS backend out of memory")), "Lower --token-budget"),
        (lambda logp: 1 / 0, None),
    ],
)
def test_whatever_ends_a_run_saves_it_first(commands, config, straight, tmp_path, fault, message):
    calls = count()

    def faulty(*arguments):  # the fifth call is the policy's pass in step 3
        return fault(in_chunks(*arguments)) if next(calls) == 4 else in_chunks(*arguments)

    write_config(tmp_path / "toy.yaml", config())
    with (
        mock.patch("minigrpo.batch.in_chunks", faulty),
        nullcontext() if message else pytest.raises(ZeroDivisionError),
    ):
        result = commands.train("--config", tmp_path / "toy.yaml", "--out", tmp_path / "run")
        assert result.status == 2 and message in result.err and "saved after step 2" in result.err
    assert last_step(tmp_path / "run") == 2
    commands.train("--resume", tmp_path / "run")
    assert outcome(tmp_path / "run") == straight


def test_weights_that_are_part_way_through_a_step_are_not_saved(config, tmp_path):
    calls = count()

    def loss(tokens, low, high):  # the sixth call is in the second update of step 3
        return tokens.policy * (torch.nan if next(calls) == 5 else 1), ~tokens.mask

    with pytest.raises(UserError, match=r"(?s)saved after step 1.*from Python"):
        train(config(updates_per_batch=2, steps=1), loss=loss)
        train(config(updates_per_batch=2), loss=loss, resume=True)
    assert last_step(tmp_path / "run") == 1


def test_a_failure_while_evaluating_on_the_way_keeps_its_step(config, tmp_path):
    failing = mock.patch("minigrpo.evidence.evaluate.generate", side_effect=MemoryError)
    with failing, pytest.raises(UserError, match="saved after step 2"):
        train(config(eval_every=2, eval_examples=2))
    assert last_step(tmp_path / "run") == len(lines(tmp_path / "run" / "metrics.jsonl")) == 2


def test_a_users_files_and_earlier_figures_stay(commands, config, tmp_path):
    run = train(config(steps=1, eval_examples=2, lora_rank=2))
    own = [run / "model" / "README.md", run / "model" / "a.gguf", run / "adapter" / "notes.txt"]
    for path in own:
        path.write_text("mine")
    commands.eval(run)
    whole = (run / "eval.json").read_text()
    assert commands.train("--resume", run).status == 0 and (run / "eval.json").read_text() == whole
    commands.eval(run, "--data", write_rows(tmp_path / "other.jsonl", [{"prompt": "new"}]))
    commands.train("--resume", run, "--steps", 2)
    kept = [json.loads((run / f"eval{n}.json").read_text())["splits"]["test"]["rows"] for n in (".1", ".2", ".3", "")]
    assert kept == [2, 12, 1, 2] and len(lines(run / "answers.2.jsonl")) == 12
    assert [path.read_text() for path in own] == ["mine"] * 3


def test_weights_follow_the_umask(config):
    before = os.umask(0o027)
    try:
        run = train(config(steps=1, lora_rank=2))
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in run.rglob("*.safetensors")] == [0o640] * 3


@pytest.fixture
def project(commands, tiny, tmp_path, monkeypatch):
    """A folder with its own model, data and reward, and one step of a run."""
    folder = tmp_path / "project"
    shutil.copytree(tiny, folder / "base")
    monkeypatch.chdir(folder)
    write_rows(folder / "rows.jsonl", [{"prompt": f"row {n}"} for n in range(20)])
    (folder / "my.py").write_text("def length(completions):\n    return [len(set(c)) for c in completions]")
    flags = "--model base --data rows.jsonl --reward my.py:length --lora-rank 2 --max-new-tokens 4 --general none"
    assert commands.train(*flags.split(), "--steps", 1, "--out", "runs/a").status == 0
    monkeypatch.chdir(tmp_path)
    return folder


def test_a_project_that_moved_evaluates_and_resumes(commands, project, tmp_path):
    run = project.rename(tmp_path / "moved") / "runs" / "a"
    assert "on 2 rows" in commands.eval(run).out
    assert commands.train("--resume", run, "--steps", 2).status == 0 and last_step(run) == 2


def test_a_copy_uses_its_own_files_and_an_input_may_be_given_by_a_new_path(commands, project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy")
    (project / "my.py").write_text("raise SystemExit")
    data, base = (copy / "rows.jsonl").rename(tmp_path / "renamed.jsonl"), (copy / "base").rename(tmp_path / "b")
    named = ["--data", data, "--model", base, "--reward", f"{copy}/my.py:length"]
    assert f"{copy}/my.py:length, which you have not named" in commands.eval(copy / "runs/a").err
    assert commands.train("--resume", copy / "runs/a", "--steps", 2, *named).status == 0
    assert commands.eval(copy / "runs/a").status == 0


def test_a_run_that_is_put_into_another_project_runs_none_of_its_code_and_takes_none_of_its_rows(
    commands, project, tmp_path
):
    other = shutil.copytree(project, tmp_path / "other")
    write_rows(other / "rows.jsonl", [{"prompt": f"another {n}"} for n in range(20)])
    assert "you have not named" in commands.eval(other / "runs/a").err
    assert "rows.jsonl has changed" in commands.eval(other / "runs/a", "--reward", f"{project}/my.py:length").err


def test_training_rows_never_pass_for_held_out_ones(commands, project):
    said = commands.eval(project / "runs/a", "--data", project / "rows.jsonl").out
    assert "on 20 rows (NOT HELD OUT: 18 of them are training rows, such as " in said and "rows.jsonl, line" in said
    assert "NOT HELD OUT" not in commands.eval(project / "runs/a").out


def test_changed_base_weights_and_no_usable_row_are_errors(commands, project):
    from tiny import write_model

    result = commands.eval(project / "runs/a", "--max-prompt-tokens", 1)
    assert result.status == 2 and "no row is left to evaluate" in result.err
    write_model(project / "base", seed=1)
    result = commands.eval(project / "runs/a")
    assert result.status == 2 and "weights in" in result.err and "have changed" in result.err


def test_a_reward_that_is_all_0_gets_no_shares_interval():
    intervals = describe([Score(0.0, "wrong")] * 10)[1]
    assert intervals["reward"] == (0, 0) and intervals["accuracy"][1] > 0.25


def test_the_report_holds_only_a_few_groups_of_the_log(tmp_path):
    samples = ({"step": n, "group": 0, "advantage": n % 2, "prompt": "x" * 10_000} for n in range(1000))
    write_rows(tmp_path / "samples.jsonl", samples)
    tracemalloc.start()
    groups, (_, peak) = some_groups(tmp_path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [group[0]["step"] for group in groups] == [1, 501, 999] and peak < 10**6


def test_a_resumed_run_goes_on_in_the_same_wandb_run(commands, config, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    commands.train("--resume", train(config(steps=1, trackers=["wandb"])), "--steps", 2)
    train(config(steps=1, trackers=["wandb"], out=tmp_path / "other"))
    first, resumed, other = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == resumed["id"] != other["id"] and resumed["resume"] == "allow"
    opened = wandb.init.return_value.__enter__.return_value
    opened.define_metric.assert_called_with("*", step_metric="step")
    # With a `step` of its own, wandb would drop the steps that a crash makes a run repeat.
    assert [(call.args[0]["step"], call.kwargs) for call in opened.log.call_args_list] == [(1, {}), (2, {}), (1, {})]


def test_a_gated_models_error_keeps_the_advice_to_log_in(monkeypatch):
    monkeypatch.setattr(huggingface, "snapshot_download", mock.Mock(side_effect=OSError("401.\n\nPlease log in.")))
    with pytest.raises(UserError, match=r"401\. Please log in"):
        huggingface.locate("some/model")


def test_a_save_on_the_way_that_fails_does_not_end_the_run(config, monkeypatch, capsys):
    monkeypatch.setattr("minigrpo.run.run.SAVE_SECONDS", 0)
    failures, save = iter([UserError("the disk is full")]), checkpoint.save

    def save_or_fail(*arguments):
        if failure := next(failures, None):
            raise failure
        save(*arguments)

    monkeypatch.setattr(checkpoint, "save", save_or_fail)
    assert last_step(train(config(steps=2))) == 2 and "the disk is full. The run goes on" in capsys.readouterr().err
