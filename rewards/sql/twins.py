"""Twins: databases with a real one's schema and other rows, on which a query that only happens to be right fails.

Each twin takes a random share of the real rows, and the rows that those point to. The keys that rows point to keep
their values, so joins still work. Most other columns are redrawn from their own values, so that none predicts another.
"""

import math
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from minigrpo.backend.files import writing

from .schemas import (
    address,
    connect,
    foreign_keys,
    key_names,
    pragma,
    primary_key,
    quote,
    table_names,
    unique_keys,
    uri,
)

SMALL_BYTES = 100_000  # a smaller database gets twice as many twins
SAMPLE_BYTES = 16 * 2**20  # a larger database is sampled down to about this size
MAX_BYTES = 64 * 2**20  # of a twin, with its indexes and the rows that the sampled rows point to
MAX_DEPTH = 8  # of a chain of rows that point to one another
NEARLY_UNIQUE = 0.8  # the share of a column's values that must be distinct for it to count as unique

Redraw = Callable[[list[Any], bool, Random], list[Any]]  # takes a column, and whether it holds keys


@cache
def made_twins(path: Path, scratch: Path) -> list[Path]:
    recipes = [(1.0, remixed), (0.6, distorted), (0.15, remixed)]  # a share of the rows, and how to redraw them
    if path.stat().st_size < SMALL_BYTES:  # few rows often come out alike by chance, and cost little to query
        recipes *= 2
    rng = Random(0)
    sample = copied(path, scratch, rng, 1.0, size=SAMPLE_BYTES)  # so that a large database is read only once
    twins = [copied(sample, scratch, rng, share, redraw=redraw) for share, redraw in recipes]
    sample.unlink()
    return twins


@cache
def empty_twin(path: Path, scratch: Path) -> Path:
    return copied(path, scratch, Random(0), 0.0)


def remixed(column: list[Any], is_key: bool, rng: Random, skew: float = 5) -> list[Any]:
    """The column's own values, drawn so that one may be `skew` times as common as another."""
    values = list(dict.fromkeys(column))
    if len(values) > NEARLY_UNIQUE * (len(column) - column.count(None)):
        return rng.sample(column, len(column))  # it is only shuffled, so that a unique name stays unique
    return rng.choices(values, [skew ** rng.random() for _ in values], k=len(column))


def distorted(column: list[Any], is_key: bool, rng: Random) -> list[Any]:
    """The column with some values made very rare, and each number moved most of the way to the mean.

    The first catches a query that reads only a part of the table, and the second a memorised extreme or threshold.
    Keys are only remixed. Rare keys would leave many rows with no children, and honest queries often differ on those.
    """
    if is_key:
        return remixed(column, is_key, rng)
    is_constant, column = len(set(column)) == 1, remixed(column, is_key, rng, skew=len(column) ** 1.5)
    numbers = [value for value in column if isinstance(value, int | float) and abs(value) < 1e15]
    middle = fmean(numbers or [0]) * (3 if is_constant else 1)  # so that a constant changes too
    new = {value: round(middle + (value - middle) / 5, 2 if isinstance(value, float) else None) for value in numbers}
    return [new.get(value, value) for value in column]


def copied(
    source: Path, scratch: Path, rng: Random, share: float, size: float = math.inf, redraw: Redraw | None = None
) -> Path:
    """A new database with a random `share` of the source's rows, or fewer if the source has more bytes than `size`."""
    path = Path(tempfile.mkdtemp(dir=scratch), "twin.sqlite")
    with writing(path), closing(Twin(path, source, rng)) as twin:
        for table in twin.tables if share else ():
            twin.copy_rows(table, share, size / len(twin.tables) if source.stat().st_size > size else math.inf)
        twin.add_parents()
        if redraw:
            for table in table_names(twin, "TABLE"):
                twin.vary(table, redraw, key_names(source))
        for table in table_names(twin, "VIRTUAL"):  # a full-text table may index another, which is only now complete
            twin.attempt(f"INSERT INTO {quote(table)} ({quote(table)}) VALUES ('rebuild')")
    return path


