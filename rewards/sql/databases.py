"""Finds the database that a row is about, and describes it for the prompt."""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from minigrpo.errors import UserError, read_text, unknown
from minigrpo.task.data import Row

from .syntax import checks_in

SUFFIXES = (".sqlite", ".sqlite3", ".db")


@dataclass(frozen=True)
class Database:
    path: Path
    twins: tuple[Path, ...]  # the same schema with other rows
    schema: str


class Catalogue:
    """The databases under `--db`: a SQLite file, a .sql script, or a folder of `<db_id>/<db_id>.sqlite`."""

    def __init__(self, location: Path, scratch: Path, tables: Sequence[str] = (), checks: bool = True) -> None:
        """`tables` and `checks` say what a schema shows."""
        self.location, self.scratch, self.tables, self.checks = location, scratch, tables, checks
        self.opened: dict[str, Database] = {}
        if not location.exists():
            raise UserError(f"--db {location} does not exist")
        self.files = {"": location}
        if location.is_dir():
            nested = [path for path in location.glob("*/*") if path.stem == path.parent.name]
            self.files = {p.stem: p for p in sorted(nested or location.iterdir()) if is_database(p)}
            if not self.files:
                raise UserError(f"--db {location} holds no database; expected {location}/<db_id>/<db_id>.sqlite")
        self.names = {name.lower(): name for name in self.files}

    def find(self, row: Row) -> Database:
        name = row.text("db_id", required=len(self.files) > 1)
        if not name or "" in self.files:
            name = next(iter(self.files))
        elif name not in self.files:
            if name.lower() not in self.names:
                raise row.error(unknown("db_id", name, self.files))
            name = self.names[name.lower()]
        if name not in self.opened:
            self.opened[name] = self.open(self.files[name])
        return self.opened[name]

    def open(self, path: Path) -> Database:
        in_own_folder = self.location.is_dir() and path.parent.name == path.stem
        twins = sorted(set(filter(is_database, path.parent.glob("*.sqlite"))) - {path}) if in_own_folder else []
        if path.suffix.lower() == ".sql":
            path = build(path, self.scratch / "script.sqlite")
        for twin in twins:
            describe(twin)
        schema = describe(path, self.tables, self.checks)
        return Database(path.resolve(), tuple(twin.resolve() for twin in twins), schema)


def is_database(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")  # macOS leaves a ._NAME beside each file


def connect(path: Path) -> sqlite3.Connection:
    """A read-only connection that leaves the folder as it is."""
    # Merely reading a database in WAL mode creates two files beside it, unless it is opened as immutable. That is
    # right only while nobody writes to it, which `Snapshots` watches for.
    with path.open("rb") as file:
        idle_wal = file.read(20)[18:] == b"\2\2" and not Path(f"{path}-wal").exists()
    uri = f"{path.resolve().as_uri()}?mode=ro{'&immutable=1' * idle_wal}"
    connection = sqlite3.connect(uri, uri=True, cached_statements=0)  # a cached statement would carry over its steps
    connection.text_factory = lambda text: text.decode(errors="surrogateescape")  # real text is not always UTF-8
    return connection


def build(script: Path, path: Path) -> Path:
    try:
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # the script builds this database and no other file
            connection.executescript(f"PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY; {read_text(script)}")
            connection.commit()
    except (sqlite3.Error, ValueError) as error:
        raise UserError(f"SQLite cannot run the script {script}: {error}") from error
    return path


def table_names(connection: sqlite3.Connection) -> list[str]:
    query = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND substr(name, 1, 7) != 'sqlite_'"
    return [name for (name,) in connection.execute(query)]


def describe(path: Path, tables: Sequence[str] = (), checks: bool = True) -> str:
    """The tables and views, or those named, with their keys, checks and indexes, as short CREATE statements."""
    try:
        with closing(connect(path)) as connection:
            names = {name.lower(): name for name in table_names(connection)}
            for table in tables:
                if table.lower() not in names:
                    raise unknown(f"table of {path.name} in reward.tables:", table, names.values())
            shown = [name for key, name in names.items() if not tables or key in map(str.lower, tables)]
            lines = [line for table in shown for line in create(connection, table, checks)]
    except (sqlite3.Error, OSError) as error:
        raise UserError(f"{path} cannot be read as a SQLite database: {error}") from error
    if not lines:
        raise UserError(f"the database {path} has no tables")
    return "\n".join(lines).encode(errors="replace").decode()


def create(connection: sqlite3.Connection, table: str, checks: bool) -> list[str]:
    def pragma(name: str, subject: str) -> list[sqlite3.Row]:
        cursor = connection.execute(f"SELECT * FROM pragma_{name}(?)", [subject])
        return [sqlite3.Row(cursor, row) for row in cursor]

    try:
        columns = [column for column in pragma("table_xinfo", table) if column["hidden"] != 1]
    except sqlite3.OperationalError:  # a view of a dropped table, or a virtual table whose module is missing
        return []
    key = [quote(column["name"]) for column in sorted(columns, key=lambda column: column["pk"]) if column["pk"]]
    parts = {c["name"].lower(): f"{quote(c['name'])} {c['type']}".strip() for c in columns}
    for column in columns:
        parts[column["name"].lower()] += " PRIMARY KEY" * (len(key) == column["pk"] == 1)
    for link in pragma("foreign_key_list", table):
        target = f"({quote(link['to'])})" if link["to"] else ""
        parts[link["from"].lower()] += f" REFERENCES {quote(link['table'])}{target}"
    body = [*parts.values(), *[f"PRIMARY KEY ({', '.join(key)})"] * (len(key) > 1)]
    if checks:
        body += checks_in(connection.execute("SELECT sql FROM sqlite_master WHERE name = ?", [table]).fetchone()[0])
    lines = [f"CREATE TABLE {quote(table)} ({', '.join(body)});"]
    for index in reversed(pragma("index_list", table)):
        indexed = [column["name"] for column in pragma("index_info", index["name"])]
        if index["origin"] != "pk" and not index["partial"] and None not in indexed:  # None is an expression
            lines.append(
                f"CREATE {'UNIQUE ' * index['unique']}INDEX ON {quote(table)}({', '.join(map(quote, indexed))});"
            )
    return lines


@cache
def quote(name: str) -> str:
    """The name as a query must spell it: bare if SQLite takes it so."""
    if re.fullmatch(r"[A-Za-z_]\w*", name):
        with closing(sqlite3.connect(":memory:")) as connection, suppress(sqlite3.Error):
            if connection.execute(f"SELECT {name} FROM (SELECT 7 AS [{name}])").fetchall() == [(7,)]:
                return name
    return '"' + name.replace('"', '""') + '"'
