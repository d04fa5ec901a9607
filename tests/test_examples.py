"""Everything in examples/, on a tiny model."""

import json

import pytest
from conftest import ROOT, lines

from examples import serve, trl_rewards
from minigrpo import train

COMMANDS = [
    "--task examples/sort_task.py",
    "--data examples/sums.jsonl --reward examples/trl_rewards.py:right examples/trl_rewards.py:brief",
    "--task json --reward schema=examples/orders/schema.json --data examples/orders/train.jsonl",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_an_example_trains_and_is_evaluated(commands, tiny, tmp_path, monkeypatch, command):
    monkeypatch.chdir(ROOT)
    small = ["--steps", 1, "--max-new-tokens", 2, "--eval-examples", 2, "--general", "none"]
    result = commands.train(*command.split(), *small, "--model", tiny, "--out", tmp_path / "run")
    assert result.status == 0 and "warning" not in result.err and len(lines(tmp_path / "run" / "answers.jsonl")) == 2


def test_the_sorting_task_passes_its_audit(commands):
    assert "passed" in commands.eval("--task", ROOT / "examples" / "sort_task.py", "--audit").out


def test_the_last_number_is_the_answer_to_a_sum():
    completions = [[{"role": "assistant", "content": text}] for text in ("3 - 5 = -2.", "-2 + 1", "no")]
    assert trl_rewards.right(completions, answer=[-2] * 3) == [1, 0, 0]


def test_serving_retries_until_an_answer_is_valid_and_else_gives_none(config, monkeypatch):
    data = str(ROOT / "tests" / "cases" / "tickets.jsonl")
    label = serve.labeller(train(config(task="json", data=data, steps=1, max_new_tokens=1)))
    assert label("Help.") is None
    valid = json.dumps({"action": "reply", "category": "billing", "priority": 2})
    answers = iter(["Sure!", valid.replace("2", "9"), valid])
    monkeypatch.setattr(serve.Sampler, "__call__", lambda *_: [[list(next(answers).encode())]])
    assert label("Help.") == valid
