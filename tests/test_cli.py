"""Flags, files of settings, and finding a task."""

import re
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest
from helpers import CASES, ROOT, TOY, write_config

from minigrpo import Config, load_task
from minigrpo.cli import eval_command, train_command


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        command(["--help"])
    text = capsys.readouterr().out
    return text, re.findall(r"(?m)^  (--[\w-]+)", text)


def test_help_begins_with_the_ten_common_flags_and_lists_every_setting(capsys):
    text, flags = help_of(train_command, capsys)
    common = "task model data db reward recipe steps lora-rank learning-rate out"
    assert flags[:12] == ["--config", "--resume", *(f"--{name}" for name in common.split())]
    assert {f"--{field.name.replace('_', '-')}" for field in fields(Config)} == set(flags[2:])
    assert all(form in text for form in ("--steps N", "--beta X", "--data FILE", "--precision bf16|fp32"))


def test_the_help_of_eval_leaves_out_what_only_training_uses(capsys):
    text, flags = help_of(eval_command, capsys)
    assert {"--ask", "--data", "--samples"} < set(flags) and "--learning-rate" not in text and "--steps" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --task (json, sql"),
        ("--task sqll", "did you mean 'sql'"),
        ("--task sql --step 3", "did you mean '--steps'"),
        ("--task sql --group-size 4", "did you mean '--rollouts-per-prompt'"),
        ("--task sql --num_generations=4", "did you mean '--rollouts-per-prompt'"),
        ("--config peer.yaml", "unknown setting 'max_completion_length'; did you mean 'max_new_tokens'"),
        ("--task sql --learning-rate 1e-6", "add `lora_rank: 0` (--lora-rank 0). To train adapters, `lora_rank: 32`"),
        ("--task sql --steps 2.5", "--steps must be a whole number"),
        ("--task sql --beta nan", "--beta must be a number"),
        ("--task sql --temperature 0", "--temperature must be above 0"),
        ("--task sql --rollouts-per-prompt 1", "at least 2"),
        ("--task sql --reward desing=sparse", "did you mean 'design'"),
        ("--task json --algorithm grpoo", "did you mean 'grpo'"),
        ("--task json --device tpu", "--device tpu is not available"),
        ("--task json --data missing.csv", "cannot read missing.csv"),
        ("--config typo.yaml", "typo.yaml: unknown setting 'learning_rat'; did you mean 'learning_rate'"),
        ("--config twice.yaml", "twice.yaml is not valid YAML: line 4 repeats the key 'design'"),
        ("--config respelt.yaml", "respelt.yaml sets lora_rank twice, the second time as 'lora-rank'"),
        ("--config switch.yaml", "switch.yaml: `tidy_chats` only restored an earlier release's behaviour"),
        ("--task sql --no-show-checks", "delete that line or flag"),
        ("--task sql --reward siblings=false", "`siblings` only restored"),
        ("--resume .", "not a run folder"),
    ],
)
def test_a_mistake_ends_with_status_2_and_one_line(commands, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.yaml").write_text("task: sql\nlearning_rat: 1e-6\n")
    (tmp_path / "switch.yaml").write_text("task: sql\ntidy_chats: false\n")
    (tmp_path / "peer.yaml").write_text("task: sql\nmax_completion_length: 9\n")
    (tmp_path / "twice.yaml").write_text("task: sql\nreward:\n  design: sparse\n  design: partial\nmodel: .\n")
    (tmp_path / "respelt.yaml").write_text("task: sql\nlora_rank: 8\nlora-rank: 4\nmodel: .\n")
    result = commands.train(*arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1) and message in result.err


def test_running_out_of_memory_names_the_flag_to_lower(commands, config, tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr("minigrpo.trainer.Predictions", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    write_config(tmp_path / "toy.yaml", config())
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


def test_help_shows_the_values_that_a_run_would_get(capsys):
    def shown(*flags):
        text = " ".join(help_of(lambda help: train_command([*flags, *help]), capsys)[0].split())
        return dict(re.findall(r"(--[\w-]+) [NX] .*?\(default: (.*?)\)", text))

    assert shown()["--steps"] == "100; sql: 64" and shown()["--learning-rate"] == "0.00012; json: 0.0002"
    assert shown("--task", "sql")["--steps"] == "64" and shown("--task", "sql", "--recipe", "paper")["--beta"] == "0.04"


def test_a_users_own_train_py_is_never_taken_for_ours(tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit('the wrong file')")
    code = f"import sys; sys.path.append({str(ROOT)!r}); import minigrpo; print(minigrpo.train.__code__.co_filename)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == str(
        ROOT / "train.py"
    )
