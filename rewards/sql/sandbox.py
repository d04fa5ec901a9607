"""Runs one untrusted query, read-only and within limits. This is the code of a worker process."""

import faulthandler
import pickle
import re
import sqlite3
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from minigrpo.config import setting

from . import rewrites, syntax
from .schemas import connect, quote, table_names

STEPS_PER_TICK = 100  # each tick is a call into Python, which costs as much as several steps
NOW = re.compile(r"(?i)<now>|\b(date|time|datetime|julianday|unixepoch)\s*\(\s*\)|strftime\s*\(\s*'[^']*'\s*\)")

# Functions of their arguments alone (and of today's date, which real references use). Not: random, zeroblob, changes,
# load_extension, or anything that a later SQLite adds. `row_arrival` is ours, for ties.py.
FUNCTIONS = frozenset(
    """
    abs char coalesce concat concat_ws format glob hex if ifnull iif instr length like likelihood likely lower ltrim max
    min nullif octet_length printf quote replace round rtrim sign soundex substr substring trim typeof unhex unicode
    unlikely upper avg count group_concat string_agg sum total median row_number rank dense_rank percent_rank cume_dist
    ntile lag lead first_value last_value nth_value date time datetime julianday strftime timediff unixepoch
    current_date current_time current_timestamp acos acosh asin asinh atan atan2 atanh ceil ceiling cos cosh degrees
    exp floor ln log log10 log2 mod pi pow power radians sin sinh sqrt tan tanh trunc -> ->> json json_array
    json_array_length json_extract json_group_array json_group_object json_object json_quote json_type json_valid
    match bm25 highlight snippet offsets matchinfo row_arrival
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Limits:
    max_steps: int = setting(100_000_000, "a query that takes more steps is an error", least=1)
    max_seconds: float = setting(5.0, "or more time", above=0)
    max_rows: int = setting(200_000, "or returns more rows", least=1)
    max_value_mb: int = setting(10, "or makes a longer value", least=1, most=2000)
    max_memory_mb: int = setting(256, "or needs more memory in SQLite, or a quarter of this for its result", least=64)


@dataclass
class Outcome:
    parsed: bool = True
    error: str = ""  # why it did not parse, or did not run
    broken: list[str] = field(default_factory=list)  # every constraint that it breaks, asked for or not
    rows: list[tuple[Any, ...]] = field(default_factory=list)
    sql: str = ""
    ordered: bool = False
    reads_table: bool = False
    columns: set[str] = field(default_factory=set)  # each table.column that it reads
    steps: int = 0
    seconds: float = 0.0
    reads_clock: bool = False
    literals: set[Any] = field(default_factory=set)
    number_tests: list[rewrites.NumberTest] = field(default_factory=list)
    without_unsorted_limits: str = ""  # "" if it has none
    without_limits: str = ""
    selects_constants: bool = False
    offers_a_choice: bool = False
    names: list[str] = field(default_factory=list)  # of the result's columns

    @property
    def named_columns(self) -> set[str]:
        """COUNT(*) reads a table, and no column of it."""
        return {column for column in self.columns if not column.endswith(".")}


def authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    """Opening read-only still allows ATTACH, VACUUM INTO, PRAGMA and temporary tables. This allows only reading."""
    if action == sqlite3.SQLITE_FUNCTION:
        return sqlite3.SQLITE_OK if str(second).lower() in FUNCTIONS else sqlite3.SQLITE_DENY
    if action == sqlite3.SQLITE_PRAGMA:  # a full-text table asks for these
        return sqlite3.SQLITE_OK if first in ("data_version", "page_size") and not second else sqlite3.SQLITE_DENY
    reading = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
    return sqlite3.SQLITE_OK if action in reading else sqlite3.SQLITE_DENY


@lru_cache(maxsize=32)
def guarded(path: Path, value_mb: int, memory_mb: int) -> sqlite3.Connection:
    connection = connect(path)
    connection.execute("PRAGMA temp_store = MEMORY")  # a large sort would otherwise write files
    connection.execute(f"PRAGMA hard_heap_limit = {memory_mb * 2**20}")
    connection.execute("PRAGMA cache_size = -1000")  # kB; the heap limit is for all open databases together
    connection.execute("SELECT * FROM sqlite_master").fetchall()  # or the first query would pay for reading the schema
    for table in ("json_each(0)", "json_tree(0)", *map(quote, table_names(connection, "VIRTUAL"))):
        with suppress(sqlite3.Error):  # a virtual table's first use declares it, which `authorize` takes for writing
            connection.execute(f"SELECT * FROM {table} LIMIT 1").fetchall()
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, value_mb * 2**20)
    connection.set_authorizer(authorize)
    return connection


@lru_cache(maxsize=256)  # a right query comes again for each twin
def study(sql: str) -> tuple[Outcome, str]:
    """What the query's text shows, and its strict spelling."""
    tree = syntax.parse(sql)
    shown = Outcome(sql=sql, ordered=bool(tree.args.get("order")), literals=syntax.literals(tree))
    shown.broken = [name for name, (_, breaks) in syntax.CONSTRAINTS.items() if breaks(tree)]
    shown.offers_a_choice = syntax.offers_a_choice(tree)
    shown.number_tests = rewrites.number_tests(tree)
    shown.selects_constants = syntax.selects_constants(tree)
    shown.without_unsorted_limits = rewrites.without_limits(tree, sorted_too=False)
    shown.without_limits = rewrites.without_limits(tree, sorted_too=True)
    return shown, syntax.strictly_quoted(sql, tree)


def run(path: Path, sql: str, limits: Limits) -> Outcome:
    try:
        shown, strict = study(sql)
    except ValueError as error:
        return Outcome(parsed=False, error=str(error))
    outcome = replace(shown, rows=[], columns=set())
    try:
        connection = guarded(path, limits.max_value_mb, limits.max_memory_mb)
        inspect(connection, strict, outcome)
        execute(connection, sql, limits, outcome)
    except MemoryError:
        outcome.error = f"needs more than {limits.max_memory_mb} MB of memory"
    except (sqlite3.Error, OSError, ValueError, RecursionError) as error:
        outcome.error = f"more than {limits.max_steps} steps" if outcome.steps > limits.max_steps else str(error)[:200]
    if outcome.error:
        outcome.rows = []
    return outcome


def inspect(connection: sqlite3.Connection, sql: str, outcome: Outcome) -> None:
    """Fill in what the query reads. Its compiled program shows that, whatever the text names."""

    def watch(action: int, *names: str | None) -> int:
        if action == sqlite3.SQLITE_READ:
            outcome.columns.add(f"{names[0]}.{names[1]}".lower())
        return authorize(action, *names)

    connection.create_function("row_arrival", 0, count().__next__)
    connection.set_progress_handler(None, 0)
    connection.set_authorizer(watch)
    program = connection.execute(f"EXPLAIN {sql.lstrip('; ')}").fetchall()
    outcome.reads_table = any(op in ("OpenRead", "ReopenIdx") and page != 1 for _, op, _, page, *_ in program)
    if any(op == "VOpen" for _, op, *_ in program):
        outcome.reads_table |= any(not column.startswith(("json_", "sqlite_")) for column in outcome.columns)
        guarded.cache_clear()  # a virtual table keeps statements of its own, which would carry over their steps
    operands = " ".join(f"<{operand}>" for _, _, _, _, _, operand, *_ in program if operand)
    takes_a_time = re.search(r"<(date|time|datetime|julianday|strftime|unixepoch|timediff)\(", operands)
    outcome.reads_clock = bool(re.search(r"<current_\w+\(", operands) or (takes_a_time and NOW.search(operands + sql)))


def execute(connection: sqlite3.Connection, sql: str, limits: Limits, outcome: Outcome) -> None:
    """Fill in the outcome's result and cost."""

    def tick() -> bool:
        outcome.steps += STEPS_PER_TICK
        return outcome.steps > limits.max_steps

    connection.set_progress_handler(tick, STEPS_PER_TICK)
    started, size = time.perf_counter(), 0
    with closing(connection.execute(sql)) as cursor:
        outcome.names = [column[0] for column in cursor.description]
        for row in cursor:
            outcome.rows.append(row)
            size += sum(map(sys.getsizeof, row))
            if len(outcome.rows) > limits.max_rows:
                raise ValueError(f"more than {limits.max_rows} rows")
            if size > limits.max_memory_mb * 2**20 // 4:  # the result is copied on its way to the trainer
                raise MemoryError
    outcome.seconds = time.perf_counter() - started


def serve() -> None:
    """Answer pickled `run` calls on standard input, until it closes. One that passes its deadline ends the process."""
    reply: Outcome | None = None  # the first says "ready"
    try:
        while True:
            pickle.dump(reply, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            path, sql, limits = pickle.load(sys.stdin.buffer)
            faulthandler.dump_traceback_later(limits.max_seconds, exit=True)  # its timer runs even while Python cannot
            reply = run(path, sql, limits)
            faulthandler.cancel_dump_traceback_later()
    except (EOFError, BrokenPipeError):
        return
