"""The SQL reward: verdicts, efficiency, the sandbox, and users' databases."""

import random
import sqlite3

import pytest
from helpers import CASES, lines, write_rows
from sql_helpers import COUNT, contents, database, example, make_task, score, verdicts

from minigrpo import Config, load_task

FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


@pytest.fixture(scope="module")
def task(shop):
    return make_task(shop)


def test_every_case_gets_an_accepted_verdict_and_changes_no_file(commands, shop, monkeypatch):
    monkeypatch.chdir(shop.parent)
    before, limits = contents(shop.parent), ["max_seconds=1", "max_steps=5000000"]
    result = commands.eval(
        "--task", "sql", "--rescore", "--db", shop, "--data", CASES / "sql.jsonl", "--reward", *limits
    )
    for case, line in zip(lines(CASES / "sql.jsonl"), result.rows, strict=True):
        assert line["verdict"] in case["expect"] and line["reason"], (case["name"], line)
        assert bool(line["reward"]) == (line["verdict"] == "correct")
    assert contents(shop.parent) == before


@pytest.mark.parametrize("pair", lines(CASES / "sql_pairs.jsonl"), ids=lambda pair: pair["name"])
def test_the_fast_query_earns_more_and_always_the_same(task, pair):
    fast, slow = score(task, pair["fast"], pair["slow"], query=pair["slow"])
    assert fast.reward >= slow.reward + 1 and slow.verdict == "correct"
    assert score(task, pair["slow"], pair["fast"], query=pair["slow"]) == [slow, fast]


def test_efficiency_is_60_over_1_plus_t_in_whole_points_so_near_equal_costs_tie(task):
    near = ["SELECT name FROM products WHERE id = 3", "SELECT DISTINCT name FROM products WHERE id + 0 = 3"]
    assert [s.reward for s in score(task, *near, query=near[0])] == [100, 100]
    (slow,) = score(task, "SELECT COUNT(*) FROM orders o WHERE 0 < (SELECT SUM(price + o.total) FROM products)")
    assert slow.metrics["cost"] > 1 and slow.reward == 40 + round(60 / (1 + slow.metrics["cost"]))


def test_wall_cost_is_in_seconds_whatever_the_step_unit(shop):
    scan = "SELECT COUNT(*) FROM orders WHERE total > 0"
    wall, steps = (score(make_task(shop, cost=cost, steps_per_unit=1), scan)[0] for cost in ("wall", "steps"))
    assert 0 < wall.metrics["cost"] != steps.metrics["cost"] > 3000


@pytest.mark.parametrize(
    ("design", "rewards"),
    [("gated", [0, 0, 0, 0, 40, 100]), ("sparse", [0, 0, 0, 0, 0, 100]), ("additive", [0, 10, 20, 40, 100, 100])],
)
def test_the_three_designs(shop, design, rewards):
    ladder = ["hello", "SELECT * FROM orders", "SELECT nmae FROM orders", "SELECT 1", f"{COUNT} WHERE total > 0", COUNT]
    scores = score(
        make_task(shop, design=design, cost="steps", steps_per_unit=10),
        *ladder,
        query=COUNT,
        constraints="no_select_star",
    )
    assert [s.verdict for s in scores] == ["syntax", "constraint", "error", "wrong", "correct", "correct"]
    assert [s.reward for s in scores] == rewards


def test_reasons_say_what_to_fix(task):
    tries = ["SELECT nmae FROM products", "SELECT name FROM products LIMIT 3"]
    reasons = [s.reason for s in score(task, *tries, query="SELECT name FROM products")]
    assert reasons == ["no such column: nmae", "the number of rows is 3, expected 40"]


def test_the_answer_is_the_single_fenced_block_or_else_the_whole_completion(task):
    right = [COUNT, f"Here:\n```sql\n{COUNT};\n```\nDone.", f"```{COUNT}```", f"```SQLite\r\n{COUNT}\r\n```"]
    wrong = [f"Here: {COUNT}", f"```sql\n{COUNT}", f"```sql\n{COUNT}\n```\n```sql\n{COUNT}\n```"]
    assert verdicts(task, *right, *wrong) == ["correct"] * 4 + ["syntax"] * 3


