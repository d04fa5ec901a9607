"""Finds the database that a row is about, or builds it from a script."""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from minigrpo.config import unknown
from minigrpo.errors import UserError, read_text
from minigrpo.task.data import Row

from .schemas import describe, table_names

SUFFIXES = (".sqlite", ".sqlite3", ".db")
SCRIPT_COLUMNS = ("script", "sql_context", "context", "database", "schema")
MAX_SCRIPT_STEPS, MAX_SCRIPT_BYTES = 10_000_000, 2**26  # for a row's script, which a stranger may have written
NEEDS = {"unistr": "3.50", "if": "3.48", "jsonb": "3.45", "concat": "3.44", "concat_ws": "3.44", "unhex": "3.41"}
MAKES_A_TABLE = re.compile(r"(?i)\bcreate\s+(virtual\s+)?table\b")
TOKEN = re.compile(r"""(?s)(\s+|--[^\n]*|/\*.*?(?:\*/|\Z))|'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^]]*]?|[^;'"`[/-]+|.""")


@dataclass(frozen=True)
class Database:
    path: Path
    twins: tuple[Path, ...]  # that the user gave: the same schema with other rows
    schema: str
    problem: str = ""  # why a row's own script gave no database


class Catalogue:
    """The databases at `location`: a SQLite file, a .sql script, or a folder of `<db_id>/<db_id>.sqlite`."""

    def __init__(self, location: Path | None, scratch: Path, tables: Sequence[str], values: int) -> None:
        """With no `location`, each row brings its own. A schema shows only the `tables`, if any are named."""
        self.location, self.scratch, self.tables, self.values = location, scratch, tables, values
        self.opened: dict[str, Database] = {}  # by name, or by script
        if location and not location.exists():
            raise UserError(f"--db {location} does not exist")
        self.files = {"": location} if location else {}
        if location and location.is_dir():
            nested = [path for path in location.glob("*/*") if path.stem == path.parent.name]
            self.files = {p.stem: p for p in sorted(nested or location.iterdir()) if is_database(p)}
            if not self.files:
                raise UserError(f"--db {location} holds no database; expected {location}/<db_id>/<db_id>.sqlite")
        self.names = {name.lower(): name for name in self.files}

    def find(self, row: Row) -> Database:
        if not self.files:
            return self.own(row)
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
        in_own_folder = path != self.location and path.parent.name == path.stem
        twins = sorted(set(filter(is_database, path.parent.glob("*.sqlite"))) - {path}) if in_own_folder else []
        if path.suffix.lower() == ".sql":
            script, path = path, self.scratch / "script.sqlite"
            if problem := build(read_text(script), path, trusted=True):
                raise UserError(f"SQLite cannot run the script {script}, {problem}")
        for twin in twins:
            describe(twin)  # raises an error that names the file, if it is no database
        schema = describe(path, self.tables, self.values)
        return Database(path.resolve(), tuple(twin.resolve() for twin in twins), schema)

    def own(self, row: Row) -> Database:
        texts = (str(row.get(column)) for column in SCRIPT_COLUMNS)
        script = next(filter(MAKES_A_TABLE.search, texts), "")
        if not script:
            raise row.error("your questions need --db, the database that they are about, or a `script` in each row")
        if script not in self.opened:
            path = self.scratch / f"row-{len(self.opened)}.sqlite"
            problem = build(script, path, trusted=False)
            self.opened[script] = Database(path, (), "" if problem else describe(path, (), self.values), problem)
        return self.opened[script]


def is_database(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")  # macOS leaves a ._NAME beside each file


def without_pragmas(action: int, _: str | None, value: str | None, *__: str | None) -> int:
    """Some would change a limit, or the whole process. Reading one is harmless, and a full-text table does."""
    return sqlite3.SQLITE_IGNORE if action == sqlite3.SQLITE_PRAGMA and value else sqlite3.SQLITE_OK


def build(script: str, path: Path, trusted: bool) -> str:
    """Run the script, one statement at a time. Returns the line that failed and why, or ""."""
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # the script builds this database and no other file
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")
        if not trusted:
            connection.execute(f"PRAGMA max_page_count = {MAX_SCRIPT_BYTES // 4096}")
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_SCRIPT_BYTES // 64)
            connection.set_progress_handler(lambda: True, MAX_SCRIPT_STEPS)
            connection.set_authorizer(without_pragmas)
        start = 0
        for token in TOKEN.finditer(script):
            if token[1] and token.start() == start:  # a comment or a blank before a statement
                start = token.end()
            elif token.end() == len(script) or (
                token[0] == ";" and sqlite3.complete_statement(script[start : token.end()])
            ):
                try:
                    connection.execute(script[start : token.end()]).fetchall()
                except (sqlite3.Error, ValueError) as error:
                    line, version = 1 + script.count("\n", 0, start), NEEDS.get(str(error).rpartition("function: ")[2])
                    needs = f"; that needs SQLite {version}, and Python has {sqlite3.sqlite_version}" if version else ""
                    return f"line {line} ({script[start : start + 40].splitlines()[0]}): {error}{needs}"
                start = token.end()
        connection.commit()
        return "" if table_names(connection) else "to its end: it makes no table"
