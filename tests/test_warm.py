"""The warm start."""

import json
import os
import signal

import pytest
import torch
from helpers import CASES, lines, outcome, write_config, write_rows
from kinds import theirs
from tiny import END, EOS

from minigrpo import Config, UserError, load_task, train
from minigrpo.backend.setup import after_opening
from minigrpo.optimizer import Optimizer
from minigrpo.run.prepare import prepare
from minigrpo.run.settings import Choices
from minigrpo.task.data import Row

WAYS = [{"lora_rank": 0, "warm_learning_rate": 0.01}, {"lora_rank": 8, "warm_learning_rate": 0.03}]


@pytest.fixture
def warm(config, tmp_path):
    rows = [{"prompt": f"p{n}", "completion": "abcde"} for n in range(30)] + [{"prompt": "no answer"}]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    return lambda **settings: config(**{"data": data, "learning_rate": 1e-3, "warm_start": 3} | settings)


def test_the_first_loss_is_the_cross_entropy_of_the_right_answers_and_their_stop_token(config, tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "p", "completion": "abc"}])
    settings = config(data=data, warm_start=1, steps=0, temperature=0.5)
    setup = prepare(Choices(settings))
    prompt, answer = setup.encode(setup.splits["train"][0]), [*b"abc", END]
    loss = theirs(tiny)(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
    assert lines(train(settings) / "warm" / "metrics.jsonl")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert setup.tokenizer.closing("a plain prompt") == [EOS]


@pytest.mark.parametrize("way", WAYS)
def test_the_warm_model_is_the_reference_and_grpo_is_not_credited_with_its_gain(warm, capsys, way):
    run = train(warm(**way, warm_start=60, learning_rate=0, steps=1, eval_examples=3))
    test = json.loads((run / "eval.json").read_text())["splits"]["test"]
    assert [key for key in test if key in ("before", "warm", "after")] == ["before", "warm", "after"]
    assert test["before"]["accuracy"] == 0 and test["warm"]["accuracy"] == test["after"]["accuracy"] == 1
    assert test["warm_change"]["fixed"] == 3 and "GRPO: no change" in capsys.readouterr().out
    assert lines(run / "metrics.jsonl")[0]["kl"] == 0


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("updates", [1, 3, 5])
def test_a_run_that_is_stopped_in_either_stage_resumes_exactly(commands, warm, tmp_path, monkeypatch, way, updates):
    straight, taken, step = train(warm(**way)), [], Optimizer.step

    def interrupted(self, rate):
        taken.append(rate)
        if len(taken) == updates:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, rate)

    monkeypatch.setattr(Optimizer, "step", interrupted)
    halted = train(warm(**way, out=tmp_path / "halted"))
    assert len(taken) == updates and commands.train("--resume", halted).status == 0
    assert len(taken) == 3 + 4 and outcome(halted) == outcome(straight)
    assert lines(halted / "metrics.jsonl")[-1]["kl"] > 0


def test_a_warm_start_alone_is_a_whole_run(commands, warm, capsys):
    run = train(warm(**WAYS[1], steps=0, eval_examples=2))
    bars = capsys.readouterr().err
    assert "test, warm" in bars and "test, after" not in bars  # one model answers once
    assert all(line["after"] == line["warm"] != line["before"] for line in lines(run / "answers.jsonl"))
    alone = outcome(run)[2]
    assert (run / "report.html").exists()
    assert commands.train("--resume", run, "--steps", 1).status == 0 and len(lines(run / "metrics.jsonl")) == 1
    assert outcome(run / "warm")[2] == alone
    assert "test, after" in commands.eval(run, "--steps", 0).err


def test_rows_without_right_answers_are_refused_before_anything_is_written(config, tmp_path):
    with pytest.raises(UserError, match="--warm-start needs rows with a right answer"):
        train(config(warm_start=1))
    assert not (tmp_path / "run").exists()


def test_a_run_whose_groups_are_all_wrong_suggests_it_only_if_rows_have_right_answers(config, warm, capsys, tmp_path):
    for settings, suggested in [(warm(warm_start=0, steps=10), True), (config(steps=10, out=tmp_path / "b"), False)]:
        settings.learning_rate = 0
        train(settings)
        assert ("Try --warm-start" in capsys.readouterr().err) == suggested


def test_the_built_in_tasks_teach_answers_that_earn_full_marks_and_no_made_up_label():
    for name in ("sql", "json"):
        task = load_task(Config(task=name))
        examples = task.examples(task.built_in()["train"][:20])
        assert {s.verdict for s in task.score(examples, [task.right_answer(e) for e in examples])} == {"correct"}
    assert task.right_answer(task.examples([Row({"ticket": "Hi", "category": "billing"}, "a row")])[0]) is None


@pytest.mark.parametrize(
    ("steps", "shares"), [(1, [1]), (3, [0.5, 1, 0.5]), (9, [0.2, 0.4, 0.6, 0.8, 1, 0.8, 0.6, 0.4, 0.2])]
)
def test_a_short_warm_start_reaches_its_rate_and_shows_its_loss(commands, warm, tmp_path, steps, shares):
    file = write_config(tmp_path / "warm.yaml", warm(warmup_steps=5, steps=0, warm_learning_rate=0.01))
    said = commands.train("--config", file, "--warm-start", steps).err
    rates = [line["learning_rate"] for line in lines(tmp_path / "run" / "warm" / "metrics.jsonl")]
    assert rates == pytest.approx([0.01 * share for share in shares]) and "loss=" in said and "None" not in said


@pytest.mark.parametrize(
    ("opening", "taught"),
    [
        ("SELECT", {"SELECT name FROM products", "SELECT id FROM orders"}),
        ("So:\n```sql\n", {"So:\n```sql\nSELECT name FROM products\n```", "So:\n```sql\nselect id FROM orders\n```"}),
    ],
)
def test_what_is_taught_after_an_opening_is_a_right_answer(commands, tiny, tmp_path, opening, taught):
    queries = ["SELECT name FROM products", "select id FROM orders"]
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "?", "query": query} for query in queries])
    flags = ["--task", "sql", "--db", CASES / "shop.sql", "--data", data, "--holdout", 0, "--eval-examples", 0]
    flags += ["--model", tiny, "--warm-start", 1, "--warm-prompts-per-step", 2, "--steps", 0, "--out", tmp_path / "run"]
    assert commands.train(*flags, "--answer-opening", opening).status == 0
    samples = lines(tmp_path / "run" / "warm" / "samples.jsonl")
    assert {sample["completion"] for sample in samples} == taught


@pytest.mark.parametrize(
    ("opening", "answer", "rest"),
    [("So: SELECT", "select 1", " 1"), ("It is", "Sydney", "Sydney"), ("The grade", "E", "E"), ("", "a", "a")],
)
def test_only_whole_words_of_an_answer_count_as_said_by_the_opening(opening, answer, rest):
    assert after_opening(opening, answer) == rest


def test_an_opening_that_no_right_answer_can_follow_is_refused(commands, tiny, tmp_path):
    flags = ["--task", "json", "--model", tiny, "--max-prompt-tokens", 4000, "--warm-start", 1]
    data = write_rows(
        tmp_path / "rows.jsonl", [{"ticket": "Hi", "category": "billing", "priority": 1, "action": "reply"}]
    )
    assert "that can begin with 'Sure'" in commands.train(*flags, "--data", data, "--answer-opening", "Sure").err


def test_a_failure_in_the_first_grpo_step_says_that_the_warm_start_is_saved(warm):
    with pytest.raises(UserError, match="The warm start is saved"):
        train(warm(), collect=lambda *_: [])
