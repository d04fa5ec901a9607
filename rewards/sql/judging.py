"""A query's verdict: the last stage that it reaches, and why. Also, why a question can judge no query.

Twins are made where the user gave none, or the reference stays put on those, or a query takes under half its steps.
A query that gives the same result on all of them, while the reference moves, is wrong, unless that result is 0, 1, 100
or one of several labels.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from minigrpo.task.cells import as_typed

from .compare import Rows, column_orders, difference, is_within
from .points import Judged
from .questions import Question
from .sandbox import Outcome
from .syntax import CONSTRAINTS
from .ties import Ties, find_ties, inner_ties_broken, lists_in_any_order
from .twins import made_twins
from .workers import Workers

Run = Callable[[Path], Outcome]  # one query, on any database


@dataclass
class Referee:
    workers: Workers
    column_order: bool
    # By database and reference. Finding ties takes queries, so it waits until a result differs.
    outcomes: dict[tuple[Path, str], Outcome] = field(default_factory=dict)
    ties: dict[tuple[Path, str], Ties | None] = field(default_factory=dict)

    def wanted(self, question: Question, path: Path) -> Outcome:
        if question.expected is not None:
            return Outcome(rows=list(question.expected), ordered=question.ordered, reads_table=True)
        if (path, question.reference) not in self.outcomes:
            self.outcomes[path, question.reference] = self.workers.run(path, question.reference)
        return self.outcomes[path, question.reference]

    def reference(self, question: Question) -> Outcome | None:
        """The reference's run, if the row has one and no `expected_result` contradicts it."""
        if not question.reference:
            return None
        path = question.database.path
        outcome = self.wanted(replace(question, expected=None), path)
        return None if outcome.error or self.problem(question, path, outcome.rows) else outcome

    def prepare(self, question: Question) -> None:
        """Run the reference wherever every right query will need it, or each thread would."""
        self.reference(question)
        is_lone = question.expected is None and not question.database.twins
        for path in (*question.paths, *(self.twins(question.database.path) if is_lone else ())):
            self.wanted(question, path)

    def problem(self, question: Question, path: Path, rows: Rows) -> str:
        """How the rows differ from the wanted ones by more than a tie, a cell's spelling or an allowed column order."""
        wanted, key = self.wanted(question, path), (path, question.reference)
        problem = difference(rows, wanted.rows, wanted.ordered)
        if not problem or len(rows) != len(wanted.rows) or len(rows[0]) != len(wanted.rows[0]):
            return problem
        if meanings := question.meanings:
            meanings = meanings if self.column_order else (sum(meanings, ()),) * len(meanings)
            rows = list(zip(*map(as_typed, zip(*rows, strict=True), meanings), strict=True))
        elif wanted.ordered and key not in self.ties:
            run, most = self.workers.run, self.workers.limits.max_rows
            self.ties[key] = find_ties(question.reference, wanted.rows, lambda sql: run(path, sql).rows, most)
        ties = None if meanings else self.ties.get(key)
        for arranged in [rows] if self.column_order else column_orders(rows, ties.pool if ties else wanted.rows):
            if not difference(arranged, wanted.rows, wanted.ordered) or (ties and ties.allow(arranged)):
                return ""
        return problem

    def flaw(self, question: Question) -> str:
        """Why a question cannot judge a query, or ""."""
        if question.database.problem:
            return f"SQLite cannot run the row's script: {question.database.problem}"
        main, *twins = (self.wanted(question, path) for path in question.paths)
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
        if question.expected is None and self.has_several_results(question):
            return "the reference has several right results: its rows tie, or come in no set order"
        return ""

    def has_several_results(self, question: Question) -> bool:
        path = question.database.path
        outcomes = (self.workers.run(path, sql) for sql in inner_ties_broken(question.reference))
        results = [outcome.rows for outcome in outcomes if not outcome.error]
        # They are also held against each other, since sqlglot rewrote the query and could have changed its meaning.
        vary = any(rows != results[0] for rows in results)
        ties_decide = vary and any(self.problem(question, path, rows) for rows in results)
        return ties_decide or lists_in_any_order(question.reference)

    def judge(self, question: Question, sql: str) -> Judged:
        wanted, *others = (self.wanted(question, path) for path in question.paths)
        if error := next((outcome.error for outcome in (wanted, *others) if outcome.error), ""):  # it ran at the start
            return Judged("skipped", f"the reference fails: {error}", Outcome(), None)
        run = cache(lambda path: self.workers.run(path, sql))  # once on each database that it reaches
        verdict, reason = self.verdict(question, run)
        main = run(question.database.path)
        overlap = len(main.columns & wanted.columns) / max(1, len(main.columns | wanted.columns))
        return Judged(verdict, reason, replace(main, rows=[]), self.reference(question), overlap)

    def verdict(self, question: Question, run: Run) -> tuple[str, str]:
        """The verdict and its reason. A `correct` query has one only if it seems right by luck."""
        main = run(question.database.path)
        if not main.parsed:
            return "syntax", main.error
        if broken := [name for name in question.constraints if name in main.broken]:
            return "constraint", f"breaks {broken[0]}: {CONSTRAINTS[broken[0]][0]}"
        if not main.error and not main.reads_table:
            return "wrong", "reads no table"
        for path in question.paths:
            where = f"on the twin {path.name}: " if path in question.database.twins else ""
            if run(path).error:
                return "error", where + run(path).error
            if problem := self.problem(question, path, run(path).rows):
                return "wrong", where + problem
        by_reference = replace(question, expected=None, meanings=())
        if question.reference and question.expected is not None:
            agrees = self.reference(question) and not self.problem(by_reference, question.database.path, main.rows)
            question = by_reference if agrees else replace(question, reference="")
        if self.is_typed_in(question, run):
            return "wrong", "the result is typed into the query, and not read from the data"
        return "correct", self.doubt(question, run) if question.reference and self.needs_twins(question, run) else ""

    def doubt(self, question: Question, run: Run) -> str:
        """Why a query with the reference's result seems to have it by luck or from memory, or ""."""
        main, known = run(question.database.path), f"{question.text} {question.reference} {question.database.schema}"
        values, wanted = values_in(main.rows), self.wanted(question, question.database.path)
        if values <= main.spelt_out and wanted.offers_a_choice and not main.offers_a_choice:
            return "it names the winner, where the reference lets the data choose"
        for value in sorted(main.spelt_out, key=str):
            if not says(known, value) and (value in values or re.search(r"^[^\W\d]|[^\W\d]{2}", str(value))):
                return f"it spells {value!a:.40}, which neither the prompt nor the reference does"
        return "on other rows it differs from the reference" if self.strays(question, run) else ""

    def needs_twins(self, question: Question, run: Run) -> bool:
        """Those that the user gave are enough if the result moves on them, and the query is not suspiciously cheap."""
        main, *others = (self.wanted(question, path) for path in question.paths)
        is_cheap = 2 * run(question.database.path).steps < main.steps
        return is_cheap or not any(difference(other.rows, main.rows) for other in others)

    def movement(self, question: Question, query: Outcome) -> int:
        """How far a right query's result follows the rows: 2 for each twin that changes it, or 1 if it vanishes."""
        main = self.workers.run(question.database.path, query.sql).rows
        elsewhere = (self.workers.run(twin, query.sql) for twin in self.twins(question.database.path))
        moved = [outcome.rows for outcome in elsewhere if not outcome.error and difference(outcome.rows, main)]
        return sum(1 if is_nothing(rows) else 2 for rows in moved)

    def twins(self, path: Path) -> list[Path]:
        return made_twins(self.workers.snapshots.readable(path), self.workers.snapshots.scratch)

    def is_typed_in(self, question: Question, run: Run) -> bool:
        """Whether no other rows could get another result out of the query. In doubt it is not."""
        path = question.database.path
        main, values = run(path), values_in(run(path).rows)
        given = self.wanted(question, path).spelt_out if question.reference else set()
        new = (value for value in sorted(values, key=str) if value not in given and not says(question.text, value))

        def elsewhere() -> Iterator[set[Any]]:  # the made-up rows come first, since they move most queries
            return ({o.error} if o.error else values_in(o.rows) for o in map(run, reversed(self.twins(path))))

        if main.offers_a_choice:
            return False
        first = next(new, None)
        if first in main.spelt_out and all(value in main.spelt_out for value in new):
            return all(others <= values for others in elsewhere())
        if values <= {0, 1, 100} or not self.needs_twins(question, run):  # a truth value or a full share may never move
            return False
        is_built = first is not None and (says(main.sql, first) or not main.named_columns)
        is_suspect = self.strays(question, run) if question.reference else is_built
        return is_suspect and all(others == values for others in elsewhere())

    def strays(self, question: Question, run: Run) -> bool:
        """Whether the query differs from the reference on a made twin."""
        path = question.database.path
        main, twins = self.wanted(question, path), self.twins(path)
        thinned = (self.wanted(question, twin).rows for twin in twins[:-2])
        moves = any(not is_nothing(rows) and difference(rows, main.rows) for rows in thinned)
        # Made-up rows break what honest queries may rely on. They judge where the others show nothing, and a query
        # that does without a column which the reference needs.
        for twin in twins if not moves or run(path).named_columns < main.named_columns else twins[:-1]:
            wanted, rows = self.wanted(question, twin), run(twin).rows
            if wanted.error or (is_nothing(wanted.rows) and is_nothing(rows)):
                continue
            fewer, more = sorted((rows, wanted.rows), key=len)
            # One query may take the first row, and the other all that tie for first.
            is_tie = len(main.rows) == len(fewer) == 1 and is_within(fewer, more)
            if not is_tie and self.problem(question, twin, rows):
                return True
        return False


def says(text: str, value: Any) -> bool:
    spelling = f"{value:.15g}" if isinstance(value, float) else str(value)
    return bool(re.search(rf"(?<!\w){re.escape(spelling)}(?!\w)", text, re.I))


def values_in(rows: Rows) -> set[Any]:
    return {value.casefold() if isinstance(value, str) else value for row in rows for value in row} - {None}


def is_nothing(rows: Rows) -> bool:
    """Whether it is what any query gives that finds no row."""
    return len(rows) < 2 and values_in(rows) <= {0}
