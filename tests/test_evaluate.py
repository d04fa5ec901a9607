"""Before and after, general ability, and the warnings of a run."""

import json
from collections import Counter
from functools import partial

import pytest
from helpers import lines, write_config, write_rows

from minigrpo import Config, Example, Score, Task, train
from minigrpo.evidence import evaluate
from minigrpo.evidence.general import GeneralAbility
from minigrpo.run import alerts as watching

alerts = partial(watching.alerts, could_warm_start=False, shown=[])


def results(run):
    return json.loads((run / "eval.json").read_text())


@pytest.fixture
def general(tmp_path):
    return write_rows(tmp_path / "general.jsonl", [{"prompt": f"Say {n}.", "match": "."} for n in range(8)])


def test_a_model_compared_with_itself_shows_no_change(commands, config, general):
    run = train(config(learning_rate=0, steps=1, general=general))
    assert commands.eval(run, "--samples", 3).out.count("no change") == 2
    test = results(run)["splits"]["test"]
    assert test["before"] == test["after"] and "pass@3" in test["after"] and results(run)["general"]["kl"] == 0
    assert all(line["before"] == line["after"] for line in lines(run / "answers.jsonl"))


def test_learning_shows_as_fixed_rows_and_the_figures_are_those_of_the_answers(config):
    run = train(config(steps=30, eval_examples=12))
    test, answers = results(run)["splits"]["test"], lines(run / "answers.jsonl")
    assert test["change"]["verdict"] == "better" and len(answers) == test["rows"] == 12
    for side in ("before", "after"):
        assert test[side]["accuracy"] == sum(line[side]["verdict"] == "correct" for line in answers) / 12


def test_the_base_model_answers_each_row_once(commands, config, monkeypatch):
    asked, generate = Counter(), evaluate.generate

    def counting(setup, model, examples, samples, label):
        asked[label] += len(examples)
        return generate(setup, model, examples, samples, label)

    monkeypatch.setattr(evaluate, "generate", counting)
    run = train(config(steps=1, eval_examples=5))
    assert commands.eval(run).status == commands.eval(run).status == 0
    assert asked == {"test, before": 12, "test, after": 5 + 12 + 12}


def test_rows_that_a_run_trained_on_never_become_its_held_out_rows(commands, config, tmp_path):
    rows = [{"prompt": f"row {n}"} for n in range(20)]
    run = train(config(steps=1, data=write_rows(tmp_path / "rows.jsonl", rows)))
    assert "on 2 rows" in commands.eval(run).out
    for flag, value in {"--seed": 1, "--holdout": 0.5}.items():
        assert f"{flag} has changed" in commands.eval(run, flag, value).err
    write_rows(tmp_path / "rows.jsonl", rows[::-1])
    assert "rows.jsonl has changed" in commands.eval(run).err
    assert "on 1 rows" in commands.eval(run, "--data", write_rows(tmp_path / "new.jsonl", [{"prompt": "new"}])).out


def test_comparing_runs_refuses_a_flag_that_it_would_ignore(commands):
    result = commands.eval("a", "b", "--data", "other.csv")
    assert result.status == 2 and "--data needs one run" in result.err


def test_one_model_is_evaluated_on_the_given_data(commands, config, tmp_path):
    write_config(tmp_path / "toy.yaml", config())
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    result = commands.eval("--config", tmp_path / "toy.yaml", "--data", data)
    assert result.status == 0 and "on 2 rows" in result.out and "->" not in result.out


def test_a_model_trained_to_answer_everything_in_json_is_flagged(config, general, capsys):
    class AlwaysJson(Task):
        def splits(self):
            return {"train": [Example([{"role": "user", "content": f"Say {n}."}]) for n in range(10, 30)]}

        def score(self, examples, completions):
            return [Score(text.startswith("{") + (text[1:2] in ('"', "'", "}"))) for text in completions]

    settings = config(steps=40, max_new_tokens=2, rollouts_per_prompt=256, learning_rate=1e-2, beta=0)
    settings.general, settings.eval_examples = general, 8
    found = results(train(settings, AlwaysJson()))["general"]
    assert (found["before"]["json_or_sql_rate"], found["after"]["json_or_sql_rate"]) == (0, 1) and found["kl"] > 0.1
    assert "WORSE, a significant drop" in capsys.readouterr().out


def test_the_general_set_has_200_items_which_no_stock_answer_passes():
    task = GeneralAbility(Config())
    examples = task.splits()["general"]
    assert len({example.text for example in examples}) >= 200
    for answer, most in {"": 0, '{"answer": "yellow"}': 0, "SELECT 1;": 0, "Sorry, I cannot help.": 0.2}.items():
        right = [score.verdict == "correct" for score in task.score(examples, [answer] * len(examples))]
        assert sum(right) <= most * len(examples), answer


@pytest.mark.parametrize(
    ("symptom", "warning"),
    [
        (lambda n: {"flat_share": 1}, "groups are flat"),
        (lambda n: {"top_answer_share": 0.9}, "one answer is taking over"),
        (lambda n: {"cut_off_share": 0.7}, "cut off"),
        (lambda n: {"kl": n / 10}, "running away"),
    ],
)
def test_each_symptom_has_its_own_warning(symptom, warning):
    calm = {"flat_share": 0.5, "top_answer_share": 0.2, "cut_off_share": 0, "kl": 0.1}
    healthy = [calm | {"reward": n, "eval_accuracy": n / 30} for n in range(30)]
    (message,) = alerts([line | symptom(n) for n, line in enumerate(healthy)])
    assert warning in message and not list(alerts(healthy))


def test_one_wild_step_is_no_symptom():
    calm = {"flat_share": 0.5, "top_answer_share": 0.2, "cut_off_share": 0, "kl": 0.1}
    assert not list(alerts([calm] * 9 + [calm | {"kl": 50}]))


def test_a_warning_is_given_once(config, capsys):
    train(config(steps=12, max_new_tokens=1))
    assert capsys.readouterr().err.count("warning: most completions are cut off") == 1
