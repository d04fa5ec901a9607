"""Rows that cannot judge, names in double quotes, cells as people type them, virtual tables, and scripts."""

import csv

import pytest
from helpers import write_rows
from sql_helpers import database, example, make_task, score, verdicts

from minigrpo import UserError

CLUB = """
CREATE TABLE club (id INTEGER PRIMARY KEY, name TEXT, side TEXT, pts REAL, born TEXT, "Home Town" TEXT);
INSERT INTO club VALUES (1, 'Ivo', 'red', 5.6519, '1947-09-19 00:00:00', 'Ness'),
    (2, 'Una', 'red', 9, '2021-02-01', 'now'), (3, 'Rex', 'blue', 9, '2021-03-04 14:30:00', 'Holm'),
    (4, 'Pia', 'blue', 2.675, NULL, 'Ness');
CREATE VIEW aged AS SELECT julianday('now') - julianday(born) AS days FROM club;
CREATE VIRTUAL TABLE note USING fts5(body);
INSERT INTO note VALUES ('boiler leaks'), ('door sticks'), ('boiler mended');
"""


@pytest.fixture(scope="module")
def club(tmp_path_factory):
    return database(tmp_path_factory.mktemp("db") / "club.sqlite", CLUB)


@pytest.fixture(scope="module")
def task(club):
    return make_task(club, workers=1)


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("SELECT COUNT(*), SUM(pts) FROM club WHERE pts > 99", "bare 0"),
        ("SELECT name FROM club WHERE born < date('NOW')", "clock"),
        ("SELECT name FROM club WHERE born < CURRENT_DATE", "clock"),
        ("SELECT strftime('%Y') - MIN(id) FROM club", "clock"),
        ("SELECT MAX(days) FROM aged", "clock"),
        ("SELECT side FROM club WHERE id = (SELECT id FROM club ORDER BY pts DESC LIMIT 1)", "several"),
        ("SELECT pts FROM club WHERE id = (SELECT id FROM club WHERE side = 'red')", "several"),
        (
            "WITH c AS (SELECT name, ROW_NUMBER() OVER (ORDER BY pts DESC) n FROM club) SELECT name FROM c WHERE n = 1",
            "several",
        ),
        ("SELECT name, LAG(name) OVER (ORDER BY side) FROM club", "several"),
        ("SELECT name FROM club LIMIT 2", "several"),
        ("SELECT name, LAG(name) OVER w FROM club WINDOW w AS (ORDER BY side)", "several"),
        ("SELECT c.name, MAX(pts) FROM club c", "several"),
        ("SELECT name, MIN(pts) FROM club", ""),
        ("SELECT group_concat(name) FROM club WHERE id > (SELECT id FROM club ORDER BY id LIMIT 1)", "several"),
        ("SELECT side, group_concat(name) FROM club GROUP BY side ORDER BY side", "several"),
        ("SELECT group_concat(name) FROM (SELECT name FROM club ORDER BY side)", "several"),
        ("SELECT group_concat(name) FROM (SELECT name FROM club ORDER BY name)", ""),
        ("SELECT pts FROM club WHERE id = (SELECT id FROM club ORDER BY pts DESC LIMIT 1)", ""),
        ("SELECT name, RANK() OVER (ORDER BY pts), SUM(id) OVER (ORDER BY side) FROM club", ""),
        ("SELECT name FROM club WHERE id IN (SELECT id FROM club WHERE pts > 8) ORDER BY pts LIMIT 1", ""),
        ("SELECT name FROM club WHERE \"Home Town\" = 'now'", ""),
    ],
)
def test_a_row_is_left_out_exactly_when_it_cannot_judge(task, reference, cause):
    left_out = example(task, query=reference).left_out
    assert cause in left_out and bool(cause) == bool(left_out)


@pytest.mark.parametrize(
    "misspelt",
    [
        "SELECT COUNT(*) FROM club WHERE \"sied\" = 'red'",
        "SELECT COUNT(*) FROM club WHERE 'red' = \"sied\"",
        'SELECT COUNT("sied") FROM club',
        'SELECT name || "sied" FROM club',
        'SELECT a.name FROM club a JOIN club b ON a.side = "sied"',
        'SELECT IIF(id > 1, "sied" * 2, 0) FROM club',
        'SELECT name FROM club WHERE id > 0 AND upper("sied") IN ("RED")',
        'SELECT strftime("%Y", "sied") FROM club',
        'SELECT MAX(pts) FROM club GROUP BY "sied"',
        'SELECT name FROM club WHERE id IN (SELECT id FROM club ORDER BY "sied")',
    ],
)
def test_a_misspelt_name_in_double_quotes_is_an_error_also_when_asking(task, misspelt):
    (answer,) = task.usable([task.asked("?")], [misspelt])
    assert answer.reason == score(task, misspelt, query="SELECT name FROM club")[0].reason == "no such column: sied"


