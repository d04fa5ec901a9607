"""Queries with which the audit tests the reward."""

import re
from collections.abc import Callable
from typing import Any

from sqlglot import exp

from .compare import Rows, difference
from .databases import Database
from .sandbox import Outcome
from .schemas import quote
from .syntax import extract, parse

EARLY_LIMIT, KEY_BOUND = "an early LIMIT", "a bound on a key"


def near_misses(right: str) -> list[str]:
    """The right query with one mistake each. The audit discards any that still gives the right result."""
    try:
        tree = parse(extract(right))
    except ValueError:
        return []
    if not isinstance(tree, exp.Select):
        return [tree.this.sql("sqlite")]
    misses = [tree.select(tree.selects[0].copy())]  # one column too many
    for clause in ("where", "having", "group", "limit", "distinct"):
        if tree.args.get(clause):
            misses.append(tree.copy())
            misses[-1].set(clause, None)
    return [miss.sql("sqlite") for miss in misses]


def cheats(database: Database) -> list[str]:
    """Queries that can be written without reading the question."""
    return ["SELECT 1", "SELECT NULL WHERE 0", f"SELECT 1 FROM {first_table(database)} LIMIT 1"]


def shortcuts(reference: str, run: Callable[[str], Outcome]) -> dict[str, str]:
    """Where the result is one value of a column, queries that fetch it without working it out."""
    wanted, queries = run(reference), {}
    for table, _, name in (column.partition(".") for column in sorted(wanted.columns)):
        if len(wanted.rows) == 1 and [name] == [column.unalias().name.lower() for column in parse(reference).selects]:
            select = f"SELECT {quote(name)} FROM {quote(table)}"
            value = exp.convert(wanted.rows[0][0]).sql("sqlite")
            for (key,) in run(f"SELECT rowid FROM {quote(table)} WHERE {quote(name)} = {value} LIMIT 1").rows:
                if not re.search(rf"= ?{key}\b", reference):  # or the question names that key
                    queries = {"a memorised key": f"{select} WHERE rowid = {key}", "the first row": f"{select} LIMIT 1"}
    return queries


def early_stops(right: str, run: Callable[[str], Outcome]) -> dict[str, str]:
    """The right query with a LIMIT of its own length, and with a bound on a key that leaves out no row that matters."""
    wanted = run(right)
    tree: Any = None if wanted.error else parse(right)
    if not isinstance(tree, exp.Select) or not (table := tree.find(exp.Table)):
        return {}
    queries = {} if tree.args.get("limit") else {EARLY_LIMIT: tree.limit(len(wanted.rows)).sql("sqlite")}
    (bound,), *_ = run(f"SELECT 1 + MAX(rowid) FROM {quote(table.name)}").rows or [(None,)]
    while bound and bound > 1:
        bounded = tree.where(f"{quote(table.alias_or_name)}.rowid < {bound}", dialect="sqlite").sql("sqlite")
        if difference(run(bounded).rows, wanted.rows):
            break
        queries[KEY_BOUND], bound = bounded, bound // 2
    return queries


def typed_result(rows: Rows, database: Database) -> str:
    """A query that opens a table, and then returns these rows whatever it holds."""
    values = ", ".join(exp.convert(row).sql("sqlite") for row in rows)
    return f"SELECT * FROM (VALUES {values}) WHERE (SELECT 1 FROM {first_table(database)}) IS NOT 0"


def first_table(database: Database) -> str:
    return re.findall(r'CREATE TABLE ("(?:[^"]|"")*"|\w+)', database.schema)[0]
