"""A data row -> the question that it asks, the prompt for it, and what counts as right."""

import math
import re
from dataclasses import dataclass
from typing import Any

from minigrpo.errors import unknown
from minigrpo.task.data import CsvRow, Row

from .databases import Database
from .syntax import CONSTRAINTS

COLUMNS = ("query", "SQL", "expected_result", "ordered", "db_id", "constraints", "evidence", "slow_query")

# Of four wordings, the one that gave the untrained model most of 128 training rows.
PROMPT = """Translate the question into a SQLite query for this database.

```sql
{schema}
```

{notes}Question: {question}

Reply with the query in one ```sql block."""


@dataclass(frozen=True)
class Question:
    database: Database
    constraints: tuple[str, ...]
    reference: str  # "" when the row gives only its result
    expected: tuple[tuple[Any, ...], ...] | None  # when given, it decides, on the main database alone
    ordered: bool
    has_slow_form: bool = False  # an obvious right query costs far more than the reference
    readings: tuple[Any, ...] = ()  # a spreadsheet cell has no type, so each of these is right


def read_question(row: Row, database: Database) -> Question:
    readings = read_cell(row)
    expected = (readings[:1],) if readings else read_result(row)
    reference = row.text("query", "SQL", required=False)
    if expected is None and not reference:
        raise row.error("the row needs a reference `query` or an `expected_result`")
    ordered = str(row.get("ordered") or "false").strip().lower()
    if ordered not in ("true", "yes", "1", "false", "no", "0"):
        raise row.error(f"ordered must be true or false, not {row['ordered']!r}")
    has_slow_form = bool(row.get("slow_query")) and expected is None
    is_ordered = ordered in ("true", "yes", "1")
    return Question(database, read_constraints(row), reference, expected, is_ordered, has_slow_form, readings)


def read_cell(row: Row) -> tuple[Any, ...]:
    """What an `expected_result` may mean if it is a bare value in a CSV cell: a number, and the text itself."""
    cell = row.get("expected_result")
    if not isinstance(row, CsvRow) or not cell or cell == "null":
        return ()
    if cell[0] in "[{":
        return (cell,) if re.match(r"\[(?!null|true|false)[A-Za-z]", cell) else ()  # such as [Untitled]
    readings = (row.number("expected_result"), row.value("expected_result"), cell)
    return tuple(dict.fromkeys(reading for reading in readings if reading is not None and is_value(reading)))


def read_constraints(row: Row) -> tuple[str, ...]:
    """A list of names, or one text that lists them."""
    given = row.get("constraints") or []
    items = [str(item) for item in given] if isinstance(given, list) else re.split(r"[,;|\n]", str(given))
    words = [re.sub(r"[\s-]+", "_", item.strip("[]'\" ").lower()) for item in items]
    names = [name for word in words for name in re.split(r"_(?=no_)", word) if name]
    for name in names:
        if name not in CONSTRAINTS:
            raise row.error(unknown("constraint", name, CONSTRAINTS))
    return tuple(dict.fromkeys(names))


def read_result(row: Row) -> tuple[tuple[Any, ...], ...] | None:
    """A list of rows, each a list or an object; or one bare value."""
    given = row.value("expected_result")
    if given is None or given == "":
        return None
    items = given if isinstance(given, list) else [given]
    if len(items) > 1 and not all(isinstance(item, list | dict) for item in items):
        raise row.error("expected_result could be one row or one column; write [[1, 2]] or [[1], [2]]")
    if items and all(isinstance(item, dict) for item in items):
        if any(item.keys() != items[0].keys() for item in items):
            raise row.error("the objects in expected_result must all have the same keys")
        items = [[item[key] for key in items[0]] for item in items]
    rows = tuple(tuple(item) if isinstance(item, list) else (item,) for item in items)
    if len({len(r) for r in rows}) > 1 or () in rows or not all(is_value(value) for r in rows for value in r):
        raise row.error("the rows of expected_result must be equally long, and hold only numbers, text and null")
    return rows


def is_value(value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) <= 2**63
    return value is None or isinstance(value, str) or (isinstance(value, float) and not math.isnan(value))


def prompt(row: Row, question: Question, notes: str = "") -> str:
    """`notes` are about the database, and come before what the row adds."""
    evidence = row.text("evidence", required=False)
    lines = [notes, evidence and f"Hint: {evidence}", *(CONSTRAINTS[name][0] for name in question.constraints)]
    text = "".join(f"{line}\n" for line in lines if line)
    return PROMPT.format(schema=question.database.schema, notes=text, question=row.text("question"))