def test_text_in_double_quotes_is_text_where_a_value_belongs(task):
    query = 'SELECT "name" || ", " || IIF(pts > 8, "high", "low") FROM club WHERE "Home Town" IN ("Ness", lower("NOW"))'
    assert verdicts(task, query, expected_result=[["Ivo, low"], ["Una, high"], ["Pia, low"]]) == ["correct"]
    query = 'SELECT printf("n: %d", SUM(CASE name WHEN "Una" THEN id END)) FROM club WHERE "red" = side'
    assert verdicts(task, query, expected_result="n: 2") == ["correct"]


@pytest.mark.parametrize(
    ("cell", "columns", "key", "outcome"),
    [
        ("5.65", "pts", 1, "correct"),
        ("5,7", "pts", 1, "correct"),
        ("5.70", "pts", 1, "wrong"),
        ("5.66", "pts", 1, "wrong"),
        ("6", "pts", 1, "wrong"),
        ("2.68", "pts", 4, "correct"),
        ('[["Ivo", 5.65, "19.09.1947"]]', "name, pts, born", 1, "correct"),
        ('[["Ivo", 5.70]]', "name, pts", 1, "wrong"),
        *(
            (day, "born", 1, "correct")
            for day in ("1947-09-19", "9/19/1947 0:00", "19 Sep 1947", "September 19th, 1947")
        ),
        ("2021-02-01 00:00:00", "born", 2, "correct"),
        ("20210201", "born", 2, "correct"),
        ("Feb-21", "substr(born, 1, 7)", 2, "correct"),
        ("44228", "born", 2, "correct"),
        ("Ivo\u0301", "replace(name, 'o', 'ó')", 1, "correct"),
        ("01.02.2021", "born", 2, "correct"),
        ("2021-03-04", "born", 3, "wrong"),
        ("4 March 2021 2:30 PM", "born", 3, "correct"),
        ("01/02/2021", "born", 2, "could mean 2021-01-02 or 2021-02-01"),
        ("19-Sep-47", "born", 1, "could mean 1947-09-19 or 2047-09-19"),
    ],
)
def test_a_cell_matches_to_its_own_decimals_and_in_any_spelling_of_a_date(
    commands, club, tmp_path, cell, columns, key, outcome
):
    with (data := tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        row = ["?", cell, f"SELECT {columns} FROM club WHERE id = {key}"]
        csv.writer(file).writerows([["question", "expected_result", "completion"], row])
    result = commands.eval("--task", "sql", "--db", club, "--data", data, "--rescore")
    assert outcome in (result.err if result.status else result.rows[0]["verdict"])


def test_virtual_tables_are_read_at_one_cost_whatever_ran_before(task):
    reference = "SELECT body FROM note WHERE body LIKE '%boiler%'"
    search = "SELECT body FROM note WHERE note MATCH 'boiler' ORDER BY bm25(note)"
    listed = "SELECT body FROM note, json_each('[\"boiler\"]') j WHERE body LIKE j.value || '%'"
    first = score(task, search, listed, query=reference)
    assert [s.reward for s in first] == [100, 100]
    for other in (
        "SELECT * FROM pragma_table_info('club')",
        "SELECT nmae FROM note",
        "SELECT value FROM json_each('[1]')",
    ):
        assert score(task, other, query=reference)[0].reward == 0
        assert score(task, search, listed, query=reference) == first


def test_the_prompt_hides_the_internal_tables_of_a_full_text_table(task):
    assert "TABLE note (" in task.asked("?").text and "note_" not in task.asked("?").text


def test_a_script_that_fails_is_named_by_its_line(tmp_path):
    trigger = "CREATE TRIGGER g AFTER INSERT ON t BEGIN\nSELECT 1; SELECT 2; END;"
    (tmp_path / "a.sql").write_text(
        f"CREATE TABLE t ([o'k], `a--b`); -- it's\n{trigger}\nINSERT INTO t VALUES (1, ';\n');\n/* ; */\n  OOPS;"
    )
    with pytest.raises(UserError, match=r"a.sql, line 7 \(OOPS;\): near"):
        make_task(tmp_path / "a.sql").asked("?")


def test_rows_may_bring_their_own_database_and_a_bad_one_is_left_out(commands, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    good = "PRAGMA hard_heap_limit = 1; CREATE TABLE t (x); INSERT INTO t VALUES (3), (8);"
    good += "CREATE VIRTUAL TABLE f USING fts4(x); INSERT INTO f VALUES (1);"
    endless = "CREATE TABLE t AS WITH n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT x FROM n"
    scripts = [good, good.replace("8", "2"), f"{good} ATTACH 'b.db' AS b", endless, "-- CREATE TABLE t"]
    row = {
        "sql_prompt": "?",
        "sql": "SELECT MAX(x) FROM t",
        "completion": "SELECT x FROM t WHERE x > 2 ORDER BY x LIMIT 1",
    }
    data = write_rows(tmp_path / "a.jsonl", [row | {"sql_context": script} for script in scripts])
    result = commands.eval("--task", "sql", "--data", data, "--rescore")
    assert [line["verdict"] for line in result.rows] == ["wrong", "correct", "skipped", "skipped", "skipped"]
    assert "line 1 (ATTACH" in result.rows[2]["reason"] and not (tmp_path / "b.db").exists()