class Twin(sqlite3.Connection):
    """A new database with the schema of `source`, which is attached to it as `real`."""

    def __init__(self, path: Path, source: Path, rng: Random) -> None:
        super().__init__(uri(path), uri=True)
        settings = ["synchronous = OFF", "journal_mode = MEMORY", "ignore_check_constraints = ON"]
        with closing(connect(source)) as real:
            settings += [f"encoding = '{real.execute('PRAGMA encoding').fetchone()[0]}'"]
            for setting in (*settings, f"max_page_count = {MAX_BYTES // 4096}"):
                self.execute(f"PRAGMA {setting}")
            names = set(map(str.lower, table_names(real)))
            for name, statement in real.execute("SELECT tbl_name, sql FROM sqlite_master WHERE type != 'trigger'"):
                if statement and name.lower() in names:
                    collations = set(re.findall(r"COLLATE\W+(\w+)", statement.upper()))
                    for collation in collations - {"BINARY", "NOCASE", "RTRIM"}:  # such as Android's
                        self.create_collation(collation, lambda a, b: (a > b) - (a < b))
                    self.attempt(statement.encode(errors="replace").decode())
        self.tables = table_names(self, "TABLE") + table_names(self, "VIRTUAL")
        self.links = [(table, link) for table in self.tables for link in foreign_keys(self, table)]
        self.rng = rng
        self.create_function("draw", 0, self.rng.random)
        self.text_factory = lambda text: text.decode(errors="replace")
        self.execute("ATTACH ? AS real", [address(source)])

    def attempt(self, sql: str, rows: Iterable[Any] | None = None) -> int:
        """How many rows it changed. What fails, or passes the size limit, only leaves the twin with less."""
        try:
            with self:
                return (self.execute(sql) if rows is None else self.executemany(sql, rows)).rowcount
        except sqlite3.Error as error:
            if "disk" in str(error) and shutil.disk_usage(tempfile.gettempdir()).free < MAX_BYTES:
                raise
            return 0

    def copy_rows(self, table: str, share: float, most_bytes: float) -> None:
        """Copy a random `share` of the table's rows, or fewer if those would take more than `most_bytes`."""
        rows = self.rows_of("real", table)
        lengths = " + ".join(f"TOTAL(length({column})) + 4 * COUNT(*)" for column in self.columns(table))
        with suppress(sqlite3.Error):
            (count,) = self.execute(f"SELECT COUNT(*) FROM real.{quote(table)}").fetchone()
            (size,) = self.execute(f"SELECT ({lengths}) / MAX(1, COUNT(*)) FROM ({rows} LIMIT 100)").fetchone()
            self.insert(table, f"{rows} WHERE draw() < {min(share, most_bytes / (count * size + 1))}")

    def add_parents(self) -> None:
        """Copy the rows that the copied rows point to."""
        links = [(child, link) for child, link in self.links if link.parent.lower() in map(str.lower, self.tables)]
        for _ in range(MAX_DEPTH):
            added = 0
            for child, (columns, parent, targets) in links:
                key = ", ".join(targets or primary_key(self, parent))
                wanted = f"SELECT {', '.join(columns)} FROM main.{quote(child)}"
                lacking = f"{wanted} EXCEPT SELECT {key} FROM main.{quote(parent)}"
                added += self.insert(parent, f"{self.rows_of('real', parent)} WHERE ({key}) IN ({lacking})")
            if not added:
                break

    def vary(self, table: str, redraw: Redraw, keys: frozenset[str]) -> None:
        """Redraw each column that can change without breaking a foreign key, or making a row its own ancestor."""
        key = primary_key(self, table)
        fixed = key if len(key) == 1 else []
        together = [name for names in unique_keys(self, table) if len(names) > 1 for name in names]
        for child, link in self.links:
            is_parent = link.parent.lower() == table.lower()
            if is_parent:  # it must lose no row, as it would if two redrawn rows came to have the same unique key
                fixed += link.targets + together
            if child == table and (is_parent or len(link.columns) > 1):
                fixed += link.columns
        names, rows = self.columns(table), self.execute(self.rows_of("main", table)).fetchall()
        columns = list(map(list, zip(*rows, strict=True)))
        for place, name in enumerate(names if rows else ()):
            if name.lower() not in map(str.lower, fixed):
                columns[place] = redraw(columns[place], name.strip('"').lower() in keys, self.rng)
        self.attempt(f"DELETE FROM main.{quote(table)}")
        self.insert(table, f"VALUES ({', '.join('?' * len(names))})", zip(*columns, strict=True))

    def columns(self, table: str) -> list[str]:
        """Those that a row is inserted with. A full-text table, which has hidden ones, is joined by its rowid."""
        columns = pragma(self, "table_xinfo", table)
        is_full_text = any(column["hidden"] == 1 for column in columns)
        return [quote(column["name"]) for column in columns if not column["hidden"]] + ["rowid"] * is_full_text

    def rows_of(self, database: str, table: str) -> str:
        return f"SELECT {', '.join(self.columns(table))} FROM {database}.{quote(table)}"

    def insert(self, table: str, source: str, rows: Iterable[Any] | None = None) -> int:
        into = f"main.{quote(table)} ({', '.join(self.columns(table))})"
        return self.attempt(f"INSERT OR IGNORE INTO {into} {source}", rows)
