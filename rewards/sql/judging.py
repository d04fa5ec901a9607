"""A query's verdict: the last stage that it reaches, and why."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .compare import Rows, column_orders, difference
from .questions import Question
from .sandbox import Outcome
from .syntax import CONSTRAINTS
from .ties import Ties, find_ties
from .workers import Workers


@dataclass
class Referee:
    """Looks again at a result that differs from the reference's. Finding ties takes queries, so it waits until then."""

    workers: Workers
    column_order: bool
    ties: dict[tuple[Path, str], Ties | None] = field(default_factory=dict)  # by database and reference

    def also_right(self, question: Question, path: Path, rows: Rows, wanted: Outcome) -> bool:
        """Whether a result differs from the wanted one only by a tie, a cell's type or, if allowed, column order."""
        if len(rows) != len(wanted.rows) or len(rows[0]) != len(wanted.rows[0]):
            return False
        if any(rows == [(reading,)] for reading in question.readings):
            return True
        key, workers = (path, question.reference), self.workers
        if question.expected is None and wanted.sort_columns and key not in self.ties:
            most = workers.limits.max_rows
            self.ties[key] = find_ties(question.reference, wanted.rows, lambda sql: workers.run(path, sql).rows, most)
        ties = self.ties.get(key) if question.expected is None else None
        for arranged in [rows] if self.column_order else column_orders(rows, ties.pool if ties else wanted.rows):
            if not difference(arranged, wanted.rows, wanted.sort_columns) or (ties and ties.allow(arranged)):
                return True
        return False


def is_typed_in(outcome: Outcome, wanted: Outcome, reference: str) -> bool:
    """Whether a right result is typed into its query, where the reference reads it from the data.

    Beside a column that is read, a typed one may be a label. It passes if the reference names its values too.
    """

    def is_named(value: Any) -> bool:
        return value in wanted.literals or bool(re.search(rf"(?<!\w){re.escape(str(value))}(?!\w)", reference, re.I))

    columns = [set(column) - {None} for column in zip(*outcome.rows, strict=True)]
    # A column may be read, and yet hold only what the query itself says, as in WHERE name = 'the answer'.
    if reference and any(some and some <= outcome.literals and not any(map(is_named, some)) for some in columns):
        return True
    if len(outcome.typed) <= len(wanted.typed):
        return False
    labels = not reference or all(is_named(value) for place in outcome.typed for value in columns[place])
    return len(outcome.typed) == len(columns) or not labels


def stage_reached(
    question: Question, expected: list[Outcome], outcomes: Callable[[int], Outcome], referee: Referee
) -> tuple[str, str]:
    """The verdict and its reason. `outcomes(n)` is the query's outcome on the database of `expected[n]`."""
    main, paths = outcomes(0), (question.database.path, *question.database.twins)
    if not main.parsed:
        return "syntax", main.error
    if broken := [name for name in question.constraints if name in main.broken]:
        return "constraint", f"breaks {broken[0]}: {CONSTRAINTS[broken[0]][0]}"
    if not main.error and not main.reads_table:
        return "wrong", "reads no table"
    for n, wanted in enumerate(expected):
        where, rows = f"on the twin {paths[n].name}: " if n else "", outcomes(n).rows
        if outcomes(n).error:
            return "error", where + outcomes(n).error
        problem = difference(rows, wanted.rows, wanted.sort_columns)
        if problem and not referee.also_right(question, paths[n], rows, wanted):
            return "wrong", where + problem
    reference = expected[0]
    if main.typed and question.reference and question.expected is not None:  # so it has not run yet
        reference = referee.workers.run(paths[0], question.reference)
    if is_typed_in(main, reference, question.reference):
        return "wrong", "the result is typed into the query, and not read from the data"
    return "correct", f"the expected result, in about {main.steps} steps"
