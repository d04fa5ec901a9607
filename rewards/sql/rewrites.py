"""Rewrites of a query that leave an honest query's result as it is, and change a lucky one's."""

import re
from typing import Any, NamedTuple

from sqlglot import exp

SHIFT = 720_720 * 10**12  # it has many divisors, so that a test such as `id % 2 = 0` keeps its value


class NumberTest(NamedTuple):
    """A condition that compares one column with nothing but numbers."""

    column: str
    start: int  # of the column in the query's text
    end: int
    numbers: frozenset[float]
    is_range: bool


def without_limits(tree: Any, sorted_too: bool) -> str:
    """The query without each LIMIT that has no ORDER BY, or without any, or "" if that changes nothing.

    A sorted result's own LIMIT is only raised by one, which shows as well whether it cuts anything off.
    """
    tree, changed = tree.copy() if tree.find(exp.Limit) else tree, False
    for limit in list(tree.find_all(exp.Limit)):
        query, is_sorted = limit.parent, limit.parent.find(exp.Order)
        may_recurse = isinstance(query, exp.Union) and isinstance(query.parent, exp.CTE)  # the LIMIT may be its end
        if isinstance(query.parent, exp.Exists) or may_recurse or (is_sorted and not sorted_too):
            continue
        if is_sorted and query is tree:
            limit.set("expression", limit.expression + 1)
        else:
            query.set("limit", None)
            query.set("offset", None)
        changed = True
    return tree.sql("sqlite", comments=False) if changed else ""


def number_tests(tree: Any) -> list[NumberTest]:
    tests = []
    for column in tree.find_all(exp.Column):
        test = column.find_ancestor(exp.Predicate, exp.Select, exp.Func)  # a function's numbers are no keys
        if isinstance(test, exp.Predicate) and len(list(test.find_all(exp.Column))) == 1 and not column.is_star:
            texts = (literal.name for literal in test.find_all(exp.Literal))
            numbers = frozenset(float(text) for text in texts if re.fullmatch(r"(?i)\d+\.?\d*(e\d+)?", text))
            start, end = column.parts[0].meta.get("start", 0), column.this.meta.get("end", 0) + 1
            tests.append(NumberTest(column.name.lower(), start, end, numbers, not isinstance(test, exp.EQ | exp.In)))
    return tests


def mirrors(sql: str, key_tests: list[NumberTest], named: set[float]) -> list[str]:
    """The query as it would run if all keys were renumbered: once far above the real ones, and once far below.

    A join cannot tell, so a key is shifted only where it is compared with numbers. A `named` number would be
    renumbered with the keys, so its test stays as it is.
    """
    bounds = {number + step for number in named for step in (-1, 0, 1)}  # `id > 3` is `id >= 4`
    unnamed = [test for test in key_tests if not test.numbers <= (bounds if test.is_range else named)]

    def shifted(shift: int) -> str:
        text = sql
        for test in sorted(unnamed, key=lambda test: -test.start):
            text = f"{text[: test.start]}({text[test.start : test.end]} + {shift}){text[test.end :]}"
        return text

    return [shifted(SHIFT), shifted(-SHIFT)] if unnamed else []
