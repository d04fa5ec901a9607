"""Text-to-SQL. A query earns nothing until it is right, and then more for being cheap."""

import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from minigrpo.config import Config, read_options, setting
from minigrpo.errors import UserError, read_text, say
from minigrpo.task import Answer, Example, Probes, Score, Task
from minigrpo.task.data import Row

from .builtin import generate
from .databases import Catalogue, Database
from .judging import Referee, stage_reached
from .probes import cheats, near_misses, typed_result
from .questions import COLUMNS, Question, prompt, read_question
from .sandbox import Limits, Outcome
from .syntax import extract
from .workers import Workers

MAX_TYPED_ROWS = 100  # the audit types in no longer result
LEAST_STEPS = 200  # a reference counts as taking at least these, since steps are counted in hundreds
TOLERATED = 1.5  # with `cost: relative`, a query may take this many times the reference's steps for free


@dataclass(frozen=True)
class Options(Limits):
    """What `reward:` may set."""

    design: str = setting("gated", "how the stages add up", choices=("gated", "partial", "sparse", "additive"))
    cost: str = setting("steps", "what t measures", choices=("steps", "relative", "wall"))
    column_order: bool = setting(True, "if false, the right columns may come in any order")
    notes: str | None = setting(None, "a text file about the database, for every prompt")
    tables: list[str] = setting((), "the tables that the prompt shows (default: all)")
    questions: str = setting("all", "of the built-in set; or those with a `slow` form", choices=("all", "slow"))
    steps_per_unit: int = setting(100_000, "t is SQLite's step count divided by this", least=1)
    workers: int = setting(0, "processes that run queries; 0 is one a core, up to 8", least=0)
    parser: str = setting("sql", "selects this task in an experiment file", choices=("sql",))


def reward(design: str, verdict: str, t: float, overlap: float = 0.0) -> float:
    """Out of 100. `overlap` is the share of the columns read by the query or the reference that both read."""
    if design == "partial" and verdict == "wrong":  # it runs; in steps of 5, so that a stray column changes little
        return 5.0 * int(4 * overlap)
    if design == "additive":  # 10 for syntax, 10 for constraints, 20 for running, 60 for the result
        return {"syntax": 0.0, "constraint": 10.0, "error": 20.0, "wrong": 40.0, "correct": 100.0}[verdict]
    if verdict != "correct":
        return 0.0
    if design == "sparse":
        return 100.0 * (t <= 1)
    # Normalising a group magnifies any difference, so costs that are nearly equal must tie.
    return 40.0 + round(60 / (1 + t))


