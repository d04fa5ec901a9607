"""For --ask: which texts in a query match no row, and the stored values that are nearest to them."""

from collections.abc import Callable, Iterator
from difflib import SequenceMatcher

from sqlglot import exp

from .sandbox import Outcome
from .schemas import quote
from .syntax import parse

SHOWN_VALUES, SEARCHED_VALUES = 3, 5000


def unmatched(query: Outcome, run: Callable[[str], Outcome]) -> Iterator[str]:
    tree = parse(query.sql)
    for test in tree.find_all(exp.EQ, exp.Like, exp.In):
        columns = list(test.this.find_all(exp.Column))
        if len(columns) != 1 or isinstance(test.parent, exp.Escape):
            continue
        name, alias = columns[0].name, columns[0].table.lower()
        columns[0].set("table", None)
        named = {table.name for table in tree.find_all(exp.Table) if alias in ("", table.alias_or_name.lower())}
        tables = [quote(table) for table in sorted(named) if f"{table}.{name}".lower() in query.columns]
        stored = " UNION ALL ".join(f"SELECT {test.this.sql('sqlite')} AS value FROM {table}" for table in tables)
        for text in (node for node in test.expressions or [test.expression] if node and node.is_string and tables):
            condition = f"value {'LIKE' if isinstance(test, exp.Like) else '='} {text.sql('sqlite')}"
            if run(f"SELECT EXISTS (SELECT 1 FROM ({stored}) WHERE {condition})").rows == [(0,)]:
                rows = run(f"SELECT DISTINCT value FROM ({stored}) WHERE value NOT NULL LIMIT {SEARCHED_VALUES}").rows
                nearest = sorted((str(value)[:80] for (value,) in rows), key=lambda value: -likeness(text.name, value))
                shown = ", ".join(map(repr, nearest[:SHOWN_VALUES]))
                yield f"{text.name!r} matches no row's {name}" + (f"; the nearest values are {shown}" if shown else "")


def likeness(one: str, other: str) -> float:
    """From 0 to 1. Initials count too, so that United States is near USA."""
    one, other = one.casefold(), other.casefold()
    pairs = [(one, other), (initials(one), other), (one, initials(other))]
    return max(SequenceMatcher(None, a, b).ratio() for a, b in pairs)


def initials(text: str) -> str:
    return "".join(word[0] for word in text.split()) if " " in text else text
