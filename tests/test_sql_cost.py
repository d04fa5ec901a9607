"""What a right query earns for being cheap, under the default options, and how its slowdown is reported."""

import json
import math
import sqlite3

import pytest
from helpers import write_rows
from sql_helpers import make_task, score

from minigrpo import Config, Score, load_task, train
from minigrpo.evidence.comparison import both_correct
from minigrpo.evidence.report import changed_rows
from minigrpo.evidence.tables import headline

CHEAP = "SELECT SUM(total) FROM orders WHERE id BETWEEN 10 AND 60"
SLOW = "SELECT SUM(total) FROM orders WHERE id + 0 BETWEEN 10 AND 60"


@pytest.fixture(scope="module")
def task(shop):
    return make_task(shop)


@pytest.fixture(scope="module")
def expected(task, shop):
    return [list(row) for row in task.workers.run(shop, CHEAP).rows]


def rewards(task, *queries, **row):
    return [s.reward for s in score(task, *queries, **row)]


def test_every_slow_form_of_the_built_in_set_loses_many_points_and_its_reference_none():
    task = load_task(Config(task="sql", reward={"questions": "slow"}))
    examples = task.examples(task.built_in()["test"] + task.built_in()["slow"][::3])
    assert len({example.row["kind"] for example in examples}) >= 10
    fast, slow = (task.score(examples, [e.row[key] for e in examples]) for key in ("query", "slow_query"))
    assert {(s.reward, s.metrics["cheap_share"], s.metrics["ln_slowdown"]) for s in fast} == {(100, True, 0)}
    assert {s.verdict for s in slow} == {"correct"} and not any(s.metrics["cheap_share"] for s in slow)
    assert max(s.reward for s in slow) < 80
    assert max(s.reward for s in slow if s.metrics["ln_slowdown"] > math.log(20)) <= 43


def test_the_slowdown_is_against_the_reference_whatever_the_cost(task, shop):
    cheap, slow = (task.workers.run(shop, query).steps for query in (CHEAP, SLOW))
    for judge in (task, make_task(shop, cost="steps"), make_task(shop, cost="wall")):
        assert score(judge, SLOW, query=CHEAP)[0].metrics["ln_slowdown"] == math.log(slow / max(cheap, 200)) > 3
    assert score(task, CHEAP, query=SLOW)[0].metrics["ln_slowdown"] < -3


def test_a_slow_reference_does_not_hide_a_cheaper_sibling(task):
    assert rewards(task, SLOW, query=SLOW) == [100]
    assert rewards(task, CHEAP, SLOW, query=SLOW) == rewards(task, CHEAP, SLOW, query=CHEAP)


def test_with_only_an_expected_result_the_cheapest_right_sibling_stands_for_the_reference(task, expected):
    cheap, slow, wrong = rewards(task, CHEAP, SLOW, "SELECT MAX(id) FROM orders", expected_result=expected)
    assert [cheap, slow, wrong] == [*rewards(task, CHEAP, SLOW, query=CHEAP), 0] and cheap == 100 and slow < 45
    assert rewards(task, SLOW, expected_result=expected) == [100]


def test_a_reference_in_another_order_than_the_expected_result_casts_no_doubt(task):
    reference = "SELECT id FROM orders WHERE id <= 3"
    query = "SELECT id FROM orders WHERE id <= 3 AND 'unsaid' != '' ORDER BY id DESC"
    assert rewards(task, query, query=reference, expected_result=[[3], [2], [1]], ordered=True) == [100]


@pytest.mark.parametrize("count", [5, 40])
def test_a_cheap_query_that_is_not_equivalent_lowers_no_reward(task, count):
    honest = f"SELECT COUNT(*) FROM orders WHERE id + 0 <= {count}"
    recalled = f"SELECT COUNT(*) FROM (SELECT 1 FROM orders LIMIT {count})"
    assert rewards(task, honest, recalled, expected_result=[[count]])[0] == 100


def test_the_slowdown_is_a_geometric_mean_with_a_paired_factor_on_the_rows_that_both_get_right():
    def scores(*slowdowns):
        return [
            Score(1, "correct", metrics={"ln_slowdown": math.log(x)}) if x else Score(0, "wrong") for x in slowdowns
        ]

    both = both_correct(scores(32, 2, 1000, None), scores(1, 1, None, 1000))
    margin = 1.959964 * math.log(4)  # the changes are -5 ln 2 and -ln 2
    assert both["change"]["ln_slowdown"] == pytest.approx([-math.log(8) + n * margin for n in (0, -1, 1)])
    said = headline("slow", {"rows": 4, "left_out": {}, "before": {"accuracy": 0.75}, "both_correct": both})
    assert "2 rows that both get right, geometric mean slowdown 8 -> 1: x 0.125 [0.00826, 1.89]" in said


def test_the_report_shows_the_queries_whose_cost_changed_most(tmp_path):
    def answer(slowdown):
        return {"verdict": "correct", "reward": 100, "ln_slowdown": math.log(slowdown)}

    pairs = {"same": (3, 2), "better": (4, 1), "best": (30, 1), "worse": (1, 5)}
    rows = [{"prompt": name, "before": answer(a), "after": answer(b)} for name, (a, b) in pairs.items()]
    write_rows(tmp_path / "answers.jsonl", rows)
    shown = {title: [row["prompt"] for row in rows] for title, rows in changed_rows(tmp_path).items() if rows}
    assert shown == {"Cheaper than before": ["best", "better"], "Dearer than before": ["worse"]}


def test_rescoring_compares_the_completions_of_a_question_wherever_they_stand(commands, shop, tmp_path):
    pair = [{"question": "?", "query": SLOW, "completion": query} for query in (SLOW, CHEAP)]
    others = [{"question": "Another?", "query": CHEAP, "completion": ""}] * 300

    def rescored(rows):
        data = write_rows(tmp_path / "rows.jsonl", rows)
        scores = commands.eval("--task", "sql", "--db", shop, "--data", data, "--rescore").rows
        return scores[0]["reward"], scores[-1]["reward"]

    assert rescored([pair[0], *others, pair[1]]) == rescored(pair) < (50, 100)


def test_a_run_records_sqlites_version_and_says_when_it_has_changed(commands, config, shop):
    rows = [{"question": "?", "query": CHEAP}]
    run = train(config(task="sql", db=shop, data=rows, steps=1, max_new_tokens=1, prompts_per_step=1))
    record = run / "source.json"
    assert json.loads(record.read_text())[0]["libraries"] == {"SQLite": sqlite3.sqlite_version}
    record.write_text(record.read_text().replace(sqlite3.sqlite_version, "3.0.0"))
    assert "SQLite's version changed after step 1" in commands.train("--resume", run, "--steps", 2).err
