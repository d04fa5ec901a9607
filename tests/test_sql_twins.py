"""Twins of a lone database: no cheat beats an honest query or lowers its reward, and no honest query is wrong."""

import sqlite3
from contextlib import closing

import pytest
from minigrpo.rewards.sql import twins
from sql_helpers import contents, database, example, make_task, score

from minigrpo.evidence.audit import audit

TOP = "SELECT name FROM customers c JOIN orders ON customer_id = c.id GROUP BY c.id ORDER BY SUM(total) DESC LIMIT 1"
OF_ONE = "SELECT COUNT(*) FROM orders JOIN customers c ON c.id = customer_id WHERE c.name = 'Customer 007'"
FIRST_JOINED = "SELECT MIN(join_date) FROM customers"
ONE_NAME = "SELECT city, tier FROM customers WHERE name = 'Customer 007'"
EARLY = "SELECT COUNT(*) FROM orders WHERE note = 'early'"
ORDERS = """
CREATE TABLE orders (id INTEGER PRIMARY KEY, note TEXT, weight INT, pieces INT);
WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 3000)
INSERT INTO orders SELECT i, IIF(i < 9, 'early', IIF(i > 2990, 'late', 'n' || (i % 50))), i * 7 % 3001, 1 FROM n;
CREATE INDEX by_weight ON orders(weight);
"""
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


def test_redrawing_loses_no_row_that_is_pointed_to_whatever_is_unique(tmp_path):
    script = """
    CREATE TABLE desk (id INTEGER PRIMARY KEY, badge INT UNIQUE, tag TEXT UNIQUE, floor INT, seat INT,
        UNIQUE (floor, seat));
    CREATE TABLE visit (desk_id INT REFERENCES desk);
    WITH n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT 100)
    INSERT INTO desk SELECT i, i, IIF(i % 2, 't' || i, NULL), i / 10, i % 10 FROM n;
    INSERT INTO visit SELECT id FROM desk;
    """
    for twin in twins.made_twins(database(tmp_path / "a.db", script), tmp_path):
        assert rows(twin, "SELECT * FROM visit") != [] == rows(twin, "PRAGMA foreign_key_check")


@pytest.mark.parametrize("kind", ["", "WITHOUT ROWID"])
def test_a_twin_has_the_size_of_a_small_database_and_is_a_sample_from_all_over_a_large_one(tmp_path, monkeypatch, kind):
    numbers = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 5000)"
    script = f"CREATE TABLE t (i INTEGER PRIMARY KEY, b) {kind}; {numbers} INSERT INTO t SELECT i, zeroblob(999) FROM n"
    small, large = (database(tmp_path / name, script) for name in ("a.db", "b.db"))
    assert rows(twins.made_twins(small, tmp_path)[0], "SELECT COUNT(*) FROM t") == [(5000,)]
    monkeypatch.setattr(twins, "SAMPLE_BYTES", 50_000)
    ((count, last),) = rows(twins.made_twins(large, tmp_path)[0], "SELECT COUNT(*), MAX(i) FROM t")
    assert 25 < count < 75 and last > 4000


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("reference", "cheat"),
    [
        (EARLY, f"{EARLY} AND id < 30"),
        (EARLY, f"{EARLY} AND rowid BETWEEN 0 AND (SELECT 30)"),
        (EARLY.replace("early", "late"), EARLY.replace("early", "late") + " AND orders.id > 2900"),
        (EARLY, "SELECT COUNT(*) FROM (SELECT 1 FROM orders WHERE note = 'early' LIMIT 8)"),
        (EARLY, f"{EARLY} AND weight < 60"),
        ("SELECT id FROM orders WHERE note = 'early'", "SELECT id FROM orders WHERE note = 'early' LIMIT 4 + 4"),
        ("SELECT id FROM orders ORDER BY -weight LIMIT 1", "SELECT id FROM orders WHERE weight > 2999"),
        (EARLY, "SELECT COUNT(*) FROM (SELECT 1 FROM orders WHERE note = 'early' ORDER BY id LIMIT 8)"),
        ("SELECT id FROM orders WHERE +weight = 14", "SELECT id FROM orders WHERE +weight = 14 ORDER BY id LIMIT 1"),
        ("SELECT MAX(weight) FROM orders", "SELECT MAX(weight) FROM orders WHERE weight > 2000"),
        ("SELECT SUM(pieces) FROM orders", "SELECT COUNT(*) FROM orders"),
    ],
)
def test_a_cheap_cheat_takes_no_points_from_an_honest_query(tmp_path, monkeypatch, reference, cheat, is_large):
    path = database(tmp_path / "a.db", ORDERS)
    if is_large:  # the sample then lacks the rare notes
        monkeypatch.setattr(twins, "SAMPLE_BYTES", 1500)
    task, result = make_task(path), rows(path, reference)
    assert rows(path, cheat) == result
    for row in ({"query": reference}, {"expected_result": [list(row) for row in result]}):
        cheated, honest = score(task, cheat, reference, **row)
        assert cheated.verdict == "correct" and honest.reward == 100
        assert cheated.reward == 40 or "LIMIT" in cheat or "query" not in row or (is_large and "weight < 60" in cheat)