@pytest.mark.parametrize(
    ("constraint", "breaks", "obeys"),
    [
        ("no_join", "SELECT COUNT(*) FROM orders, (SELECT 1)", f"{COUNT} WHERE note IS NOT ' JOIN '"),
        ("no_subquery", "WITH o AS (SELECT id FROM orders) SELECT COUNT(*) FROM o", f"{COUNT} UNION {COUNT}"),
        ("no_select_star", "SELECT COUNT(id) FROM (SELECT o.* FROM orders o)", COUNT),
    ],
)
def test_constraints_are_stated_and_checked_on_the_tree(task, constraint, breaks, obeys):
    assert "Do not" in example(task, query=COUNT, constraints=[constraint]).text
    assert verdicts(task, breaks, obeys, query=COUNT, constraints=[constraint]) == ["constraint", "correct"]
    assert verdicts(task, breaks) == ["correct"]


def test_order_counts_only_where_it_was_asked_for(task):
    up, down = (f"SELECT id FROM products WHERE id < 3 ORDER BY id {way}" for way in ("ASC", "DESC"))
    assert verdicts(task, up, down, query=up) == ["correct", "wrong"]
    assert verdicts(task, up, down, query=f"SELECT id FROM ({up})") == ["correct", "correct"]
    assert verdicts(task, up, down, expected_result=[[1], [2]]) == ["correct", "correct"]
    assert verdicts(task, up, down, expected_result=[[1], [2]], ordered=True) == ["correct", "wrong"]


@pytest.mark.parametrize("columns", ["id, (tier * 2)", "*, tier * 2", "tier * 2 AS twice, *"])
def test_ties_may_swap_wherever_the_sort_key_is_selected(task, columns):
    query = f"SELECT {columns} FROM customers ORDER BY (tier * 2)"
    assert verdicts(task, f"{query}, id DESC", f"{query} DESC", query=query) == ["correct", "wrong"]


def test_objects_in_an_expected_result_are_read_by_key(task):
    expected = [{"id": 1, "tier": 2}, {"tier": 3, "id": 2}]
    assert verdicts(task, "SELECT id, tier FROM customers WHERE id < 3", expected_result=expected) == ["correct"]


def test_a_reference_that_fails_during_a_run_pays_nobody(tmp_path):
    task = make_task(database(tmp_path / "a.db", "CREATE TABLE t (x, y); INSERT INTO t VALUES (1, 2);"))
    examples = [example(task, query="SELECT x FROM t")]
    database(tmp_path / "a.db", "ALTER TABLE t RENAME x TO z")
    assert task.score(examples, ["SELECT y FROM t WHERE y = 0"])[0].reward is None


@pytest.mark.parametrize(
    ("limit", "query", "reason"),
    [
        ({"max_steps": 10_000}, f"{FOREVER} SELECT COUNT(*) FROM n", "more than 10000 steps"),
        ({"max_rows": 10}, f"{FOREVER} SELECT i FROM n", "more than 10 rows"),
        ({"max_value_mb": 1}, "SELECT group_concat(a.name) FROM customers a, orders", "too big"),
        ({"max_memory_mb": 64}, f"{FOREVER} SELECT printf('%900000d', i) FROM n ORDER BY -i", "64 MB"),
        ({"max_memory_mb": 64}, f"{FOREVER} SELECT printf('%900000d', i) FROM n", "64 MB"),
        # One function call, during which SQLite counts no steps: only killing the worker ends it.
        ({"max_seconds": 1}, "SELECT instr(printf('%9000000d', 1), printf('%4000000d', 2))", "more than 1 s"),
    ],
)
def test_a_query_past_a_limit_is_an_error_and_the_next_is_unharmed(shop, limit, query, reason):
    stopped, following = score(make_task(shop, workers=1, **limit), query, COUNT)
    assert (stopped.verdict, following.verdict) == ("error", "correct") and reason in stopped.reason


