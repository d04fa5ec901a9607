"""A value or a table in a cell, as people type it: 5.65 stands for 5.6519, and 19.09.1947 for that day's midnight.

A number with decimals matches to those decimals, and a whole number is exact. A bare value in a CSV cell has no type:
70174 matches the number, the text, and the date that a spreadsheet counts so. A list in a cell has JSON's types, and
there a date with two readings matches its own text and either reading.
"""

import math
import re
import unicodedata
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from .data import CsvRow, Row

MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
DATE = re.compile(
    r"(?i)(?:[a-z]{3,9},? )??(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+(\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+"
    r"(\d{1,4})(?:[T, ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.0+)?)?"
    r" ?(?P<half>[ap]m)?(?:Z|\+00:?00)?)?"
)

Meanings = tuple[tuple[Any, Any], ...]  # of one column: what an answer may hold, and the typed value that it is


def read_table(row: Row, name: str) -> tuple[tuple[tuple[Any, ...], ...] | None, tuple[Meanings, ...]]:
    """The table's rows if there is one, and the other values that count as theirs."""
    readings = read_cell(row, name)
    if not (rows := (readings[:1],) if readings else read_result(row, name)):
        return rows, ()
    # Only the text shows that 5.60 has two decimals.
    typed = re.findall(r"(\d)[.,](\d+)\D*$" if readings else r"(\d+)\.(\d+)", str(row[name]))
    places = {float(f"{whole}.{part}"): len(part) for whole, part in typed if isinstance(row, CsvRow)}

    def meanings(value: Any) -> list[Any]:
        if isinstance(value, float) and abs(value) < 1e15:
            needed = -int(Decimal(repr(value)).normalize().as_tuple().exponent)
            decimals = max(needed, *places.values(), 0) if readings else places.get(abs(value), needed)
            return [(decimals, value)] * (decimals > 0)
        if readings and isinstance(value, int) and 60 < value < 100_000:  # a spreadsheet counts a date's days
            return [datetime(1899, 12, 30) + timedelta(value)]
        return spellings(value)

    if readings:
        return rows, (tuple((m, readings[0]) for reading in readings for m in (reading, *meanings(reading))),)
    columns = zip(*rows, strict=True)
    return rows, tuple(tuple((m, value) for value in column for m in (value, *meanings(value))) for column in columns)


def as_typed(column: tuple[Any, ...], meanings: Meanings) -> list[Any]:
    """A column of a result, with each value as the typed table has it, if it does."""
    known = dict(meanings)
    places = sorted({meaning[0] for meaning in known if isinstance(meaning, tuple)}, reverse=True)

    def spelt(value: Any) -> Any:
        others = spellings(value)
        if isinstance(value, float):  # a half goes away from zero, as in a spreadsheet
            others = [(decimals, round(value * (1 + 1e-12), decimals)) for decimals in places]
        return next((known[meaning] for meaning in (value, *others) if meaning in known), value)

    return list(map(spelt, column))


def spellings(value: Any) -> list[Any]:
    """What a text is, however its accents are encoded or its date is written."""
    if not isinstance(value, str):
        return []
    is_month = re.fullmatch(r"(?i)[a-z]{3,9}[- ](\d\d){1,2}", value)  # a spreadsheet makes Jan-21 of 2021-01
    months = [f"{day:%Y-%m}" for day in dates(f"1 {value}")] if is_month else []
    return [unicodedata.normalize("NFC", value), *dates(re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", value)), *months]


def read_cell(row: Row, name: str) -> tuple[Any, ...]:
    """What the column may mean if it is a bare value in a CSV cell: a number, and the text itself."""
    cell = row.get(name)
    if not isinstance(row, CsvRow) or not cell or cell == "null":
        return ()
    if cell[0] in "[{":
        return (cell,) if re.match(r"\[(?!null|true|false)[A-Za-z]", cell) else ()  # such as [Untitled]
    if len(days := dates(cell)) > 1:
        either = " or ".join(f"{day:%Y-%m-%d}" for day in days)
        raise row.error(f'{name} is {cell!r}, which could mean {either}; write it so, or as ["{cell}"] if text')
    readings = (row.number(name), row.value(name), cell)
    return tuple(dict.fromkeys(reading for reading in readings if reading is not None and is_value(reading)))


def read_result(row: Row, name: str) -> tuple[tuple[Any, ...], ...] | None:
    """A list of rows, each a list or an object; or one bare value."""
    given = row.value(name)
    if given is None or given == "":
        return None
    items = given if isinstance(given, list) else [given]
    if len(items) > 1 and not all(isinstance(item, list | dict) for item in items):
        raise row.error(f"{name} could be one row or one column; write [[1, 2]] or [[1], [2]]")
    if items and all(isinstance(item, dict) for item in items):
        if any(item.keys() != items[0].keys() for item in items):
            raise row.error(f"the objects in {name} must all have the same keys")
        items = [[item[key] for key in items[0]] for item in items]
    rows = tuple(tuple(item) if isinstance(item, list) else (item,) for item in items)
    if len({len(r) for r in rows}) > 1 or () in rows or not all(is_value(value) for r in rows for value in r):
        raise row.error(f"the rows of {name} must be equally long, and hold only numbers, text and null")
    return rows


def is_value(value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) <= 2**63
    return value is None or isinstance(value, str) or (isinstance(value, float) and not math.isnan(value))


def dates(text: str) -> list[datetime]:
    """Each time that the text could mean: one for 19.09.1947 or Sep 19, 1947 2:30 PM, and two for 1/2/2021."""
    if not (match := DATE.fullmatch(text)):
        return []
    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
    hour = hour % 12 + 12 * (match["half"].lower() == "pm") if match["half"] else hour
    found = set()
    for order in ("ymd", "dmy") if re.match(r"\d+\.", text) else ("ymd", "dmy", "mdy"):
        parts = dict(zip(order, match.groups(), strict=False))
        named = (n for n, name in enumerate(MONTHS, 1) if len(parts["m"]) > 2 and name.startswith(parts["m"].lower()))
        month = next(named, parts["m"])
        for century in {4: [""], 2: ["19", "20"]}.get(len(parts["y"]), []):
            with suppress(ValueError):
                found.add(datetime(int(century + parts["y"]), int(month), int(parts["d"]), hour, minute, second))
    return sorted(found)
