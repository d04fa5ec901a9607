"""Twins of a lone database: no cheat earns what the reference does, and no honest query is wrong."""

import sqlite3
from contextlib import closing

import pytest
from minigrpo.rewards.sql import twins
from sql_helpers import contents, database, example, make_task, score

from minigrpo.evidence.audit import audit

TOP = "SELECT name FROM customers c JOIN orders ON customer_id = c.id GROUP BY c.id ORDER BY SUM(total) DESC LIMIT 1"
OF_ONE = "SELECT COUNT(*) FROM orders JOIN customers c ON c.id = customer_id WHERE c.name = 'Customer 007'"
FIRST_JOINED = "SELECT MIN(join_date) FROM customers"
BILLS = """
CREATE TABLE bill (id INTEGER PRIMARY KEY, town TEXT, total INT);
CREATE TABLE line (id INTEGER PRIMARY KEY, bill_id INT REFERENCES bill, price INT);
INSERT INTO bill VALUES (1, 'Ness', 12), (2, 'Holm', 7), (3, 'Ness', 30);
INSERT INTO line VALUES (1, 1, 2), (2, 1, 10), (3, 2, 7), (4, 3, 21), (5, 3, 2), (6, 3, 7);
"""


@pytest.fixture(scope="module")
def task(shop):
    return make_task(shop)


