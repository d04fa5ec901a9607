"""Flags, files of settings, and finding a task."""

import shutil
import subprocess
import sys
from dataclasses import fields

import pytest
from conftest import CASES, ROOT, TOY

from minigrpo import Config, load_task
from minigrpo.cli import Parser, configure
from minigrpo.run.prepare import resolve


def test_flags_beat_the_file_and_add_to_its_reward_options():
    flags = ["--config", str(CASES / "experiment.yaml"), "--steps", "20", "--reward", "filler-penalty=0.1"]
    config = configure(Parser("").flags(flags))
    assert (config.steps, config.learning_rate, config.max_new_tokens) == (20, 1e-6, 160)
    assert (config.reward["parser"], config.reward["filler_penalty"]) == ("json", 0.1)


def test_another_algorithm_or_model_does_not_inherit_the_recorded_clip_or_revision(tmp_path):
    (tmp_path / "config.yaml").write_text(Config(clip_high=0.2, revision="abc").to_yaml())
    same, other = configure({"algorithm": "grpo"}, tmp_path), configure({"algorithm": "cispo", "model": "m"}, tmp_path)
    assert (same.clip_high, same.revision, other.clip_high, other.revision) == (0.2, "abc", None, None)


def test_a_tasks_defaults_follow_the_precision_and_yield_to_flags():
    def resolved(task="json", **settings):
        config = Config(task=task, device="cpu", **settings)
        config = resolve(config, load_task(config))
        return config.learning_rate, config.prompts_per_step

    assert (resolved(precision="bf16"), resolved(precision="fp32")) == ((2e-6, 8), (4e-7, 8))
    assert (resolved("sql", precision="bf16"), resolved("sql", precision="fp32")) == ((3e-6, 4), (6e-7, 4))
    assert resolved(precision="fp32", learning_rate=0, prompts_per_step=4) == (0, 4)


def test_help_lists_every_setting():
    text = Parser("").format_help()
    assert all(f"--{field.name.replace('_', '-')}" in text for field in fields(Config))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --task (json, sql"),
        ("--task sqll", "did you mean 'sql'"),
        ("--task sql --step 3", "did you mean '--steps'"),
        ("--task sql --steps 2.5", "--steps must be a whole number"),
        ("--task sql --beta nan", "--beta must be a number"),
        ("--task sql --temperature 0", "--temperature must be above 0"),
        ("--task sql --rollouts-per-prompt 1", "at least 2"),
        ("--task sql --reward desing=sparse", "did you mean 'design'"),
        ("--task json --algorithm grpoo", "did you mean 'grpo'"),
        ("--task json --device tpu", "--device tpu is not available"),
        ("--task json --data missing.csv", "cannot read missing.csv"),
        ("--config typo.yaml", "typo.yaml: unknown setting 'learning_rat'; did you mean 'learning_rate'"),
        ("--resume .", "not a run folder"),
    ],
)
def test_a_mistake_ends_with_status_2_and_one_line(commands, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.yaml").write_text("task: sql\nlearning_rat: 1e-6\n")
    result = commands.train(*arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1) and message in result.err


def test_running_out_of_memory_names_the_flag_to_lower(commands, config, tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr("minigrpo.trainer.log_probs", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    (tmp_path / "toy.yaml").write_text(config().to_yaml())
    assert "Lower --token-budget" in commands.train("--config", tmp_path / "toy.yaml", "--out", tmp_path / "run").err


def test_a_file_dropped_into_rewards_is_a_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards").mkdir()
    shutil.copy(TOY, tmp_path / "rewards" / "foo.py")
    assert type(load_task(Config(task="foo"))).__name__ == "Letters"


def test_scoring_text_does_not_load_torch():
    code = "import sys; from minigrpo.cli import eval_command as run; sys.exit(run() or 'torch' in sys.modules)"
    flags = ["--task", "json", "--rescore", "--data", CASES / "tickets.jsonl"]
    assert subprocess.run([sys.executable, "-c", code, *flags], cwd=ROOT, capture_output=True).returncode == 0