@pytest.mark.parametrize(
    "statement",
    ["ATTACH 'new.db' AS n", "VACUUM INTO 'new.db'", "CREATE TEMP TABLE orders (x)", "PRAGMA case_sensitive_like = 1"],
)
def test_the_connection_refuses_all_but_reading_even_without_the_parser(shop, statement, monkeypatch, tmp_path):
    from minigrpo.rewards.sql.sandbox import guarded

    monkeypatch.chdir(tmp_path)
    with pytest.raises(sqlite3.DatabaseError, match="authoriz"):
        guarded(shop, 1, 2**20).execute(statement)
    assert not contents(tmp_path)


def test_each_distinct_query_runs_once_a_batch(shop, task, monkeypatch):
    ran, run, examples = [], task.workers.run, [example(task, query=COUNT)] * 4
    monkeypatch.setattr(task.workers, "run", lambda path, sql: ran.append((sql, path)) or run(path, sql))
    task.score(examples, ["SELECT 1", "```sql\nSELECT 1\n```", "SELECT 2", "SELECT 1"])
    assert sorted(sql for sql, path in ran if path == shop) == ["SELECT 1", "SELECT 2", COUNT]
    assert len(ran) == len(set(ran))  # on the twins too


def test_scoring_never_raises_on_any_text(task):
    rng = random.Random(0)
    seeds = [case["completion"] for case in lines(CASES / "sql.jsonl") if case["expect"] == ["correct"]]
    words = [*" ".join(seeds).split(), *"\0\ud800'\"`[]();*é", "```", "/*", "--", "(" * 500, "9" * 5000, "x'0", "?"]
    texts = []
    for _ in range(600):
        text = rng.choice(seeds).split()
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(text) + 1)
            text[place : place + rng.randint(0, 2)] = rng.choices(words, k=rng.randint(0, 2))
        texts.append(" ".join(text))
    scores = score(task, *texts, "".join(map(chr, rng.choices(range(0x11000), k=300))), "x" * 10**6)
    assert {s.verdict for s in scores} == {"syntax", "error", "wrong", "correct"}
    assert all(s.reason and 0 <= s.reward <= 100 for s in scores)


def test_a_twin_that_the_user_gives_decides_the_verdict(tmp_path):
    main = database(tmp_path / "a" / "a.sqlite", "CREATE TABLE t (x); INSERT INTO t VALUES (1), (2), (3);")
    database(tmp_path / "a" / "other.sqlite", "CREATE TABLE t (x); INSERT INTO t VALUES (1);")
    tries, folder = ["SELECT 3", "SELECT x FROM t WHERE x = 3", "SELECT MAX(x) FROM t"], make_task(tmp_path)
    assert verdicts(folder, *tries, query=tries[2]) == ["wrong", "wrong", "correct"]
    assert verdicts(folder, *tries, expected_result=3) == ["wrong", "correct", "correct"]
    assert verdicts(make_task(main), *tries, query=tries[2]) == ["wrong", "correct", "correct"]


def test_a_wal_database_with_text_that_is_not_utf_8_compares_and_gains_no_file(tmp_path):
    values = "(CAST(x'e9' AS TEXT)), (CAST(x'e8' AS TEXT))"
    path = database(
        tmp_path / "a b?#.db", f"PRAGMA journal_mode = WAL; CREATE TABLE t (x); INSERT INTO t VALUES {values}"
    )
    before, task, tries = contents(tmp_path), make_task(path), ["SELECT MAX(x) FROM t", "SELECT MIN(x) FROM t"]
    assert verdicts(task, *tries, query=tries[0]) == ["correct", "wrong"]
    assert contents(tmp_path) == before


