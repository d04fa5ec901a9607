"""Asking a model, with retries; what the user can tell it; and the model card."""

import io
import json
import re

import pytest
import yaml
from helpers import CASES, lines, write_rows
from sql_helpers import COUNT, contents, database, example, make_task
from tiny import EOS

import minigrpo
from minigrpo import UserError, train
from minigrpo.sampler import GroupSampler

NAMES = "SELECT id, name FROM products ORDER BY id"


@pytest.fixture
def shop(tmp_path):
    return database(tmp_path / "db" / "shop.sqlite", (CASES / "shop.sql").read_text(encoding="utf-8"))


@pytest.fixture
def run(config, shop, tmp_path):
    (tmp_path / "notes.txt").write_text("Prices are in {euros}.\n")
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "How many?", "query": COUNT}])
    options = {"notes": str(tmp_path / "notes.txt"), "tables": ["Orders", "products"]}
    return train(config(task="sql", db=shop, data=data, steps=1, max_new_tokens=2, reward=options, system="Be brief."))


@pytest.fixture
def says(monkeypatch):
    """Has the model give these completions: for each prompt of each call, a list. Returns the prompts that it got."""

    def script(*groups):
        left, prompts = iter(groups), []

        def sample(self, asked, rollouts, seed):
            prompts.extend(asked)
            return [[[*text.encode(), *[EOS] * (text[-1] != "…")] for text in next(left)] for _ in asked]

        monkeypatch.setattr(GroupSampler, "__call__", sample)
        return prompts

    return script


def test_a_question_gets_trainings_prompt_and_its_query_and_rows(commands, run, says):
    prompts = says([NAMES])
    result = commands.eval(run, "--ask", "How many?")
    assert result.status == 0 and result.out.startswith(f"{NAMES}\n  id  name\n  1 ")
    assert result.out.endswith("(the first 20 of 40 rows)\n\n")
    trained, asked = lines(run / "samples.jsonl")[0]["prompt"], bytes(t for t in prompts[0] if t < 256).decode()
    assert asked == "system\n" + trained.replace("\n\n", "user\n", 1) + "assistant\n```sql\n"
    assert "Question: YOUR QUESTION" in (run / "model" / "README.md").read_text()
    assert "Prices are in {euros}.\nQuestion" in asked and "TABLE customers" not in asked and "TABLE orders" in asked


def test_a_failing_query_is_retried_and_the_commonest_result_wins(run, says):
    tries = ["SELECT MAX(id) FROM products", "nonsense", "nonsense", "nonsense", COUNT, COUNT.replace("*", "id")]
    says(["SELECT nmae FROM orders"], tries)
    answer = minigrpo.load(run).ask("How many?")
    assert (answer.ok, answer.answer, answer.columns) == (True, COUNT, ["COUNT(*)"]) and "nmae" in answer.reason


def test_no_guess_is_an_answer_and_nothing_changes_the_database(commands, run, shop, says, monkeypatch):
    bad = ["DELETE FROM orders", f"{COUNT}; DROP TABLE orders", "SELECT 7", "SELECT 7 FROM orders", f"{COUNT} -- …"]
    says(bad[:1], bad, ["SELECT x'00ff', char(27) || name FROM products LIMIT 1"])
    before = contents(shop.parent)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"'; DROP TABLE orders; --\n\nA blob?\n{'long ' * 999}\n"))
    result = commands.eval(run, "--ask", "--json")
    none, blob, long = map(json.loads, result.out.splitlines())
    assert result.status == 1 and contents(shop.parent) == before
    assert (none["ok"], none["answer"], none["rows"]) == (False, None, []) and "not a SELECT" in none["reason"]
    assert blob["ok"] and blob["rows"][0][0] == "00ff" and "too long" in long["reason"]


def test_a_json_answer_is_an_object_in_the_models_order_and_order_splits_no_vote(commands, tiny, says):
    tries = ['{"b": "y", "a": "y"}', '{"b": "x", "a": "1"}', '{"a": "1", "b": "x"}']
    says(["bad"], tries)
    flags = ["--task", "json", "--model", tiny, "--reward", "required_fields=[a, b]", "--max-prompt-tokens", 4000]
    assert commands.eval(*flags, "--ask", "?", "--json").out.startswith(f'{{"answer": {tries[1]}, "ok": true')


def test_a_model_can_be_asked_with_no_run(commands, tiny, shop, says):
    says(["SELECT char(27) || name AS n FROM products WHERE id = 1"])
    assert r"  \x1b" in commands.eval("--task", "sql", "--model", tiny, "--db", shop, "--ask", "?").out
    assert "needs --db" in commands.eval("--task", "sql", "--model", tiny, "--ask", "?").err


def test_any_other_task_prints_the_completion_that_evaluation_got(commands, config):
    run = train(config(steps=1, eval_examples=3))
    model = minigrpo.load(run)
    for line in lines(run / "answers.jsonl"):
        assert model.ask(line["prompt"]).answer == line["after"]["completion"]


