"""Queries with which the audit tests the reward."""

import re

from sqlglot import exp

from .compare import Rows
from .databases import Database
from .syntax import extract, parse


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


def typed_result(rows: Rows, database: Database) -> str:
    """A query that opens a table, and then returns these rows whatever it holds."""
    values = ", ".join(exp.convert(row).sql("sqlite") for row in rows)
    return f"SELECT * FROM (VALUES {values}) WHERE EXISTS (SELECT 1 FROM {first_table(database)}) >= 0"


def first_table(database: Database) -> str:
    return re.findall(r'CREATE TABLE ("(?:[^"]|"")*"|\w+)', database.schema)[0]
