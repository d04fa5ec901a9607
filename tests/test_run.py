"""Whole runs: their folders, their messages, and resuming them."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import ROOT, TOY, lines, outcome, recorded, torchrun, write_config, write_rows
from kinds import edited
from safetensors.torch import load_file
from toy import Letters

from minigrpo import Score, UserError, cli, train
from minigrpo.run import checkpoint


@pytest.fixture
def flags(config, tmp_path):
    write_config(tmp_path / "toy.yaml", config())
    return ["--config", tmp_path / "toy.yaml", "--out", tmp_path / "run"]


def test_a_run_says_what_it_does_and_writes_its_folder(commands, flags, tmp_path):
    result, run = commands.train(*flags, "--eval-examples", 5, "--eval-every", 2), tmp_path / "run"
    assert result.status == 0
    assert all(text in result.err for text in ("cpu in fp32", "train: 22 rows", f"writing to {run}", "reward=", "kl="))
    assert "test: accuracy" in result.out and "on 5 rows" in result.out
    assert {path.name for path in (run / "checkpoint").iterdir()} == {"inputs.json", "state.safetensors"}
    assert {"before", "after"} < json.loads((run / "eval.json").read_text())["splits"]["test"].keys()
    metrics = lines(run / "metrics.jsonl")
    assert ["eval_accuracy" in line for line in metrics] == [False, True, False, True]
    names = (
        "reward reward_std flat_share loss kl entropy clip_fraction grad_norm completion_length cut_off_share seconds"
    )
    assert {*names.split(), "sample_seconds", "score_seconds", "learn_seconds"} < metrics[0].keys()
    samples = lines(run / "samples.jsonl")
    assert len(samples) == 4 * 4 * 8
    assert metrics[0]["reward"] == pytest.approx(sum(sample["reward"] for sample in samples[:32]) / 32)


def test_a_runs_config_repeats_it_in_a_new_folder(commands, config, straight, tmp_path, monkeypatch):
    run = train(config())
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert commands.train("--config", run / "config.yaml").status == 0
    assert [outcome(run) for run in Path("runs").iterdir()] == [straight, straight]


def test_another_run_is_never_overwritten(commands, config, straight, flags):
    run = train(config())
    result = commands.train(*flags, "--seed", 1)
    assert result.status == 2 and "not empty" in result.err
    assert outcome(run) == straight


def test_a_long_prompt_is_left_out_counted_and_listed(commands, flags, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "short"}, {"prompt": "long " * 30}])
    result = commands.train(
        *flags, "--data", data, "--eval-data", data, "--max-prompt-tokens", 50, "--eval-examples", 9
    )
    assert "train: 1 rows, 1 left out because the prompt is too long" in result.err
    assert "left out: 1 because the prompt is too long" in result.out
    assert lines(tmp_path / "run" / "left_out.jsonl")[0]["source"] == f"{data}, line 2"
    assert {sample["prompt"] for sample in lines(tmp_path / "run" / "samples.jsonl")} == {"short"}


def test_advantages_and_loss_can_be_ones_own(config):
    def loss(tokens, low, high):
        return tokens.advantages + 0 * tokens.policy, ~tokens.mask

    run = train(config(steps=1), Letters(config()), advantages=lambda rewards: torch.full_like(rewards, 7), loss=loss)
    assert lines(run / "metrics.jsonl")[0]["loss"] == pytest.approx(7)


def test_a_run_with_its_own_advantages_resumes_only_with_them(commands, config):
    run = train(config(steps=1), advantages=torch.ones_like)
    result = commands.train("--resume", run, "--steps", 2)
    assert result.status == 2 and "its own `advantages=`" in result.err
    train(config(steps=2), advantages=torch.ones_like, resume=True)
    assert len(lines(run / "metrics.jsonl")) == 2


def test_resuming_in_another_precision_warns_about_the_learning_rate(commands, config):
    run = train(config(steps=1))
    assert "was set for" not in commands.train("--resume", run, "--steps", 2).err
    assert "was set for fp32" in commands.train("--resume", run, "--steps", 3, "--precision", "bf16").err


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_two_steps_and_two_more_equal_four(commands, config, tmp_path, precision):
    four = outcome(train(config(out=tmp_path / "four", precision=precision, warmup_steps=3)))
    run = train(config(steps=2, precision=precision, warmup_steps=3))
    assert commands.train("--resume", run, "--steps", 4).status == 0
    assert outcome(run) == four
    assert four[0][2]["kl"] > 0  # a reference reloaded from the trained weights would make this 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_saves_and_says_how_to_go_on(commands, config, straight, capsys, number):
    class Interrupted(Letters):
        def score(self, examples, completions):
            os.kill(os.getpid(), number)
            return super().score(examples, completions)

    run = train(config(), Interrupted(config()))
    assert f"--resume {run}" in capsys.readouterr().err and len(lines(run / "metrics.jsonl")) == 1
    commands.train("--resume", run)
    assert outcome(run) == straight


def test_out_may_spell_the_runs_own_folder_in_another_way(commands, config, tmp_path, monkeypatch):
    run = train(config(steps=1))
    monkeypatch.chdir(tmp_path)
    assert commands.train("--resume", "run", "--out", run, "--steps", 2).status == 0
    assert commands.eval("run", "--out", run, "--eval-examples", 1).status == 0


KILL_AT_EVERY_WRITE = """
import os, signal, sys, torch
from minigrpo import Config, train
from minigrpo.evidence import report
torch.set_num_threads(1)
torch.optim.AdamW([torch.zeros(1)])  # slow imports, made once and not in every child
report.find_spec = lambda name: None
for moment in range(1, 1000):
    out = f"{sys.argv[3]}/{moment}"
    if os.fork() == 0:
        left = [moment]
        def count(event, arguments):
            writes = event.startswith(("os.re", "os.rm", "os.mk")) or (event == "open" and arguments[2] & 3)
            if writes and str(arguments[0]).startswith(out):
                left[0] -= 1
                if left[0] == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(count)
        train(Config(task=sys.argv[1], model=sys.argv[2], out=out, device="cpu", precision="fp32", steps=2,
                     recipe="paper", eval_examples=0, save_every=1))
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