class SqlTask(Task):
    text_columns = ("question",)
    other_columns = COLUMNS
    holdout_column = "db_id"
    shorter_prompts = "To show fewer tables, name those that matter: --reward tables=a,b,c"
    fp32_learning_rate = 6e-7
    recipe = {  # benchmarks/search.yaml has the trials that chose it
        "lora_rank": 32,
        "learning_rate": 4e-5,
        "schedule": "linear",
        "skip_flat_groups": True,
        "prompts_per_topic": 4,
        "answer_opening": "```sql\n",
        "stop_text": "```",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.options = o = read_options(Options, config)
        self.workers = Workers(o, o.workers)
        self.referee = Referee(self.workers, o.column_order)
        self.notes = read_text(Path(o.notes)).strip() if o.notes else ""
        self.scratch = Path(tempfile.mkdtemp(prefix="minigrpo-"))
        weakref.finalize(self, shutil.rmtree, self.scratch, ignore_errors=True)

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
        if self.config.db:
            return Catalogue(Path(self.config.db), self.scratch, self.options.tables, self.config.show_checks)
        if self.config.data or self.config.eval_data:
            raise UserError("questions of your own need --db, the database that they are about")
        return Catalogue(self.scratch, self.scratch)

    def built_in(self) -> dict[str, list[Row]]:
        if self.config.db:
            return {}
        keep_all = self.options.questions == "all"
        return {name: [row for row in rows if keep_all or "slow_query" in row] for name, rows in self.generated.items()}

    def question(self, row: Row) -> Question:
        return read_question(row, self.catalogue.find(row))

    def examples(self, rows: list[Row]) -> list[Example]:
        questions = [self.question(row) for row in rows]
        prompts = [prompt(row, question, self.notes) for row, question in zip(rows, questions, strict=True)]
        distinct = list(dict.fromkeys(questions))
        found = self.workers.steadily(lambda: self.workers.map(self.flaw, distinct, "running the references"))
        flaws = dict(zip(distinct, found, strict=True))
        both = [(row, question) for row, question in zip(rows, questions, strict=True) if question.expected]
        both = [(row, question) for row, question in both if question.reference]
        found = self.workers.steadily(lambda: self.workers.map(self.contradiction, [q for _, q in both], "checking"))
        if clashes := [f"{row.source}: {problem}" for (row, _), problem in zip(both, found, strict=True) if problem]:
            say(
                f"warning: the reference contradicts the expected_result, which decides, in {len(clashes)} of"
                f" {len(rows)} rows. The first is {clashes[0]}."
            )
        return [
            Example([{"role": "user", "content": text}], row, flaws[question], question.database.schema)
            for text, row, question in zip(prompts, rows, questions, strict=True)
        ]

    def expected(self, question: Question) -> list[Outcome]:
        """The right result on the main database, and then on each twin."""
        if question.expected is not None:
            columns = range(len(question.expected[0])) if question.ordered and question.expected else ()
            return [Outcome(rows=list(question.expected), sort_columns=list(columns), reads_table=True)]
        database = question.database
        return [self.workers.run(path, question.reference) for path in (database.path, *database.twins)]

    def contradiction(self, question: Question) -> str:
        """How the reference's result differs from the row's `expected_result`, or ""."""
        outcome = self.workers.run(question.database.path, question.reference)
        verdict, reason = stage_reached(question, self.expected(question), lambda _: outcome, self.referee)
        return "" if verdict == "correct" else reason

    def flaw(self, question: Question) -> str:
        """Why a question cannot teach, or ""."""
        main, *twins = self.expected(question)
        if error := next((outcome.error for outcome in (main, *twins) if outcome.error), ""):
            return f"the reference fails: {error}"
        if all(value is None for row in main.rows for value in row):  # it would pay any query that finds nothing
            return "the expected result is empty"
        if broken := [name for name in question.constraints if name in main.broken]:
            return f"the reference breaks its own constraint: {broken[0]}"
        return "" if main.reads_table else "the reference reads no table"

    def query_in(self, completion: str) -> str:
        opened = "```" in self.config.answer_opening  # the model need not close a fence that it did not open
        return extract(completion + "```" * (opened and completion.count("```") == 1))

    def score(self, examples: list[Example], completions: list[str]) -> list[Score]:
        return self.workers.steadily(lambda: self.score_once(examples, completions))

    def score_once(self, examples: list[Example], completions: list[str]) -> list[Score]:
        self.referee.ties.clear()
        questions = [self.question(example.row) for example in examples]
        queries = list(map(self.query_in, completions))
        asked: dict[tuple[Database, str], set[Question]] = defaultdict(set)
        for question, sql in zip(questions, queries, strict=True):
            asked[question.database, sql].add(question)
        distinct = list(set(questions))
        expected = dict(zip(distinct, self.workers.map(self.expected, distinct), strict=True))

        def judge_all(key: tuple[Database, str]) -> dict[Question, Score]:
            """Run one distinct query once on each database that it reaches, and keep only its scores."""
            database, sql = key
            outcomes = cache(lambda n: self.workers.run((database.path, *database.twins)[n], sql))
            return {q: replace(self.judge(q, expected[q], outcomes), answer=sql) for q in asked[key]}

        scores = dict(zip(asked, self.workers.map(judge_all, asked), strict=True))
        return [scores[q.database, sql][q] for q, sql in zip(questions, queries, strict=True)]

    def judge(self, question: Question, expected: list[Outcome], outcomes: Callable[[int], Outcome]) -> Score:
        if error := next((outcome.error for outcome in expected if outcome.error), ""):  # it ran when the run began
            return Score(None, "skipped", f"the reference fails: {error}")
        verdict, reason = stage_reached(question, expected, outcomes, self.referee)
        main, options = outcomes(0), self.options
        t = main.seconds if options.cost == "wall" else main.steps / options.steps_per_unit
        slowdown = main.steps / max(expected[0].steps, LEAST_STEPS)
        if options.cost == "relative" and question.expected is None:
            t = max(0.0, slowdown - TOLERATED)
        metrics = {"cost": t} if verdict == "correct" else {}
        if verdict == "correct" and question.has_slow_form:
            metrics["cheap_share"] = slowdown <= 2
        overlap = len(main.columns & expected[0].columns) / max(1, len(main.columns | expected[0].columns))
        return Score(reward(options.design, verdict, t, overlap), verdict, reason, metrics)

    def asked(self, question: str) -> Example:
        if not self.config.db or len(self.catalogue.files) > 1:
            raise UserError("a question needs --db, the one SQLite file that it is about")
        row = Row({"question": question}, "the question")
        text = prompt(row, Question(self.catalogue.find(row), (), "", None, False), self.notes)
        return Example([{"role": "user", "content": text}], row)

    def usable(self, examples: list[Example], completions: list[str]) -> list[Answer]:
        def run(job: tuple[Database, str]) -> Answer:
            outcome = self.workers.run(job[0].path, job[1])
            guess = not outcome.reads_table or len(outcome.typed) == len(outcome.names)
            if outcome.error or guess:
                return Answer(None, outcome.error or "the query does not read its result from the data", [], [])
            return Answer(job[1], "", outcome.names, outcome.rows)

        jobs = [(self.catalogue.find(e.row), self.query_in(t)) for e, t in zip(examples, completions, strict=True)]
        return self.workers.steadily(lambda: self.workers.map(run, jobs))

    def probes(self, example: Example) -> Probes:
        question = self.question(example.row)
        right = question.reference or super().probes(example).right
        return Probes(right, near_misses(right) if right else (), cheats(question.database))

    def typed_in(self, example: Example) -> str | None:
        question = self.question(example.row)
        rows = self.expected(question)[0].rows
        return typed_result(rows, question.database) if 0 < len(rows) <= MAX_TYPED_ROWS else None

    def right_answer(self, example: Example) -> str | None:
        right = self.question(example.row).reference or super().probes(example).right
        query, opening = extract(right or ""), self.config.answer_opening.strip().lower()
        is_bare = opening and query.lower().startswith(opening)  # after an opening such as SELECT, no fence can begin
        return right and (query if is_bare else f"```sql\n{query}\n```")