def test_a_task_with_only_examples_of_its_own_lends_their_form(config, says):
    class Own(minigrpo.Task):
        def splits(self):
            return {"train": [minigrpo.Example([{"role": "system", "content": "S"}, {"role": "user", "content": "U"}])]}

    assert Own(config()).asked("Q").text == "S\n\nQ"


def test_retry_is_measured_apart_from_the_greedy_answer(commands, run, says, tmp_path):
    data = write_rows(tmp_path / "new.jsonl", [{"question": name, "query": COUNT} for name in "abcd"])
    says(*[["bad"], ["bad"], [COUNT], [NAMES], [COUNT] * 8, ["bad"] * 8] * 2)
    out = commands.eval(run, "--data", data, "--retry").out
    assert "accuracy 25.0% -> 25.0% on 4 rows" in out and re.search(r"with_retry_accuracy +50.0% .* 50.0%", out)


def test_a_schema_keeps_its_checks(tmp_path):
    script = (
        "CREATE TABLE t (s TEXT CHECK (s IN ('a)', -- why\n 'it''s')), \"check\" INT); INSERT INTO t VALUES ('a)', 1)"
    )
    db = database(tmp_path / "a.db", script)
    assert "INT, CHECK (s IN ('a)', 'it''s')));" in example(make_task(db), query="SELECT s FROM t").text


PEOPLE = """
CREATE TABLE person (id INTEGER PRIMARY KEY, email TEXT, country TEXT, age INT);
CREATE TABLE pet (id INTEGER PRIMARY KEY, country TEXT);
INSERT INTO person VALUES (1, 'a@x', 'USA', 9), (2, 'b@x', 'USA', 9);
INSERT INTO person VALUES (3, 'c@x', 'United Kingdom', 9), (4, 'd@x', 'Peru', 9);
INSERT INTO pet VALUES (1, 'Côte d''Ivoire'), (2, '```'), (3, 'a' || char(10) || 'b');
"""


def test_the_prompt_shows_common_values_only_if_asked(tmp_path):
    path, row = database(tmp_path / "a.db", PEOPLE), {"query": "SELECT COUNT(*) FROM pet"}
    assert "USA" not in example(make_task(path), **row).text
    shown = [line for line in example(make_task(path, values=2), **row).text.splitlines() if line.startswith("--")]
    assert shown == ["-- person.country: 'USA', 'Peru', ...", "-- pet.country: 'Côte d''Ivoire', ..."]


@pytest.mark.parametrize(
    ("condition", "reason"),
    [
        ("p.country = 'United States'", "'United States' matches no row's country; the nearest values are 'USA', "),
        ("p.country IN ('Peru', 'UK')", "'UK' matches no row's country; the nearest values are 'United Kingdom', "),
        ("pet.country LIKE 'Peru'", "'Peru' matches no row's country"),
        ("lower(p.country) = 'usa' AND email LIKE 'd%'", ""),
    ],
)
def test_a_text_that_matches_no_row_is_named_with_the_nearest_values(tmp_path, condition, reason):
    task = make_task(database(tmp_path / "a.db", PEOPLE))
    (answer,) = task.usable([task.asked("?")], [f"SELECT COUNT(*) FROM person p JOIN pet USING (id) WHERE {condition}"])
    assert answer.rows == [(0,)] and answer.reason.startswith(reason) and bool(answer.reason) == bool(reason)


def test_the_start_says_how_many_rows_to_write(config, shop, capsys):
    data = [{"question": f"{n}?", "query": f"{COUNT} WHERE id > {n}"} for n in range(10)]
    train(config(task="sql", db=shop, data=data, holdout=0.2, eval_examples=99, steps=1, max_new_tokens=1))
    assert "2 held-out rows cannot show a modest gain, which takes 50. Write about 250 rows" in capsys.readouterr().err


def test_prompts_that_are_too_long_are_told_their_size_and_the_remedy(config, shop, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "?", "query": COUNT}])
    with pytest.raises(UserError, match=r"too long: \d+ tokens, over the limit of 99 .*--reward tables="):
        train(config(task="sql", db=shop, data=data, max_prompt_tokens=99))
    with pytest.raises(UserError, match="did you mean 'orders'"):
        example(make_task(shop, tables="ordres"), query=COUNT)


def test_the_start_warns_of_too_few_held_out_rows(config, capsys):
    train(config(steps=1, eval_examples=2))
    assert "warning: 2 held-out rows cannot show a modest gain" in capsys.readouterr().err


def test_the_model_card_has_the_base_the_prompt_and_the_figures_of_its_weights(commands, config, tiny):
    run = train(config(steps=1, eval_examples=2))
    card = (run / "model" / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["base_model"] == tiny.name and "--ask" in card
    assert (
        "<s><|turn|>user\nYOUR MESSAGE, WORDED AS IN TRAINING<|end|><|turn|>assistant\n" in card
        and "test: accuracy" in card
    )
    commands.train("--resume", run, "--steps", 2, "--eval-examples", 0)
    assert "has not been evaluated" in (run / "model" / "README.md").read_text()