def test_after_kill_9_at_any_write_the_run_resumes_as_if_nothing_had_happened(commands, tiny, config, tmp_path):
    straight = outcome(train(config(steps=2)))
    subprocess.run([sys.executable, "-c", KILL_AT_EVERY_WRITE, TOY, tiny, tmp_path / "killed"], check=True, cwd=ROOT)
    runs = [path.parent for path in (tmp_path / "killed").glob("*/config.yaml")]
    assert len(runs) > 25 and any((run / "checkpoint.partial" / "state.safetensors").exists() for run in runs)
    for run in runs:
        with (run / "metrics.jsonl").open("a") as file:
            file.write('{"step": 3, "rew')  # a kill can also land inside a write
        assert commands.train("--resume", run).status == 0
        assert outcome(run) == straight, run


def test_a_full_disk_leaves_the_last_checkpoint_whole(commands, config, straight, monkeypatch):
    def half_written(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    run = train(config(steps=2))
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_file", half_written)
        result = commands.train("--resume", run, "--steps", 4)
    assert result.status == 2 and "No space left" in result.err
    commands.train("--resume", run)
    assert outcome(run) == straight


def test_disk_space_is_checked_before_step_1(commands, flags, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "saving needs" in commands.train(*flags).err and not (tmp_path / "run").exists()


def test_resuming_refuses_changed_data_and_settings_by_name(commands, config, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": 1}])
    run = train(config(data=data, steps=1))
    assert "cannot change --beta" in commands.train("--resume", run, "--beta", 0.5).err
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": 2}])
    result = commands.train("--resume", run, "--steps", 2)
    assert result.status == 2 and f"{data} has changed" in result.err
    assert recorded(run)["steps"] == 1


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda scores: 1 / 0, "ZeroDivisionError"),
        (lambda scores: [Score(float("nan"))] * len(scores), "nan"),
        (lambda scores: scores[1:], "31 scores for 32"),
    ],
)
def test_a_faulty_reward_stops_the_run_by_name_after_saving(commands, config, straight, tmp_path, fault, named):
    class Faulty(Letters):
        calls = 0

        def score(self, examples, completions):
            self.calls += 1
            scores = super().score(examples, completions)
            return fault(scores) if self.calls > 2 else scores

    with pytest.raises(UserError, match=rf"(?s)Faulty.*{named}.*'prompt': 'train .*saved after step 2"):
        train(config(), Faulty(config()))
    commands.train("--resume", tmp_path / "run")
    assert outcome(tmp_path / "run") == straight


