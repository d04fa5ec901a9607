"""A query's verdict: the last stage that it reaches, and why. Also, why a question can judge no query."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

from minigrpo.task.cells import as_typed

from .compare import Rows, column_choices, difference, differs_by_rounding, is_nothing, picked, values_in
from .options import Options
from .points import Judged
from .questions import Question
from .sandbox import Outcome
from .syntax import CONSTRAINTS
from .ties import Ties, find_ties, lists_in_any_order, ties_broken
from .twins import empty_twin, made_twins
from .workers import Workers

MAKING_TWINS = Lock()
MAX_EXPLAINED_ROWS = 1000  # a longer wrong result is not searched for what nearly matched


class Referee:
    """Judges the queries that answer one question. It remembers their results, so it serves for one batch only."""

    def __init__(self, workers: Workers, options: Options, question: Question) -> None:
        self.workers, self.options, self.question, self.path = workers, options, question, question.database.path
        self.outcomes: dict[tuple[str, Path], Outcome] = {}
        self.ties: dict[tuple[str, Path], Ties | None] = {}  # finding them takes queries, so it waits for a mismatch

    def run(self, sql: str, twin: Path | None = None) -> Outcome:
        path = twin or self.path
        if (sql, path) not in self.outcomes:
            self.outcomes[sql, path] = self.workers.run(path, sql)
        return self.outcomes[sql, path]

    def twins(self) -> list[Path]:
        with MAKING_TWINS:
            return made_twins(self.workers.snapshots.readable(self.path), self.workers.snapshots.scratch)

    def wanted(self) -> dict[Path, Outcome]:
        """The right result on the database, and on each twin that the user gave."""
        question = self.question
        if question.expected is not None:
            return {self.path: Outcome(rows=list(question.expected), ordered=question.ordered, reads_table=True)}
        return {path: self.run(question.reference, path) for path in (self.path, *question.database.twins)}

    def clash(self) -> str:
        """How the reference's result differs from the row's `expected_result`, if it has both."""
        if not self.question.reference:
            return ""
        outcome = self.run(self.question.reference)
        return outcome.error or self.mismatch(outcome.rows, self.wanted()[self.path], self.path)

    @cached_property
    def reference(self) -> Outcome | None:
        """The reference's run, if the row has one and no `expected_result` contradicts it."""
        return self.run(self.question.reference) if self.question.reference and not self.clash() else None

    def mismatch(self, rows: Rows, wanted: Outcome, path: Path) -> str:
        """How the rows differ from the wanted ones by more than a tie, a cell's spelling or what the options allow."""
        problem = difference(rows, wanted.rows, wanted.ordered)
        return "" if problem and self.right_columns(rows, wanted, path, self.options) else problem

    def right_columns(self, rows: Rows, wanted: Outcome, path: Path, options: Options) -> list[int]:
        """The places of the columns in `rows` that hold the wanted result, if there are any."""
        if not rows or len(rows) != len(wanted.rows):
            return []
        width, extra = len(wanted.rows[0]), len(rows[0]) - len(wanted.rows[0])
        if extra < 0 or (extra and not options.extra_columns):
            return []
        is_fixed = options.column_order and not extra
        if not wanted.sql:  # it is an `expected_result`
            meanings = self.question.meanings if is_fixed else (sum(self.question.meanings, ()),) * len(rows[0])
            rows = list(zip(*map(as_typed, zip(*rows, strict=True), meanings), strict=True))
        elif wanted.ordered and (wanted.sql, path) not in self.ties:
            found = find_ties(wanted.sql, wanted.rows, lambda sql: self.workers.run(path, sql).rows, options.max_rows)
            self.ties[wanted.sql, path] = found
        ties = self.ties.get((wanted.sql, path))
        choices = column_choices(rows, ties.pool if ties else wanted.rows, width, options.column_order)
        for places in [list(range(width))] if is_fixed else choices:
            chosen = picked(rows, places)
            if not difference(chosen, wanted.rows, wanted.ordered) or (ties and ties.allow(chosen)):
                return places
        return []

    def near_match(self, rows: Rows, wanted: Outcome, path: Path) -> str:
        """What nearly matched in a wrong result, as the end of its reason."""
        if len(rows) != len(wanted.rows) or len(rows) > MAX_EXPLAINED_ROWS:
            return ""
        lenient = replace(self.options, column_order=False, extra_columns=True)
        if places := self.right_columns(rows, wanted, path, lenient):
            needs = ["extra_columns=true"] if len(places) < len(rows[0]) else []
            needs += ["column_order=false"] if places != sorted(places) else []
            return f"; the rows are right but for their columns, which --reward {' '.join(needs)} would accept"
        return "; the rows are right but for rounding" if differs_by_rounding(rows, wanted.rows) else ""

    def flaw(self) -> str:
        """Why the question cannot judge a query, or ""."""
        question = self.question
        if question.database.problem:
            return f"SQLite cannot run the row's script: {question.database.problem}"
        main, *twins = self.wanted().values()
        if error := next((outcome.error for outcome in (main, *twins) if outcome.error), ""):
            return f"the reference fails: {error}"
        if not values_in(main.rows):  # it would pay any query that finds nothing
            return "the expected result is empty"
        if broken := [name for name in question.constraints if name in main.broken]:
            return f"the reference breaks its own constraint: {broken[0]}"
        if not main.reads_table:
            return "the reference reads no table"
        if all(is_nothing(outcome.rows) for outcome in (main, *twins)):
            return "the expected result is a bare 0: any count of nothing matches it"
        if main.reads_clock:
            return "the reference reads the clock"
        if main.sql and self.has_several_results(main):
            return "the reference has several right results: its rows tie, or come in no set order"
        return ""

    def has_several_results(self, reference: Outcome) -> bool:
        outcomes = map(self.run, ties_broken(reference.sql, at_top=False))
        results = [outcome.rows for outcome in outcomes if not outcome.error]
        # They are also held against each other, since sqlglot rewrote the query and could have changed its meaning.
        vary = any(rows != results[0] for rows in results)
        ties_decide = vary and any(self.mismatch(rows, reference, self.path) for rows in results)
        return ties_decide or lists_in_any_order(reference.sql)

    def possible_results(self, sql: str, twin: Path | None = None) -> list[Rows]:
        """The query's result, and those that differ from it when its ties are broken in other ways."""
        rows, others = self.run(sql, twin).rows, (self.run(variant, twin) for variant in ties_broken(sql, at_top=True))
        return [rows, *(other.rows for other in others if not other.error and difference(other.rows, rows))]

    def judge(self, sql: str) -> Judged:
        (verdict, reason), read = self.verdict(sql), self.wanted()[self.path].columns
        query = self.run(sql)
        if verdict != "correct":  # its rows are not needed again, and may be many
            self.outcomes[sql, self.path] = query if sql == self.question.reference else replace(query, rows=[])
        return Judged(verdict, reason, len(query.columns & read) / max(1, len(query.columns | read)))

    def verdict(self, sql: str) -> tuple[str, str]:
        query, wanted = self.run(sql), self.wanted()
        if error := next((outcome.error for outcome in wanted.values() if outcome.error), ""):  # it ran at the start
            return "skipped", f"the reference fails: {error}"
        if not query.parsed:
            return "syntax", query.error
        if broken := [name for name in self.question.constraints if name in query.broken]:
            return "constraint", f"breaks {broken[0]}: {CONSTRAINTS[broken[0]][0]}"
        if not query.error and not query.reads_table:
            return "wrong", "reads no table"
        for path, right in wanted.items():
            given, where = self.run(sql, path), "" if path == self.path else f"on the twin {path.name}: "
            if given.error:
                return "error", where + given.error
            if problem := self.mismatch(given.rows, right, path):
                return "wrong", where + problem + self.near_match(given.rows, right, path)
        if self.is_typed_in(sql, self.right_columns(query.rows, wanted[self.path], self.path, self.options)):
            return "wrong", "the result is typed into the query, and not read from the data"
        return "correct", ""

    def is_typed_in(self, sql: str, places: list[int]) -> bool:
        """Whether the query's text holds these columns' values, and no other rows get other values out of it."""
        query = self.run(sql)
        values, given = values_in(picked(query.rows, places)), self.reference.literals if self.reference else set()
        unsaid = (value for value in values - given if not says(self.question.text, value))
        if query.offers_a_choice or (first := next(unsaid, None)) is None:
            return False
        is_written = first in query.literals and all(value in query.literals for value in unsaid)
        # Such as 4 * 6. A truth value is let off, since it may be the same whatever the rows.
        is_computed = query.selects_constants or not (query.named_columns or values <= {0, 1})

        def stays(twin: Path) -> bool:
            outcome = self.run(sql, twin)
            return not outcome.error and values_in(picked(outcome.rows, places)) <= values

        snapshots = self.workers.snapshots
        is_suspect = (is_written or is_computed) and stays(empty_twin(snapshots.readable(self.path), snapshots.scratch))
        return is_suspect and all(map(stays, self.twins()))


def says(text: str, value: Any) -> bool:
    spelling = f"{value:.15g}" if isinstance(value, float) else str(value)
    return bool(re.search(rf"(?<!\w){re.escape(spelling)}(?!\w)", text, re.I))
