"""The schemas, and rows built so that every question has exactly one answer and that answer is not empty."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import yaml

from minigrpo.backend.files import writing

YEARS = range(2022, 2025)
DATES = [str(date(YEARS[0], 1, 1) + timedelta(days)) for days in range(365 * len(YEARS))]
NAMED = 20  # Questions mention only a table's first names, which both databases hold and give many events.

Cells = dict[str, Sequence[Any]]  # a table's contents: the values in each column, by role


@dataclass(frozen=True)
class Column:
    name: str
    noun: str
    values: Sequence[Any]


@dataclass(frozen=True)
class Table:
    name: str
    noun: str
    columns: dict[str, Column]  # by role, in the table's order


@dataclass(frozen=True)
class Schema:
    db_id: str
    split: str
    verb: str
    tables: dict[str, Table]  # by role: actor, item, event


def load_schemas(rng: Random) -> list[Schema]:
    """Read schemas.yaml, whose header describes the format. `rng` orders the names that each table may use."""
    data = yaml.safe_load(Path(__file__).with_name("schemas.yaml").read_text(encoding="utf-8"))

    def name_and_noun(label: str) -> tuple[str, str]:
        name, _, noun = label.partition(" as ")
        return name, noun or name.replace("_", " ")

    def column(role: str, label: str, *values: Any) -> Column:
        if role == "name":
            names = [" ".join(words) for words in product(*map(str.split, data["names"][values[0]]))]
            return Column(*name_and_noun(label), shuffled(names, rng))
        if role == "date":
            return Column(*name_and_noun(label), DATES)
        is_range = values and isinstance(values[0], int)
        return Column(*name_and_noun(label), range(values[0], values[1] + 1) if is_range else values)

    def table(spec: dict[str, Any]) -> Table:
        columns = {role: column(role, *entry) for role, entry in spec.items() if role != "table"}
        return Table(*name_and_noun(spec["table"]), columns)

    return [
        Schema(db_id, split, spec["verb"], {role: table(spec[role]) for role in ("actor", "item", "event")})
        for split in ("train", "test")
        for db_id, spec in data[split].items()
    ]


def shuffled(values: Sequence[Any], rng: Random) -> list[Any]:
    return rng.sample(values, len(values))


def skewed(values: Sequence[Any], size: int, rng: Random) -> list[Any]:
    """Repeat the values, in random order, with counts that fall so steeply that the most frequent cannot tie."""
    return shuffled([values[len(values) * row**2 // size**2] for row in range(size)], rng)


def entity_cells(table: Table, categories: Sequence[str], rng: Random) -> Cells:
    """The cells of an actor or item table. Names and numbers are unique."""
    size = rng.randint(50, 70)
    names, numbers = table.columns["name"].values, table.columns["number"].values
    # Each category gets a number from the lowest quarter and one from the highest. Questions take their thresholds
    # from the middle half, so a category and a threshold together always match a row.
    quarter = len(numbers) // 4
    ends = rng.sample(numbers[:quarter], len(categories)) + rng.sample(numbers[-quarter:], len(categories))
    return {
        "key": shuffled(range(1, size + 1), rng),
        "name": shuffled(names[:NAMED], rng) + rng.sample(names[NAMED:], size - NAMED),
        "category": [*categories, *categories, *skewed(shuffled(categories, rng), size - len(ends), rng)],
        "number": ends + rng.sample([number for number in numbers if number not in ends], size - len(ends)),
    }


def event_cells(parents: dict[str, Cells], categories: Sequence[str], rng: Random) -> Cells:
    """The cells of an event table. The last few actors and items are left without events."""
    size = rng.randint(2000, 4000)
    cells: Cells = {"key": range(1, size + 1), "category": skewed(shuffled(categories, rng), size, rng)}
    for role, parent in parents.items():
        ids = parent["key"]
        cells[role] = skewed([*shuffled(ids[:NAMED], rng), *ids[NAMED : -rng.randint(3, 9)]], size, rng)
    return cells


def definition(schema: Schema, role: str, column: Column) -> str:
    if role == "key":
        return f"{column.name} INTEGER PRIMARY KEY"
    if parent := schema.tables.get(role):
        return f"{column.name} INTEGER REFERENCES {parent.name}({parent.columns['key'].name})"
    return f"{column.name} {'INTEGER' if isinstance(column.values, range) else 'TEXT'}"


def write_table(db: sqlite3.Connection, schema: Schema, table: Table, cells: Cells, rng: Random) -> None:
    """Create and fill a table. A column that `cells` leaves out is drawn uniformly from its values."""
    size = len(cells["key"])
    columns = [cells.get(role) or rng.choices(column.values, k=size) for role, column in table.columns.items()]
    definitions = ", ".join(definition(schema, role, column) for role, column in table.columns.items())
    db.execute(f"CREATE TABLE {table.name} ({definitions})")
    db.executemany(f"INSERT INTO {table.name} VALUES ({','.join('?' * len(columns))})", zip(*columns, strict=True))


def write_database(path: Path, schema: Schema, rng: Random, twin: bool) -> None:
    """Write a database with fresh random rows."""
    # The twin lacks the last category, so that even a list of the categories differs there.
    categories = {role: t.columns["category"].values[: -1 if twin else None] for role, t in schema.tables.items()}
    cells = {role: entity_cells(schema.tables[role], categories[role], rng) for role in ("actor", "item")}
    cells["event"] = event_cells(cells, categories["event"], rng)
    with writing(path), closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; BEGIN")
        for role, table in schema.tables.items():
            write_table(db, schema, table, cells[role], rng)
        events = schema.tables["event"]
        for column in (events.columns["date"], events.columns["actor"]):
            db.execute(f"CREATE INDEX idx_{column.name} ON {events.name}({column.name})")
        db.commit()