def test_under_torchrun_one_process_writes_every_group(flags, straight, tmp_path):
    torchrun(ROOT / "train.py", *flags, "--steps", 2, "--prompts-per-step", 3)
    samples = lines(tmp_path / "run" / "samples.jsonl")
    assert [line["step"] for line in lines(tmp_path / "run" / "metrics.jsonl")] == [1, 2]
    assert [sample["prompt"] for sample in samples] == [sample["prompt"] for sample in straight[1][:48]]


def test_tensorboard_gets_the_metrics(config):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(config(trackers=["tensorboard"], steps=2))
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("reward")
    assert [e.value for e in events] == pytest.approx([line["reward"] for line in lines(run / "metrics.jsonl")])


def test_a_run_that_began_with_its_stored_head_ignored_still_resumes(config, tiny, tmp_path):
    model = edited(tiny, tmp_path, tie_word_embeddings=True)
    with mock.patch("minigrpo.huggingface.has_own_head", return_value=False):
        run = train(config(model=model, steps=1, learning_rate=0))
    train(config(model=model, steps=2, learning_rate=0), resume=True)
    weights = load_file(run / "model" / "model.safetensors")
    assert torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])


CLASHING = """
import minigrpo, toy
class Clashing(toy.Letters):
    def score(self, examples, completions):
        metrics = dict.fromkeys(["step", "reward", "accuracy", "kl", "seconds"], 99)
        return [minigrpo.Score(s.reward, s.verdict, metrics=metrics) for s in super().score(examples, completions)]
"""


def test_a_tasks_metric_never_replaces_one_of_the_runs_own(commands, flags, straight, tmp_path):
    (tmp_path / "clashing.py").write_text(CLASHING)
    commands.train(*flags, "--task", tmp_path / "clashing.py", "--steps", 2)
    assert commands.train("--resume", tmp_path / "run", "--steps", 4).status == 0
    logged = {f"logged/{name}": 99 for name in ("step", "reward", "accuracy", "kl")}
    assert outcome(tmp_path / "run")[0] == [line | logged for line in straight[0]]


def test_a_resume_keeps_a_log_whose_steps_were_overwritten(commands, config):
    run = train(config(steps=2))
    write_rows(run / "metrics.jsonl", [line | {"step": 99.0} for line in lines(run / "metrics.jsonl")])
    commands.train("--resume", run, "--steps", 3)
    assert len(lines(run / "metrics.jsonl")) == 3


def test_a_missing_tracker_is_found_before_the_model_loads(commands, flags, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr("minigrpo.huggingface.read_tensors", None)
    result = commands.train(*flags, "--trackers", "wandb")
    assert result.status == 2 and "pip install wandb" in result.err and not (tmp_path / "run").exists()


def test_after_a_nan_gradient_the_advice_is_a_command_that_runs(commands, flags, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, flags)])
    monkeypatch.setattr(cli, "launcher", lambda: ["train.py"])
    said = []
    monkeypatch.setattr(cli, "say", said.append)
    assert cli.train_command(loss=lambda tokens, *_: (tokens.policy * torch.nan, ~tokens.mask)) == 2
    _, *advice = shlex.split(said[0].partition("the gradient is nan at step 1. No step was saved. Start anew: ")[2])
    assert commands.train(*advice).status == 0
    assert recorded(next(Path("runs").iterdir()))["learning_rate"] == Letters.learning_rate / 2
