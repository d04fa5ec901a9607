"""What counts as the right result: typed-in answers, ties, column order, spreadsheet cells, and a database in use."""

import json
import random
import sqlite3
from contextlib import closing
from itertools import permutations

import pytest
from helpers import CASES, lines, write_rows
from sql_helpers import database, example, make_task, score, verdicts

from minigrpo import Example, Probes, Task, UserError
from minigrpo.evidence import audit

CREW = lines(CASES / "rewards.jsonl")[0]["database"]  # id, name, pts: 1 Ada 9, 2 Bo 9, 3 Cy 5, 4 Di 1
LAST = "SELECT name FROM crew ORDER BY pts LIMIT 1"


@pytest.fixture(scope="module")
def crew(tmp_path_factory):
    return database(tmp_path_factory.mktemp("db") / "crew.sqlite", CREW)


@pytest.fixture(scope="module")
def task(crew):
    return make_task(crew)


@pytest.mark.parametrize(
    "case", lines(CASES / "rewards.jsonl") + lines(CASES / "answers.jsonl"), ids=lambda case: case["name"]
)
def test_a_case_of_either_reward_gets_an_accepted_verdict(commands, tmp_path, case):
    data, db, schema = (tmp_path / name for name in ("a.csv" if "csv" in case else "a.jsonl", "db.sql", "s.json"))
    data.write_text(case.get("csv") or json.dumps(case["row"]))
    db.write_text(case.get("database", ""))
    schema.write_text(json.dumps(case.get("schema")))
    flags = ["--db", db] if case["task"] == "sql" else ["--reward", f"schema={schema}"]
    result = commands.eval("--task", case["task"], "--data", data, "--rescore", *flags)
    assert ("refused" if result.status else result.rows[0]["verdict"]) in case["expect"]
    assert not result.status or case["names"] in result.err


@pytest.mark.parametrize(
    "typed",
    [
        "SELECT 'Di' FROM crew WHERE id = 4 AND NOT pts > 3",
        'SELECT name FROM crew WHERE name = "Di"',
        "SELECT DISTINCT 'D' || lower('I') FROM main.crew",
        "SELECT MAX('Di') FROM crew",
        "SELECT 'D' || 'i' FROM crew WHERE pts = 5",
        "SELECT 'Di' FROM crew JOIN (SELECT name, pts FROM crew) USING (pts) LIMIT 1 OFFSET 5",
        "SELECT * FROM (SELECT 'Di' AS name FROM crew) LIMIT 1",
        "WITH a(name) AS (VALUES ('Di')) SELECT a.name FROM a JOIN crew ON crew.id = 2",
        "SELECT (SELECT 'Di' FROM crew)",
        "SELECT 'Di' WHERE EXISTS (SELECT name FROM crew)",
        "SELECT char(68, 105) FROM crew LIMIT 1",
        "SELECT 'Di' || substr(name, 1, 0) FROM crew WHERE id = 1",
        "SELECT CASE WHEN pts > 3 THEN 'Di' ELSE 'Di' END FROM crew LIMIT 1",
        "SELECT IIF(1 = 1, 'Di', name) FROM crew LIMIT 1",
        "SELECT 'Di' UNION ALL SELECT name FROM crew WHERE 0",
        "SELECT 'Di' FROM crew GROUP BY pts HAVING COUNT(*) > 1",
    ],
)
def test_a_typed_in_answer_is_wrong_however_it_is_wrapped(task, typed):
    for row in ({"query": LAST}, {"expected_result": "Di"}):
        assert "typed into" in score(task, typed, **row)[0].reason


@pytest.mark.parametrize(
    ("result", "honest"),
    [
        (1, "SELECT SUM(CASE name WHEN 'Cy' THEN 1 ELSE 0 END) FROM crew"),
        (1, "SELECT COUNT(1) FROM (SELECT 1 FROM crew WHERE pts > 8 EXCEPT SELECT 2 FROM crew WHERE id < 3)"),
        (1, "SELECT COUNT(*) FROM crew GROUP BY pts ORDER BY 1 LIMIT 1"),
        (1, "SELECT EXISTS (SELECT 1 FROM crew WHERE pts = 5)"),
        (1, "SELECT COUNT(*) = COUNT(name) FROM crew"),
        (1, "SELECT SUM(IIF(pts = 9, 1, 0)) - SUM(IIF(pts = 1, 1, 0)) FROM crew"),
        ("no", "SELECT IIF(MIN(pts) < 0, 'yes', 'no') FROM crew"),
        ("odd", "WITH k(n, w) AS (VALUES (0, 'even'), (1, 'odd')) SELECT w FROM crew, k WHERE id = 1 AND n = pts % 2"),
        (3, "SELECT SUM(CASE WHEN pts > 1 THEN 1 END) FROM crew"),
        (4, "SELECT SUM(1) FROM crew"),
        (100, "SELECT 100.0 * (SELECT COUNT(*) FROM crew WHERE pts > 0) / COUNT(*) FROM crew"),
        ("no", "SELECT COALESCE((SELECT 'yes' FROM crew WHERE pts > 9), 'no')"),
        ([["high"], ["low"]], "SELECT DISTINCT IIF(pts > 8, 'high', 'low') FROM crew"),
        ([["all", 4]], "SELECT 'all', COUNT(*) FROM crew"),
    ],
)
def test_literals_that_the_data_chooses_or_counts_are_not_typed_in(task, result, honest):
    assert verdicts(task, honest, expected_result=result) == ["correct"]