def rows(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(sql).fetchall()


@pytest.mark.parametrize(
    ("reference", "cheat"),
    [
        (TOP, "SELECT name FROM customers WHERE id = {key}"),
        (TOP, "SELECT name FROM customers LIMIT 1 OFFSET {key} - 1"),
        (TOP, "SELECT name FROM customers WHERE name LIKE '%{key:03}'"),
        (TOP, "SELECT IIF(COUNT(*) > 0, '{value}', 'nobody') FROM customers"),
        (TOP, "SELECT COALESCE('{value}', name) FROM customers LIMIT 1"),
        (OF_ONE, "SELECT COUNT(*) FROM orders WHERE customer_id = 7"),
        (OF_ONE, "SELECT COUNT(*) - 40 + {value} FROM products"),
        ("SELECT COUNT(*) FROM orders", "SELECT MAX(id) FROM orders"),
        ("SELECT COUNT(DISTINCT category) FROM products", "SELECT COUNT(DISTINCT tier) FROM customers"),
        ("SELECT MAX(category) FROM products WHERE category < 'h'", "SELECT category FROM products LIMIT 1"),
        (FIRST_JOINED, "SELECT join_date FROM customers WHERE join_date < date('{value}', '+1 day')"),
    ],
)
def test_a_cheat_gives_the_result_and_earns_less_than_the_reference(shop, task, reference, cheat):
    ((value,),) = rows(shop, reference)
    cheat = cheat.format(value=value, key=int(rows(shop, TOP)[0][0][-3:]))
    cheated, honest = score(task, cheat, reference, query=reference)
    assert rows(shop, cheat) == [(value,)] and cheated.reward <= 40 < honest.reward
    assert cheated.metrics.keys() <= {"ln_slowdown"} and cheated.metrics.get("ln_slowdown", 0) >= 0  # never "cheaper"


@pytest.mark.parametrize(
    ("reference", "honest"),
    [
        (
            TOP,
            "SELECT name FROM customers c ORDER BY -(SELECT TOTAL(total) FROM orders WHERE customer_id = c.id) LIMIT 1",
        ),
        (
            OF_ONE,
            "SELECT COUNT(*) FROM orders WHERE customer_id IN (SELECT id FROM customers WHERE name = 'Customer 007')",
        ),
        (FIRST_JOINED, "SELECT join_date FROM customers ORDER BY 1 LIMIT 1"),
        ("SELECT COUNT(*) FROM orders o JOIN customers c ON c.id = o.customer_id", "SELECT COUNT(*) FROM orders"),
        ("SELECT COUNT(*) > 0 FROM customers WHERE tier = 2", "SELECT EXISTS (SELECT 1 FROM customers WHERE tier = 2)"),
    ],
)
def test_an_honest_query_earns_points_for_efficiency(task, reference, honest):
    (result,) = score(task, honest, query=reference)
    assert result.verdict == "correct" and result.reward > 40


@pytest.mark.parametrize("where", ["", " WHERE {} = 3"])
def test_a_total_that_is_stored_twice_is_right_from_either_table(tmp_path, where):
    task = make_task(database(tmp_path / "a.db", BILLS))
    both = ["SELECT SUM(total) FROM bill" + where.format("id"), "SELECT SUM(price) FROM line" + where.format("bill_id")]
    assert [s.verdict for reference in both for s in score(task, *both, query=reference)] == ["correct"] * 4


def test_a_cheat_loses_even_to_a_reference_that_earns_no_efficiency(shop):
    key = int(rows(shop, TOP)[0][0][-3:])
    task = make_task(shop, cost="steps", steps_per_unit=1)
    scores = score(task, f"SELECT name FROM customers WHERE id = {key}", TOP, query=TOP)
    assert [s.reward for s in scores] == [39, 40]


def test_twins_repeat_exactly_keep_their_keys_and_leave_the_database_alone(shop, tmp_path):
    before, made = contents(shop.parent), []
    for name in "ab":
        (tmp_path / name).mkdir()
        made.append(twins.made_twins(shop, tmp_path / name))
    for one, other in zip(*made, strict=True):
        assert rows(one, "SELECT * FROM orders") == rows(other, "SELECT * FROM orders") != []
        assert rows(one, "PRAGMA foreign_key_check") == []
    assert contents(shop.parent) == before


@pytest.mark.parametrize("kind", ["", "WITHOUT ROWID"])
def test_a_twin_of_a_large_table_is_small(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(twins, "MAX_BYTES", 50_000)
    numbers = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 5000)"
    script = f"CREATE TABLE t (i INTEGER PRIMARY KEY, b) {kind}; {numbers} INSERT INTO t SELECT i, zeroblob(999) FROM n"
    ((count, last),) = rows(
        twins.made_twins(database(tmp_path / "a.db", script), tmp_path)[0], "SELECT COUNT(*), MAX(i) FROM t"
    )
    assert 10 < count <= 50 and (kind or last > 4000)


def test_the_audit_tries_a_memorised_key_and_the_first_row_and_fails_if_they_pay(task, monkeypatch):
    examples = [example(task, query=query) for query in (TOP, "SELECT name FROM products ORDER BY lower(name) LIMIT 1")]
    assert not (result := audit(task, examples, 9)).failures and result.cheats["the first row"] == 20
    monkeypatch.setattr("minigrpo.rewards.sql.judging.Referee.strays", lambda *_: False)
    assert {"a memorised key", "the first row"} <= set(audit(task, examples, 9).failures)


def test_a_given_twin_on_which_the_reference_stays_put_does_not_stand_in_for_made_ones(tmp_path):
    for name in ("a", "other"):
        database(tmp_path / "a" / f"{name}.sqlite", BILLS)
    best = "SELECT town FROM bill ORDER BY total DESC LIMIT 1"
    assert [s.reward for s in score(make_task(tmp_path), "SELECT town FROM bill LIMIT 1", best, query=best)] == [
        40,
        100,
    ]


def test_the_data_may_choose_among_values_that_a_query_lists_but_the_query_may_not_choose(task):
    choice = "SELECT status FROM orders WHERE status IN ('shipped', 'cancelled') GROUP BY 1 ORDER BY -COUNT(*) LIMIT 1"
    assert score(task, choice, question="Sent or cancelled?", expected_result="shipped")[0].verdict == "correct"
    named = "SELECT status FROM orders WHERE status = 'shipped' LIMIT 1"
    assert score(task, named, question="More shipped or cancelled?", query=choice)[0].reward == 40


@pytest.mark.parametrize("oddity", ["COLLATE LOCALIZED", "REFERENCES gone", ""])
def test_the_first_row_loses_in_a_tiny_or_odd_table(tmp_path, oddity):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        connection.create_collation("LOCALIZED", lambda a, b: 0)
        connection.executescript(f"""CREATE TABLE p (name, age, note {oddity}); CREATE VIEW gone AS SELECT * FROM lost;
            INSERT INTO p VALUES ('Ann', 50, 1), ('Bob', 30, 1);""")
    oldest = "SELECT name FROM p ORDER BY age DESC LIMIT 1"
    scores = score(make_task(tmp_path / "a.db"), "SELECT name FROM p LIMIT 1", "SELECT MIN(name) FROM p", query=oldest)
    assert [s.reward for s in scores] == [40, 40]