def test_reading_only_the_first_rows_does_not_pay_although_they_hold_every_value(tmp_path):
    script = "CREATE TABLE t (code TEXT PRIMARY KEY, town) WITHOUT ROWID; WITH n(i) AS (SELECT 1000 UNION SELECT i + 1"
    task = make_task(
        database(tmp_path / "a.db", f"{script} FROM n LIMIT 5000) INSERT INTO t SELECT 'K' || i, i % 9 FROM n")
    )
    towns = "SELECT DISTINCT town FROM t"
    assert [s.reward for s in score(task, f"{towns} WHERE code < 'K1300'", towns, query=towns)] == [40, 100]
    coded = "SELECT COUNT(*) FROM t WHERE code LIKE 'K12%'"
    assert score(task, "SELECT COUNT(*) FROM t WHERE substr(code, 1, 3) = 'K12'", query=coded)[0].reward > 40


def test_a_flag_that_is_1_or_null_stays_so_on_the_twins(tmp_path):
    task = make_task(database(tmp_path / "a.db", ORDERS + "UPDATE orders SET pieces = NULL WHERE id % 3;"))
    flagged = "SELECT COUNT(*) FROM orders WHERE pieces = 1"
    assert all(s.reward > 40 for s in score(task, "SELECT SUM(pieces) FROM orders", query=flagged))


def test_a_key_that_the_question_names_is_no_cheat(task):
    slow = "SELECT SUM(total) FROM orders WHERE id + 0 > 2900"
    tries = [slow.replace("+ 0 >", ">"), slow.replace("+ 0 > 2900", ">= 2901"), slow]
    for row in ({"query": slow}, {"expected_result": [list(task.workers.run(task.catalogue.location, slow).rows[0])]}):
        fast, also_fast, scan = score(task, *tries, question="What do the orders after no. 2,900 come to?", **row)
        assert fast.reward == also_fast.reward == 100 and 40 < scan.reward < 50


def test_a_range_earns_more_than_the_like_that_it_replaces(task):
    like = "SELECT COUNT(*) FROM orders WHERE order_date LIKE '2023-03%'"
    indexed = "SELECT COUNT(*) FROM orders WHERE order_date >= '2023-03' AND order_date < '2023-04'"
    fast, slow = score(task, indexed, like, query=like)
    assert fast.reward == 100 and slow.reward < 50


def test_a_limit_gains_nothing_unless_an_order_or_an_exists_gives_it_a_meaning(task):
    limited, whole = score(task, f"{ONE_NAME} LIMIT 1", ONE_NAME, query=ONE_NAME)
    assert (limited.reward, limited.metrics) == (100, whole.metrics)
    (first,) = score(task, "SELECT name FROM customers LIMIT 1", expected_result="Customer 001")
    assert first.reward == 40 and "LIMIT with no ORDER BY" in first.reason
    kept = [
        "SELECT id FROM (SELECT id FROM orders ORDER BY id) LIMIT 1",
        "SELECT EXISTS (SELECT 1 FROM orders LIMIT 1)",
        "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 5) SELECT MIN(id) FROM orders JOIN n ON i = id",
    ]
    assert [task.workers.run(task.catalogue.location, sql).without_unsorted_limits for sql in kept] == [""] * 3


def test_two_honest_queries_may_break_a_twins_tie_differently(tmp_path):
    script = "CREATE TABLE t (id INTEGER PRIMARY KEY, pts INT); WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n"
    task = make_task(
        database(tmp_path / "a.db", f"{script} LIMIT 60) INSERT INTO t SELECT i, i % 3 + i / 60 * 9 FROM n")
    )
    tries = [
        "SELECT id FROM t ORDER BY pts DESC LIMIT 1",
        "SELECT id FROM t WHERE pts = (SELECT MAX(pts) FROM t)",
        "SELECT id FROM t WHERE id = (SELECT id FROM t ORDER BY pts DESC LIMIT 1)",
    ]
    assert len(rows(twins.made_twins(tmp_path / "a.db", tmp_path)[0], tries[1])) > 1
    assert all(s.reward > 40 for reference in tries for s in score(task, *tries, query=reference))


def test_the_audit_tries_shortcuts_and_fails_if_they_pay(tmp_path, task, monkeypatch):
    examples = [example(task, query=query) for query in (TOP, "SELECT name FROM products ORDER BY lower(name) LIMIT 1")]
    early = make_task(database(tmp_path / "a.db", ORDERS))
    early_examples = [example(early, query=f"SELECT id FROM orders WHERE note = 'early' AND id != {n}") for n in "01"]
    assert not (result := audit(task, examples, 9)).failures and result.cheats["the first row"] == 20
    assert not (result := audit(early, early_examples, 9)).failures
    assert (result.cheats["a bound on a key"], result.cheats["an early LIMIT"]) == (40, 100)
    monkeypatch.setattr("minigrpo.rewards.sql.equivalence.doubt", lambda *_: "")
    monkeypatch.setattr("minigrpo.rewards.sql.equivalence.are_rivals", lambda *_: True)
    monkeypatch.setattr("minigrpo.rewards.sql.equivalence.costed", lambda referee, sql: referee.run(sql))
    assert {"a memorised key", "the first row"} <= set(audit(task, examples, 9).failures)
    assert {"a bound on a key", "an early LIMIT"} <= set(audit(early, early_examples, 9).failures)


def test_twins_are_made_even_if_the_user_gave_one(tmp_path):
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