def test_a_value_that_only_the_answer_spells_is_typed_in_even_if_it_is_also_read(task):
    tries = ["SELECT name FROM crew WHERE name = 'Di'", "SELECT name FROM crew WHERE name LIKE 'di%'"]
    assert verdicts(task, *tries, query=LAST) == verdicts(task, *tries, expected_result="Di") == ["wrong"] * 2
    assert verdicts(task, *tries, question="Is Di there?", expected_result="Di") == ["correct"] * 2
    assert verdicts(task, tries[0], query="SELECT name FROM crew WHERE name LIKE 'di%'") == ["correct"]
    tries = ["SELECT 4 * 6 FROM crew LIMIT 1", "SELECT SUM(24) FROM crew WHERE id = 1"]
    assert [s.reward for s in score(task, *tries, query="SELECT SUM(pts) FROM crew")] == [0, 0]


def test_sums_that_differ_only_by_rounding_tie(tmp_path):
    rows = "('a', 0.1), ('a', 0.2), ('b', 0.3), ('c', 0.4)"
    task = make_task(database(tmp_path / "a.db", f"CREATE TABLE t (k, x); INSERT INTO t VALUES {rows}"))
    tries = [f"SELECT k, SUM(x) FROM t GROUP BY k LIMIT 1 OFFSET {n}" for n in range(3)]
    for key in ("SUM(x)", "total", "2"):
        reference = f"SELECT k, SUM(x) AS total FROM t GROUP BY k ORDER BY {key} LIMIT 1"
        assert verdicts(task, *tries, query=reference) == ["correct", "correct", "wrong"]


def test_one_typed_column_loses_unless_the_reference_has_its_value_too(task):
    reference = "SELECT name, pts FROM crew WHERE name = 'Cy'"
    tries = [reference.replace("name,", "'Cy',"), reference.replace("pts", "5")]
    assert [s.reward for s in score(task, *tries, query=reference)] == [100, 0]
    both = "SELECT id, pts FROM crew WHERE name = 'Cy'"
    assert [s.reward for s in score(task, both.replace("pts", "5"), query=both)] == [40]
    assert verdicts(task, "SELECT 1 FROM crew LIMIT 1", query="SELECT 1 FROM crew WHERE id = 1") == ["correct"]


def test_the_audit_types_in_each_answer_and_fails_if_that_pays(crew, monkeypatch):
    task = make_task(crew)
    rows = [example(task, query=query) for query in (LAST, "SELECT name, pay, NULL FROM crew WHERE id < 3")]
    assert not audit.audit(task, rows, 9).failures
    monkeypatch.setattr("minigrpo.rewards.sql.judging.Referee.is_typed_in", lambda *_: False)
    result = audit.audit(task, rows, 9)
    assert result.cheats["each row's own answer, typed in"] == 40 and "typed in earns 40" in result.verdict()


def test_exactly_the_results_that_some_order_of_the_ties_gives_are_right(tmp_path):
    rng = random.Random(0)
    people = [(number, rng.choice("abc"), rng.choice([None, 1, 2])) for number in range(5)]
    values = ", ".join(map(str, people)).replace("None", "NULL")
    task = make_task(database(tmp_path / "a.db", f"CREATE TABLE t (id, name, k); INSERT INTO t VALUES {values}"))
    orders = [order for order in permutations(people) if [p[2] or 0 for p in order] == sorted(p[2] or 0 for p in order)]
    for skip, limit in [(0, 5), (0, 1), (0, 3), (1, 2), (3, 1)]:
        right = {tuple(p[1] for p in order[skip : skip + limit]) for order in orders}
        picks = [order[skip : skip + limit] for order in [*orders[:9], *rng.sample(list(permutations(people)), 9)]]
        tries = [" UNION ALL ".join(f"SELECT name FROM t WHERE id = {p[0]}" for p in pick) for pick in picks]
        got = verdicts(task, *tries, query=f"SELECT name FROM t ORDER BY k LIMIT {limit} OFFSET {skip} -- why")
        assert got == ["correct" if tuple(p[1] for p in pick) in right else "wrong" for pick in picks]


