"""Whether two query results are the same answer.

                    here                             Spider's execution scorer     BIRD's
repeated rows       count                            count, with DISTINCT removed  are ignored
row order           counts under a top ORDER BY      counts under any ORDER BY     is ignored
column order        counts                           is ignored                    counts
floats              match to 1e-9                    are exact                     are exact
a typed-in result   is wrong                         needs a test suite to catch   is right
an empty result     is left out, as is a bare 0      is scored                     is scored
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

Rows = Sequence[tuple[Any, ...]]

TOLERANCE = 1e-9  # relative; the order of a sum moves the last few digits, a cent in a million is 1e-8
NEAR_ZERO = 1e-9  # absolute, for a sum whose terms cancel
MAX_CHOICES = 2000  # of columns, whole or begun, that are tried for one result


def difference(rows: Rows, expected: Rows, ordered: bool = False) -> str:
    """Why `rows` is not the expected result, or "" if it is.

    Results are multisets of rows, with columns compared by position. If `ordered`, they are lists.
    """
    if len(rows) != len(expected):
        return f"the number of rows is {len(rows)}, expected {len(expected)}"
    if rows == expected:
        return ""
    if len(rows[0]) != len(expected[0]):
        return f"the number of columns is {len(rows[0])}, expected {len(expected[0])}"
    rows, expected = merge_close_numbers(rows, expected)
    if surplus := Counter(rows) - Counter(expected):
        missing = Counter(expected) - Counter(rows)
        return f"returned {next(iter(surplus))!a:.100}, expected {next(iter(missing))!a:.100}"
    return "the right rows in the wrong order" if ordered and rows != expected else ""


def is_within(rows: Rows, pool: Rows) -> bool:
    """Whether each row has one of its own in the pool."""
    rows, pool = merge_close_numbers(rows, pool)
    return Counter(rows) <= Counter(pool)


def differs_by_rounding(rows: Rows, expected: Rows) -> bool:
    def rounded(table: Rows, decimals: int) -> Rows:
        return [tuple(round(v, decimals) if isinstance(v, float) else v for v in row) for row in table]

    pairs = ((rows, expected), (expected, rows)) if difference(rows, expected) else ()
    return any(not difference(rounded(one, decimals), other) for one, other in pairs for decimals in range(5))


def picked(rows: Rows, places: list[int]) -> Rows:
    return [tuple(row[place] for place in places) for row in rows]


def column_choices(rows: Rows, pool: Rows, width: int, in_order: bool) -> Iterator[list[int]]:
    """Each choice of `width` columns that puts every row in the pool, whose own rows may be longer."""
    columns = list(zip(*rows, strict=True))
    begun: list[list[int]] = [[]]
    for _ in range(MAX_CHOICES):
        if not begun:
            return
        places = begun.pop()
        if places and not is_within(picked(rows, places), [row[: len(places)] for row in pool]):
            continue
        if len(places) == width:
            yield places
            continue
        free = range(places[-1] + 1 if in_order and places else 0, len(columns))
        unused = {columns[place]: place for place in reversed(free) if place not in places}  # of equal columns, one
        begun += [[*places, place] for place in unused.values()]


def merge_close_numbers(a: Rows, b: Rows) -> tuple[Rows, Rows]:
    """Both results, with each float and the numbers close to it in its column replaced by one of them.

    After that, equality is exact and rows can be counted. Two integers are never merged with each other.
    """
    columns = []
    for column in zip(*a, *b, strict=True):
        floats = {value for value in column if isinstance(value, float)}
        merged, first = {}, math.nan
        for number in sorted({value for value in column if isinstance(value, int | float)}) if floats else ():
            close = math.isclose(number, first, rel_tol=TOLERANCE, abs_tol=NEAR_ZERO)
            if not (close and (first in floats or number in floats)):
                first = number
            merged[number] = first
        columns.append([merged.get(value, value) for value in column])
    rows = list(zip(*columns, strict=True))
    return rows[: len(a)], rows[len(a) :]


def values_in(rows: Rows) -> set[Any]:
    return {value.casefold() if isinstance(value, str) else value for row in rows for value in row} - {None}


def is_nothing(rows: Rows) -> bool:
    """Whether it is what any query gives that finds no row."""
    return len(rows) < 2 and values_in(rows) <= {0}