def test_the_prompt_holds_keys_indexes_and_birds_evidence():
    text = example(make_task(CASES / "shop.sql"), SQL=COUNT, evidence="sales means {orders}").text
    wanted = ["id INTEGER PRIMARY KEY", "REFERENCES customers(id)", "INDEX ON orders(order_date)", "means {orders}"]
    assert all(part in text for part in wanted)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"query": "SELECT nmae FROM orders"}, "the reference fails: no such column: nmae"),
        ({"query": "SELECT id FROM orders WHERE 0"}, "the expected result is empty"),
        ({"expected_result": []}, "the expected result is empty"),
        ({"query": "SELECT * FROM orders", "constraints": "no_select_star"}, "the reference breaks its own constraint"),
    ],
)
def test_a_row_that_cannot_teach_is_skipped_with_its_cause(commands, shop, tmp_path, row, cause):
    data = write_rows(tmp_path / "rows.jsonl", [row | {"question": "?", "completion": COUNT}])
    (line,) = commands.eval("--task", "sql", "--rescore", "--db", shop, "--data", data).rows
    assert (line["reward"], line["verdict"]) == (None, "skipped") and line["reason"].startswith(cause)


def test_the_held_out_share_is_whole_databases_chosen_by_the_seed(tmp_path):
    for name in "abcde":
        database(tmp_path / name / f"{name}.sqlite", "CREATE TABLE t (x); INSERT INTO t VALUES (1);")
    rows = [{"db_id": name, "question": "?", "query": "SELECT x FROM t"} for name in "abcde" * 4]
    data = write_rows(tmp_path / "rows.jsonl", rows)

    def held_out(seed):
        splits = load_task(Config(task="sql", db=tmp_path, data=data, seed=seed)).splits()
        return [e.row["db_id"] for e in splits["test"]]

    first = held_out(0)
    assert first == [first[0]] * 4 == held_out(0) != held_out(1)


@pytest.mark.parametrize(
    ("row", "db", "message"),
    [
        ({"question": "?", "query": COUNT}, "missing.db", "missing.db does not exist"),
        ({"question": "?", "query": COUNT}, CASES / "experiment.yaml", "cannot be read as a SQLite database"),
        ({"q": "?", "query": COUNT}, CASES / "shop.sql", "no column named question"),
        ({"question": "?"}, CASES / "shop.sql", "line 1: the row needs a reference"),
        ({"question": "?", "expected_result": [1, 2]}, CASES / "shop.sql", "one row or one column"),
        ({"question": "?", "query": COUNT, "constraints": "no_joins"}, CASES / "shop.sql", "did you mean 'no_join'"),
    ],
)
def test_a_mistake_gets_one_message_before_any_model_is_looked_for(commands, tmp_path, row, db, message):
    data = write_rows(tmp_path / "rows.jsonl", [row])
    result = commands.train("--task", "sql", "--data", data, "--db", db, "--model", "./no-model")
    assert result.status == 2 and message in result.err and result.err.count("\n") == 1


def test_partial_credit_is_for_running_and_reading_what_the_reference_reads(shop):
    row = {"query": "SELECT name FROM products WHERE price > 50"}
    answers = ["SELECT name FROM products WHERE price < 50", "SELECT name FROM products", COUNT, "SELECT 1"]
    answers += ["SELECT nmae FROM products WHERE price > 50", row["query"]]
    *wrong, right = (s.reward for s in score(make_task(shop, design="partial"), *answers, **row))
    assert wrong == [20, 10, 0, 0, 0] and right == score(make_task(shop), row["query"], **row)[0].reward


def test_only_a_fence_that_the_model_opened_must_be_closed(shop):
    opened = load_task(Config(task="sql", db=shop, answer_opening="```sql\n"))
    assert verdicts(opened, f"```sql\n{COUNT}", f"```sql\n{COUNT}\n```") == ["correct"] * 2
    assert verdicts(make_task(shop), f"```sql\n{COUNT}") == ["syntax"]
