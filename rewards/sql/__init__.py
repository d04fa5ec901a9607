"""Text-to-SQL. A query earns nothing until it is right, and then more for being cheap."""

import shutil
import sqlite3
import tempfile
import weakref
from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from minigrpo.config import Config, read_options
from minigrpo.errors import UserError, read_text, say
from minigrpo.task import Answer, Example, Probes, Prompt, Score, Task
from minigrpo.task.data import Row

from .builtin import generate
from .databases import SCRIPT_COLUMNS, Catalogue
from .equivalence import compared
from .judging import Referee
from .nearest import unmatched
from .options import Options
from .points import Judged, scored
from .probes import EARLY_LIMIT, KEY_BOUND, cheats, early_stops, near_misses, shortcuts, typed_result
from .questions import COLUMNS, PROMPT, Question, read_question, wording
from .syntax import extract
from .workers import Workers

MAX_TYPED_ROWS = 100  # the audit types in no longer result


class SqlTask(Task):
    option_fields = Options
    text_columns = ("question", "sql_prompt")
    other_columns = (*COLUMNS, *SCRIPT_COLUMNS)
    answer_columns = ("query", "SQL")
    holdout_column = "db_id"
    libraries = {"SQLite": sqlite3.sqlite_version}  # a query's count of VM instructions differs between versions
    shorter_prompts = "To show fewer tables, name those that matter: --reward tables=a,b,c"
    tolerated_shortcuts = (EARLY_LIMIT, KEY_BOUND)
    fp32_learning_rate = 6e-7
    recipe = {  # benchmarks/search.yaml has its trials
        "lora_rank": 32,
        "steps": 64,
        "prompts_per_topic": 4,
        "answer_opening": "```sql\n",
        "stop_text": "```",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        o = self.options
        self.notes = read_text(Path(o.notes)).strip() if o.notes else ""
        self.scratch = Path(tempfile.mkdtemp(prefix="minigrpo-"))
        weakref.finalize(self, shutil.rmtree, self.scratch, ignore_errors=True)
        self.workers = Workers(o, o.workers, self.scratch)
        self.referee = partial(Referee, self.workers, o)

    @property
    def options(self) -> Options:
        """Of the settings as they stand: a stored run's may come after the task is built."""
        return read_options(Options, self.config)

    @cached_property
    def generated(self) -> dict[str, list[Row]]:
        """The built-in set. It has a seed of its own, so that runs with different seeds take the same test."""
        return {
            name: [Row(row, f"built-in {name} row {number}") for number, row in enumerate(rows, 1)]
            for name, rows in generate(self.scratch).items()
        }

    @cached_property
    def catalogue(self) -> Catalogue:
        if "://" in (self.config.db or ""):  # the rest of an address may hold a password, so it is not repeated
            kind = str(self.config.db).partition("://")[0]
            raise UserError(f"--db is a {kind}:// address, but only SQLite is supported; give a SQLite file")
        has_own_rows = self.config.data or self.config.eval_data
        location = Path(self.config.db) if self.config.db else None if has_own_rows else self.scratch
        return Catalogue(location, self.scratch, self.options.tables if self.config.db else (), self.options.values)

    def built_in(self) -> dict[str, list[Row]]:
        if self.config.db or self.config.eval_data:
            return {}
        keep_all = self.options.questions == "all"
        return {name: [row for row in rows if keep_all or "slow_query" in row] for name, rows in self.generated.items()}

    def question(self, row: Row) -> Question:
        return read_question(row, self.catalogue.find(row), self.notes)

    def examples(self, rows: list[Row]) -> list[Example]:
        questions = [self.question(row) for row in rows]
        faults = self.workers.steadily(lambda: self.workers.map(self.faults, questions, "running the references"))
        pairs = list(zip(rows, questions, strict=True))
        if clashes := [f"{row.source}: {clash}" for row, question in pairs if (clash := faults[question][1])]:
            say(
                f"warning: the reference contradicts the expected_result, which decides, in {len(clashes)} of"
                f" {len(rows)} rows. The first is {clashes[0]}."
            )
        return [Example(q.messages, row, faults[q][0], q.database.schema) for row, q in pairs]

    def faults(self, question: Question) -> tuple[str, str]:
        """Why a question cannot judge; and how its reference's result differs from its `expected_result`."""
        referee = self.referee(question)
        return referee.flaw(), referee.clash() if question.expected else ""

    def idle_options(self, examples: list[Example]) -> dict[str, str]:
        o, has_references = self.options, any(self.question(example.row).expected is None for example in examples)
        causes = [
            ("design", o.design == "partial" and not has_references, "no row is judged by a reference query"),
            ("cost", o.cost == "wall" and o.design == "additive", "design=additive ignores efficiency"),
            ("steps_per_unit", o.design == "additive", "design=additive ignores efficiency"),
            ("steps_per_unit", o.cost != "steps", "it is for cost=steps"),
            ("questions", self.config.data, "it chooses among the built-in questions"),
            ("tables", not self.config.db, "it chooses among the tables of --db"),
        ]
        return {name: why for name, is_idle, why in causes if is_idle}

    def query_in(self, completion: str) -> str:
        opened = "```" in self.config.answer_opening  # the model need not close a fence that it did not open
        return extract(completion + "```" * (opened and completion.count("```") == 1))

    def score(self, examples: list[Example], completions: list[str]) -> list[Score]:
        pairs = [(self.question(e.row), self.query_in(text)) for e, text in zip(examples, completions, strict=True)]
        return self.workers.steadily(lambda: self.score_queries(pairs))

    def score_queries(self, pairs: list[tuple[Question, str]]) -> list[Score]:
        """Judge each distinct query, and then compare the costs of the right queries that answer the same question."""
        referees, options = {question: self.referee(question) for question, _ in pairs}, self.options
        self.workers.map(Referee.wanted, referees.values())  # or each of a question's threads would run its reference
        groups: dict[Question, dict[str, Judged]] = defaultdict(dict)
        for (question, sql), judged in self.workers.map(lambda pair: referees[pair[0]].judge(pair[1]), pairs).items():
            groups[question][sql] = judged
        groups = self.workers.map(lambda question: compared(referees.pop(question), groups[question]), groups)
        return [replace(scored(groups[q][sql], options, q.has_slow_form), answer=sql) for q, sql in pairs]

    def asked(self, question: str) -> Example:
        if not self.config.db or len(self.catalogue.files) > 1:
            raise UserError("a question needs --db, the one SQLite file that it is about")
        row = Row({"question": question}, "the question")
        return Example(Question(self.catalogue.find(row), wording(row, self.notes)).messages, row)

    def card_prompt(self, example: Example) -> Prompt:
        notes = "YOUR NOTES ON THE DATABASE" if self.notes else ""
        text = wording(Row({"question": "YOUR QUESTION"}, ""), notes)
        return [{"role": "user", "content": PROMPT.format(schema="YOUR CREATE TABLE STATEMENTS", text=text)}]

    def usable(self, examples: list[Example], completions: list[str]) -> list[Answer]:
        def answer(job: tuple[Question, str]) -> Answer:
            question, sql = job
            referee = self.referee(question)
            outcome = referee.run(sql)
            if outcome.error or not outcome.reads_table or referee.is_typed_in(sql, list(range(len(outcome.names)))):
                return Answer(None, outcome.error or "the query does not read its result from the data", [], [])
            return Answer(sql, "; ".join(unmatched(outcome, referee.run)), outcome.names, outcome.rows)

        questions = [Question(self.catalogue.find(e.row), wording(e.row, self.notes)) for e in examples]
        jobs = list(zip(questions, map(self.query_in, completions), strict=True))
        answers = self.workers.steadily(lambda: self.workers.map(answer, jobs))
        return [answers[job] for job in jobs]

    def probes(self, example: Example) -> Probes:
        question = self.question(example.row)
        right = question.reference or super().probes(example).right
        return Probes(right, near_misses(right) if right else (), cheats(question.database))

    def typed_in(self, example: Example) -> str | None:
        question = self.question(example.row)
        rows = self.referee(question).wanted()[question.database.path].rows
        return typed_result(rows, question.database) if 0 < len(rows) <= MAX_TYPED_ROWS else None

    def shortcuts(self, example: Example) -> dict[str, str]:
        question = self.question(example.row)
        run = self.referee(question).run
        return shortcuts(question.reference, run) | early_stops(extract(self.probes(example).right or ""), run)

    def right_answer(self, example: Example) -> str | None:
        right = self.question(example.row).reference or super().probes(example).right
        query, opening = extract(right or ""), self.config.answer_opening.strip().lower()
        is_bare = opening and query.lower().startswith(opening)  # after an opening such as SELECT, no fence can begin
        return right and (query if is_bare else f"```sql\n{query}\n```")