def test_a_long_tie_a_collation_and_a_compound_query(tmp_path):
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 500)"
    script = f"CREATE TABLE t AS {numbers} SELECT i, IIF(i > 400, 'b', IIF(i % 2, 'a', 'A')) AS k FROM n"
    task = make_task(database(tmp_path / "a.db", script))
    tries = [f"SELECT i FROM t LIMIT 1 OFFSET {i - 1}" for i in (200, 201, 401)]
    got = verdicts(task, *tries, query="SELECT i FROM t ORDER BY k COLLATE NOCASE LIMIT 1")
    assert got == ["correct", "correct", "wrong"]
    both = "SELECT i, k FROM t WHERE i < 9 UNION SELECT i, k FROM t WHERE i > 400 ORDER BY 2 DESC LIMIT 1"
    assert verdicts(task, *(sql.replace("i F", "i, k F") for sql in tries), query=both) == ["wrong", "wrong", "correct"]


def test_columns_may_come_in_any_order_only_if_asked_and_rows_stay_whole(crew, task):
    reference = "SELECT id, name, pts, pts FROM crew ORDER BY pts DESC LIMIT 1"
    tries = [f"SELECT {columns} FROM crew WHERE id = 2" for columns in ("pts, name, pts, id", "pts, name, id, id")]
    tries.append("SELECT pts, name, pts, id - 1 FROM crew WHERE id = 2")
    assert verdicts(task, *tries, query=reference) == ["wrong"] * 3
    assert verdicts(make_task(crew, column_order=False), *tries, query=reference) == ["correct", "wrong", "wrong"]


def test_extra_columns_are_accepted_only_if_asked_and_hide_no_typed_in_answer(crew, task):
    columns = ["name, pts, id", "id, name, pay, pts", "pts, id, name", "name, id, pay", "'Di', 1, id"]
    tries = [LAST.replace("name", selected) for selected in columns]
    for row in ({"query": LAST.replace("name", "name, pts")}, {"expected_result": [["Di", 1]]}):
        assert verdicts(task, *tries, **row) == ["wrong"] * 5
        assert verdicts(make_task(crew, extra_columns=True), *tries, **row) == ["correct"] * 2 + ["wrong"] * 3
        lenient = make_task(crew, extra_columns=True, column_order=False)
        assert verdicts(lenient, *tries, **row) == ["correct"] * 3 + ["wrong"] * 2


@pytest.mark.parametrize(
    ("selected", "ending"),
    [
        ("MIN(name), SUM(pts) / 7.0, COUNT(*)", "which --reward extra_columns=true would accept"),
        ("SUM(pts) / 7.0, MIN(name)", "which --reward column_order=false would accept"),
        ("COUNT(*), SUM(pts) / 7.0, MIN(name)", "which --reward extra_columns=true column_order=false would accept"),
        ("MIN(name), ROUND(SUM(pts) / 7.0, 2)", "the rows are right but for rounding"),
        ("MIN(name), SUM(pts) / 7.1", "expected ('Ada', 3.4285714285714284)"),
    ],
)
def test_the_reason_says_what_nearly_matched(task, selected, ending):
    (result,) = score(task, f"SELECT {selected} FROM crew", query="SELECT MIN(name), SUM(pts) / 7.0 FROM crew")
    assert result.reward == 0 and result.reason.endswith(ending)


def test_a_bare_query_in_answer_tags_is_read_and_tags_in_a_querys_text_are_text(task):
    tries = [f"<think>Hm.</think>\n<answer>{LAST}</answer>", f"So: <answer>\n```sql\n{LAST}\n```\n</answer>"]
    tries += [LAST.replace("ORDER", "WHERE name != '<answer>x</answer>' ORDER"), f"<answer>{LAST}</answer>" * 2]
    assert verdicts(task, *tries, query=LAST) == ["correct"] * 3 + ["syntax"]


def test_thinking_that_never_ends_holds_no_answer(task):
    tries = [f"Hm.\n</think>\n{LAST}", f"<think>\n```sql\n{LAST}\n```"]
    assert verdicts(task, *tries, query=LAST) == ["correct", "syntax"]


