"""A data row -> the question that it asks, the prompt for it, and what counts as right."""

import re
from dataclasses import dataclass
from typing import Any

from minigrpo.config import unknown
from minigrpo.task.cells import Meanings, read_table
from minigrpo.task.data import Row

from .databases import Database
from .syntax import CONSTRAINTS

COLUMNS = ("query", "SQL", "expected_result", "ordered", "db_id", "constraints", "evidence", "slow_query")

# Of four wordings, the one that gave the untrained model most of 128 training rows.
PROMPT = """Translate the question into a SQLite query for this database.

```sql
{schema}
```

{text}

Reply with the query in one ```sql block."""


@dataclass(frozen=True)
class Question:
    database: Database
    text: str  # all that the prompt says beside the schema
    constraints: tuple[str, ...] = ()
    reference: str = ""  # "" when the row gives only its result
    expected: tuple[tuple[Any, ...], ...] | None = None  # when given, it decides
    ordered: bool = False
    has_slow_form: bool = False  # an obvious right query costs far more than the reference
    meanings: tuple[Meanings, ...] = ()  # for each column of `expected`

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": PROMPT.format(schema=self.database.schema, text=self.text)}]


def read_question(row: Row, database: Database, notes: str) -> Question:
    expected, meanings = read_table(row, "expected_result")
    reference = row.text("query", "SQL", required=False)
    if expected is None and not reference:
        raise row.error("the row needs a reference `query` or an `expected_result`")
    ordered = str(row.get("ordered") or "false").strip().lower()
    if ordered not in ("true", "yes", "1", "false", "no", "0"):
        raise row.error(f"ordered must be true or false, not {row['ordered']!r}")
    has_slow_form = bool(row.get("slow_query")) and expected is None
    is_ordered = ordered in ("true", "yes", "1")
    text, constraints = wording(row, notes), read_constraints(row)
    return Question(database, text, constraints, reference, expected, is_ordered, has_slow_form, meanings)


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


def wording(row: Row, notes: str) -> str:
    """`notes` are about the database, and come before what the row adds."""
    evidence = row.text("evidence", required=False)
    lines = [notes, evidence and f"Hint: {evidence}", *(CONSTRAINTS[name][0] for name in read_constraints(row))]
    return "\n".join([*filter(None, lines), f"Question: {row.text('question', 'sql_prompt')}"])
