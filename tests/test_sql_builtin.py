import json
import re
import sqlite3
from collections import Counter
from hashlib import sha256
from random import Random

import pytest
import sqlglot
from sqlglot import exp

from rewards.sql.builtin import generate
from rewards.sql.builtin.databases import load_schemas
from rewards.sql.builtin.questions import draw_slots, fill, load_kinds

FIRST_KINDS = {name: kind for level in load_kinds().values() for name, kind in level.items()}
KINDS = FIRST_KINDS | load_kinds("slow.yaml")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("builtin")


@pytest.fixture(scope="module")
def splits(folder):
    return generate(folder)


@pytest.fixture(scope="module")
def rows(splits):
    return splits["train"] + splits["test"] + splits["slow"]


@pytest.fixture(scope="module")
def databases(folder, splits):
    """The main database and the twin, by db_id."""
    pairs = {
        home.name: [sqlite3.connect(home / f"{stem}.sqlite") for stem in (home.name, "twin")]
        for home in folder.iterdir()
    }
    yield pairs
    for main, twin in pairs.values():
        main.close()
        twin.close()


def run(db, query):
    """A query's rows, and its virtual-machine steps to the nearest thousand."""
    ticks = []
    db.set_progress_handler(lambda: ticks.append(1), 1000)
    return db.execute(query).fetchall(), 1000 * len(ticks)


def test_the_splits_have_their_sizes_and_kinds_and_all_questions_are_distinct(splits, rows):
    assert {name: len(part) for name, part in splits.items()} == {"train": 2688, "test": 400, "slow": 216}
    assert len({row["question"] for row in rows}) == len(rows)
    train, test, slow = (Counter(row["kind"] for row in part) for part in splits.values())
    assert set(train) == set(KINDS) and set(test) == set(FIRST_KINDS) and set(slow) == set(train) - set(test)
    assert len(slow) >= 6 and max(slow.values()) <= slow.total() / 4


def test_the_rows_before_the_slow_kinds_are_those_of_the_released_set(splits):
    released = {"train": splits["train"][:2400], "test": splits["test"]}
    assert sha256(json.dumps(released).encode()).hexdigest()[:16] == "068915bd2b1621b1"  # of what 4c49053 generates


def test_the_rows_and_the_databases_repeat_exactly(folder, splits, tmp_path):
    assert generate(tmp_path) == splits
    for path in folder.glob("*/*.sqlite"):
        assert path.read_bytes() == (tmp_path / path.relative_to(folder)).read_bytes()


def test_the_held_out_splits_have_their_own_schemas(splits):
    train, test, slow = ({row["db_id"] for row in part} for part in splits.values())
    assert (len(train), len(test), len(train | test)) == (12, 4, 16) and slow == test


def test_the_held_out_splits_have_their_own_wordings(splits):
    assert all(len(set(kind["wordings"])) >= 4 for kind in KINDS.values())
    for split, rows in splits.items():
        for row in rows:
            parts = re.split(r"(?:\ba )?\{.+?\}s?", KINDS[row["kind"]]["wordings"][-1])
            assert bool(re.fullmatch(".+".join(map(re.escape, parts)), row["question"])) == (split != "train")


def test_articles_and_plurals_follow_the_noun():
    assert fill("a {x}, a {y}: {x}s, {y}s, {z}s", {"x": "ability", "y": "stay", "z": "branch"}) == (
        "an ability, a stay: abilities, stays, branches"
    )


def test_a_twin_has_the_same_schema_and_no_dangling_keys(databases):
    for db_id, (main, twin) in databases.items():
        assert run(main, "SELECT sql FROM sqlite_master")[0] == run(twin, "SELECT sql FROM sqlite_master")[0]
        assert run(main, "PRAGMA foreign_key_check")[0] == run(twin, "PRAGMA foreign_key_check")[0] == [], db_id


def test_references_are_cheap_and_return_rows_that_mostly_differ_on_the_twin(rows, databases):
    queries = {(row["db_id"], row["query"]) for row in rows}
    same = 0
    for db_id, query in queries:
        outcomes = [run(db, query) for db in databases[db_id]]
        for result, steps in outcomes:
            assert 0 < len(result) < 1000 and steps < 200_000, query
            assert result != [(None,)] and not (result == [(0,)] and "COUNT" in query), query
        same += Counter(outcomes[0][0]) == Counter(outcomes[1][0])
    assert same < 0.05 * len(queries)


def test_no_ordered_reference_has_a_tie_up_to_its_limit(rows, databases):
    for db_id, query in {(row["db_id"], row["query"]) for row in rows if "ORDER BY" in row["query"]}:
        key, limit = re.search(r"ORDER BY (\S+)(?: DESC)?(?: LIMIT (\d+))?$", query).groups()
        probe = query.replace("SELECT", f"SELECT {key},", 1) + (" + 1" if limit else "")
        for db in databases[db_id]:
            keys = [row[0] for row in run(db, probe)[0]]
            assert len(set(keys)) == len(keys), query


def test_about_18_percent_of_rows_have_a_constraint_and_their_references_obey_it(rows):
    constrained = [row for row in rows if row["constraints"]]
    assert 0.16 < len(constrained) / sum(row["kind"] in FIRST_KINDS for row in rows) < 0.2
    for row in constrained:
        tree = sqlglot.parse_one(row["query"], read="sqlite")
        broken = {
            "no_join": tree.find(exp.Join),
            "no_subquery": len(list(tree.find_all(exp.Select))) > 1,
            "no_select_star": tree.find(exp.Star),
        }
        assert not broken[row["constraints"][0]], row


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if "constrained" in kind])
def test_a_constraint_does_not_change_the_answer(name, databases):
    for schema in load_schemas(Random(0)):
        slots, db = draw_slots(schema, Random(schema.db_id))[0], databases[schema.db_id][0]
        expected = Counter(run(db, fill(KINDS[name]["query"], slots))[0])
        for query in KINDS[name]["constrained"].values():
            assert expected and Counter(run(db, fill(query, slots))[0]) == expected


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if "slow" in kind])
def test_the_slow_form_gives_the_same_answer_in_thousands_more_steps(name, databases):
    for schema in load_schemas(Random(0)):
        slots, db = draw_slots(schema, Random(schema.db_id))[0], databases[schema.db_id][0]
        (fast, fast_steps), (slow, slow_steps) = (run(db, fill(KINDS[name][form], slots)) for form in ("query", "slow"))
        assert Counter(fast) == Counter(slow)
        assert slow_steps >= fast_steps + 3000