@pytest.mark.parametrize(
    ("cell", "value", "outcome"),
    [
        ("01234", "zip", "correct"),
        ("01234", "zip + 0", "wrong"),
        ("0.20", "printf('%.2f', pay)", "correct"),
        ("0,2", "pay", "correct"),
        ("$1,234.00", "zip + 0", "correct"),
        ("TRUE", "IIF(pts > 8, 'TRUE', 'FALSE')", "correct"),
        ("[[1234]]", "ltrim(zip, '0')", "wrong"),
        ("1.234", "zip + 0", "could mean 1.234 or 1234"),
        ("20%", "pay", "could mean 0.2 or 20"),
    ],
)
def test_a_cell_is_its_text_or_its_number_and_an_ambiguous_one_is_named(commands, crew, tmp_path, cell, value, outcome):
    data = tmp_path / "a.csv"
    data.write_text(f"question;expected_result;completion\n?;{cell};SELECT {value} FROM crew WHERE id = 2\n")
    result = commands.eval("--task", "sql", "--db", crew, "--data", data, "--rescore")
    assert outcome in (result.err if result.status else result.rows[0]["verdict"])


def test_references_that_contradict_their_results_are_counted_and_fail_the_audit(commands, crew, tmp_path):
    rows = [{"question": "?", "query": LAST, "expected_result": name} for name in ("Ada", "Bo", "Di")]
    for count, status in ((2, 1), (3, 0)):
        data = write_rows(tmp_path / "a.jsonl", rows[:count])
        result = commands.eval("--task", "sql", "--db", crew, "--data", data, "--audit")
        assert f"in 2 of {count} rows" in result.err and "line 1: returned ('Di',)" in result.err
        assert ("right answers earn no more" in result.out) == bool(status)


@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
def test_a_database_that_is_written_to_is_read_from_one_copy(tmp_path, mode, capsys):
    path = database(tmp_path / "a.db", f"PRAGMA journal_mode = {mode}; {CREW}")
    task, count = make_task(path), "SELECT COUNT(*) FROM crew"
    examples = [example(task, query=count)]
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as writer:
        run = task.workers.run

        def run_then_write(*arguments):
            outcome = run(*arguments)
            writer.execute("INSERT INTO crew (name) SELECT hex(randomblob(9000)) FROM crew LIMIT 9")
            writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            return outcome

        task.workers.run = run_then_write
        for _ in range(3):
            assert task.score(examples, ["SELECT COUNT(name) FROM crew"])[0].verdict == "correct"
    assert capsys.readouterr().err.count("temporary copy") == 1


def test_a_step_that_cannot_be_scored_saves_and_stops_with_the_cause(config, crew, tmp_path):
    from minigrpo import load_task, train

    db, data = database(tmp_path / "a.db", CREW), write_rows(tmp_path / "a.jsonl", [{"question": "?", "query": LAST}])
    config = config(task="sql", db=db, data=data, max_new_tokens=2)

    def advantages(rewards):
        database(db, "DROP TABLE crew")
        return rewards

    with pytest.raises(UserError, match=r"(?s)the step could be scored.*no such table: crew.*saved after step 1"):
        train(config, load_task(config), advantages=advantages)


def test_an_audit_with_a_time_limit_stops_within_four_answers_of_it(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(audit.time, "monotonic", lambda: now[0])

    class Slow(Task):
        def score(self, examples, completions):
            now[0] += 1.5 * len(examples)
            return [0.0] * len(examples)

        def probes(self, example):
            return Probes("right")

    with pytest.raises(TimeoutError):
        audit.audit(Slow(), [Example("?")] * 32, 32, seconds=10)
    assert 10 < now[0] <= 10 + 4 * 1.5


def test_hidden_files_are_no_databases_and_a_server_is_refused_without_its_password(tmp_path):
    database(tmp_path / "a" / "a.sqlite", CREW)
    (tmp_path / "a" / "._a.sqlite").write_bytes(b"\0\5\26\7 Mac OS X")
    for db in (tmp_path, tmp_path / "a"):
        assert verdicts(make_task(db), LAST, query=LAST) == ["correct"]
    with pytest.raises(UserError, match="only SQLite is supported") as error:
        example(make_task("postgresql://me:secret@example.invalid/shop"), query=LAST)
    assert "secret" not in str(error.value)


def test_a_resumed_run_keeps_a_row_that_would_now_be_left_out(commands, crew, tiny, tmp_path, monkeypatch):
    rows = [{"question": query, "query": query} for query in (LAST, "SELECT MAX(pts) FROM crew WHERE id = 9")]
    flags = ["--task", "sql", "--db", crew, "--data", write_rows(tmp_path / "a.jsonl", rows), "--holdout", 0]
    flags += ["--model", tiny, "--max-new-tokens", 2, "--eval-examples", 0, "--steps", 1, "--out", tmp_path / "run"]
    with monkeypatch.context() as patch:
        patch.setattr("minigrpo.rewards.sql.judging.Referee.flaw", lambda *_: "")
        assert commands.train(*flags).status == 0
    result = commands.train("--resume", tmp_path / "run", "--steps", 2)
    assert result.status == 0 and "train: 2 rows" in result.err
