"""Finds the columns of a result that were typed into the query, and not read from the data.

The query runs again on two decoys: tiny databases with the same tables and made-up rows. Each condition on the data is
forced both ways there, since no decoy row would meet it. A column that still holds the same values was typed in. SQLite
does the evaluating, so no alias, function or arithmetic can hide that.
"""

import sqlite3
from contextlib import closing, suppress
from functools import lru_cache
from itertools import count, product
from pathlib import Path
from random import Random
from typing import Any

from sqlglot import exp

from .compare import Rows
from .databases import connect, quote, table_names

MAX_STEPS = 100_000  # of one trial; a recursion whose end was forced away would never stop


@lru_cache(maxsize=32)
def decoys(path: Path) -> list[sqlite3.Connection]:
    """One has three rows of small numbers in each table. The other has large ones, with repeats, and a row of NULLs.

    A value follows from its column's name, so that USING finds rows to join.
    """
    small, large = sqlite3.connect(":memory:"), sqlite3.connect(":memory:")
    with closing(connect(path)) as real:
        for table in map(quote, table_names(real)):
            with suppress(sqlite3.Error):  # a view that cannot be read
                columns = [quote(column[0]) for column in real.execute(f"SELECT * FROM {table} LIMIT 0").description]
                pairs = [Random(column.lower()).sample(range(10**8, 10**9), 2) for column in columns]
                low = [[row + pair[0] % 9 for pair in pairs] for row in (2, 3, 4)]
                high: list[Any] = [
                    [pair[place >> bit & 1] for place, pair in enumerate(pairs)] for bit in (0, 1, 2, 20, 20)
                ]
                for decoy, rows in ((small, low), (large, [*high, [pair[1] for pair in pairs], [None] * len(pairs)])):
                    decoy.execute("PRAGMA page_size = 512")
                    decoy.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
                    decoy.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})", rows)
    return [small, large]


def is_plain(tree: Any) -> bool:
    """Whether every SELECT lists only columns and their aggregates. Most queries do, and need no trial."""
    nodes = [node for select in tree.find_all(exp.Select) for column in select.expressions for node in column.walk()]
    plain = exp.Column | exp.Identifier | exp.Star | exp.Alias | exp.AggFunc | exp.Distinct
    return not tree.find(exp.Values) and all(isinstance(n, plain) and not n.args.get("quoted") for n in nodes)


def spelt_out(tree: Any) -> set[Any]:
    """The values that a query spells: all its text, and those selected numbers that are too large to be chance."""
    values: set[Any] = set()
    for node in tree.find_all(exp.Literal):
        if node.is_string:
            values |= {node.name} - {""}
        elif not node.find_ancestor(exp.Predicate, exp.Limit, exp.Offset):
            with suppress(ValueError):
                values |= {float(node.name)} - {*range(11), 100}
    return values


def forced(tree: Any) -> str:
    """The query with a parameter in place of each condition on the data.

    Conditions that keep or drop rows are :odd and :even in turn. Those that choose a value are :one and :other.
    """
    filters, choices = count(), count()

    def on_data(node: Any) -> bool:
        return node is not None and node.find(exp.Column, exp.Table, exp.AggFunc, exp.Window) is not None

    def force(node: Any) -> Any:
        parent, key = node.parent, node.arg_key
        if (isinstance(parent, exp.Where | exp.Having) or key == "on") and on_data(node):
            return exp.Placeholder(this=("odd", "even")[next(filters) % 2])
        if isinstance(node, exp.Offset):  # a decoy has no rows to skip, and no index
            return None
        if isinstance(node, exp.Table):
            node.set("indexed", None)
        if isinstance(node, exp.Case) and on_data(node.this):  # CASE x WHEN 1 is CASE WHEN x = 1
            for branch in node.args["ifs"]:
                branch.set("this", node.this.eq(branch.this))
            node.set("this", None)
        if (isinstance(node, exp.Predicate) or (isinstance(parent, exp.If) and key == "this")) and on_data(node):
            return exp.Placeholder(this=("one", "other")[next(choices) % 2])
        return node

    return tree.transform(force).sql("sqlite", copy=False, comments=False)


def trial(decoy: sqlite3.Connection, sql: str, conditions: dict[str, bool]) -> Rows:
    """A query that fails shows nothing, as does one that finds no row."""
    decoy.set_progress_handler(lambda: True, MAX_STEPS)
    try:
        return decoy.execute(sql, conditions).fetchall()
    except (sqlite3.Error, MemoryError):
        return []


def typed_columns(path: Path, tree: Any, rows: Rows) -> list[int]:
    """The places of the typed-in columns among the `rows` that the query returned from the database at `path`."""
    real = [set(column) - {None} for column in zip(*rows, strict=True)]
    suspects, confirmed = set(range(len(real))), set()
    try:
        sql = forced(tree)
    except Exception:  # sqlglot cannot write every query that it can read
        return []
    for (odd, even, one, other), decoy in product(product((True, False), repeat=4), decoys(path)):
        columns = zip(*trial(decoy, sql, {"odd": odd, "even": even, "one": one, "other": other}), strict=True)
        for place, (column, wanted) in enumerate(zip(columns, real, strict=False)):
            seen = set(column) - {None}
            if seen and seen == wanted:
                confirmed.add(place)
            elif seen and ((odd and even) or not seen < wanted):  # dropping rows may drop some typed values too
                suspects.discard(place)
        if not suspects:
            break
    return sorted(suspects & confirmed | {place for place in suspects if not real[place]})
