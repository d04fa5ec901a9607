"""Opens a database, reads what tables it has, and describes them for the prompt."""

import os
import re
import sqlite3
import urllib.parse
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cache
from itertools import groupby
from pathlib import Path, PurePath
from typing import NamedTuple

from minigrpo.config import unknown
from minigrpo.errors import UserError

from .syntax import checks_in

INTERNAL = ("data", "idx", "content", "docsize", "config", "segments", "segdir", "stat", "node", "rowid", "parent")
LIKE_A_KEY = re.compile(r"(?i:(\b|_)id)$|[a-z]I[dD]$")
FEW_VALUES, SHORT_VALUE, SCANNED_ROWS = 50, 40, 100_000  # for `common_values`


class Link(NamedTuple):
    """A foreign key. With no `targets` it points to the parent's primary key."""

    columns: list[str]
    parent: str
    targets: list[str]


def uri(path: PurePath) -> str:
    """Every separator is escaped. `Path.as_uri` would make a network share's server a host, which SQLite refuses."""
    return "file:" + urllib.parse.quote(os.fsencode(path), safe="")


def address(path: Path) -> str:
    """Opens the database read-only, and leaves its folder as it is."""
    # Merely reading a database in WAL mode creates two files beside it, unless it is opened as immutable. That is
    # right only while nobody writes to it, which `Snapshots` watches for.
    with path.open("rb") as file:
        idle_wal = file.read(20)[18:] == b"\2\2" and not Path(f"{path}-wal").exists()
    return f"{uri(path.resolve())}?mode=ro{'&immutable=1' * idle_wal}"


def connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(address(path), uri=True, cached_statements=0)  # one would carry over its steps
    connection.text_factory = lambda text: text.decode(errors="surrogateescape")  # real text is not always UTF-8
    return connection


def table_names(connection: sqlite3.Connection, kind: str = "%") -> list[str]:
    """Of the tables and views whose SQL goes on from CREATE as `kind` says. A virtual table's own are left out."""
    query = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND sql LIKE 'CREATE ' || ? || ' %'"
    hidden = {f"{name}_{end}" for (name,) in connection.execute(query, ["VIRTUAL"]) for end in INTERNAL}
    return [name for (name,) in connection.execute(query, [kind]) if name not in hidden and name[:7] != "sqlite_"]


def pragma(connection: sqlite3.Connection, name: str, subject: str) -> list[sqlite3.Row]:
    cursor = connection.execute(f"SELECT * FROM pragma_{name}(?)", [subject])
    return [sqlite3.Row(cursor, row) for row in cursor]


def primary_key(connection: sqlite3.Connection, table: str) -> list[str]:
    columns = sorted(pragma(connection, "table_info", table), key=lambda column: column["pk"])
    return [quote(column["name"]) for column in columns if column["pk"]]


def unique_keys(connection: sqlite3.Connection, table: str) -> list[list[str]]:
    """The columns of the primary key, and of each unique index."""
    unique = [index["name"] for index in pragma(connection, "index_list", table) if index["unique"]]
    indexes = [pragma(connection, "index_info", name) for name in unique]
    return [primary_key(connection, table), *([quote(c["name"]) for c in index if c["name"]] for index in indexes)]


def foreign_keys(connection: sqlite3.Connection, table: str) -> list[Link]:
    keys = (list(rows) for _, rows in groupby(pragma(connection, "foreign_key_list", table), lambda row: row["id"]))
    return [Link([quote(c["from"]) for c in k], k[0]["table"], [quote(c["to"]) for c in k if c["to"]]) for k in keys]


@cache
def key_names(path: Path) -> frozenset[str]:
    """In lower case, the columns that are by themselves a primary, unique or foreign key, or are named like one."""
    names = ["rowid", "oid", "_rowid_"]
    with closing(connect(path)) as connection:
        for table in table_names(connection, "TABLE"):
            keys = unique_keys(connection, table) + [link.columns for link in foreign_keys(connection, table)]
            names += [key[0].strip('"') for key in keys if len(key) == 1]
            names += filter(LIKE_A_KEY.search, (column["name"] for column in pragma(connection, "table_info", table)))
    return frozenset(map(str.lower, names))


def describe(path: Path, tables: Sequence[str] = (), values: int = 0) -> str:
    """The tables and views, or those named, with their keys, checks and indexes, as short CREATE statements."""
    try:
        with closing(connect(path)) as connection:
            names = {name.lower(): name for name in table_names(connection)}
            for table in tables:
                if table.lower() not in names:
                    raise unknown(f"table of {path.name} in reward.tables:", table, names.values())
            shown = [name for key, name in names.items() if not tables or key in map(str.lower, tables)]
            lines = [line for table in shown for line in create(connection, table)]
            stored = [table for table in table_names(connection, "TABLE") if table in shown and values]
            for table in stored:
                with suppress(sqlite3.OperationalError):  # as when it needs a collation that only its own program has
                    lines += common_values(connection, table, values)
    except (sqlite3.Error, OSError) as error:
        raise UserError(f"{path} cannot be read as a SQLite database: {error}") from error
    if not lines:
        raise UserError(f"the database {path} has no tables")
    return "\n".join(lines).encode(errors="replace").decode()


def create(connection: sqlite3.Connection, table: str) -> list[str]:
    try:
        columns = [column for column in pragma(connection, "table_xinfo", table) if column["hidden"] != 1]
    except sqlite3.OperationalError:  # a view of a dropped table, or a virtual table whose module is missing
        return []
    key = primary_key(connection, table)
    parts = {quote(c["name"]): f"{quote(c['name'])} {c['type']}".strip() for c in columns}
    if len(key) == 1:
        parts[key[0]] += " PRIMARY KEY"
    rules = [f"PRIMARY KEY ({', '.join(key)})"] * (len(key) > 1)
    for names, parent, targets in foreign_keys(connection, table):
        references = f"REFERENCES {quote(parent)}" + (f"({', '.join(targets)})" if targets else "")
        if len(names) == 1:
            parts[names[0]] += f" {references}"
        else:
            rules.append(f"FOREIGN KEY ({', '.join(names)}) {references}")
    rules += checks_in(connection.execute("SELECT sql FROM sqlite_master WHERE name = ?", [table]).fetchone()[0])
    lines = [f"CREATE TABLE {quote(table)} ({', '.join([*parts.values(), *rules])});"]
    for index in reversed(pragma(connection, "index_list", table)):
        indexed = [column["name"] for column in pragma(connection, "index_info", index["name"])]
        if index["origin"] != "pk" and not index["partial"] and None not in indexed:  # None is an expression
            kind = "UNIQUE INDEX" if index["unique"] else "INDEX"
            lines.append(f"CREATE {kind} ON {quote(table)}({', '.join(map(quote, indexed))});")
    return lines


def common_values(connection: sqlite3.Connection, table: str, count: int) -> Iterator[str]:
    """A comment with the commonest values of each text column that has few, judged by the table's first rows.

    A column in which no value repeats, such as an address, is left out, unless its table is only a list of names.
    """
    names = [quote(column["name"]) for column in pragma(connection, "table_xinfo", table)]
    for name in names:
        first = f"SELECT {name} COLLATE BINARY AS value FROM {quote(table)} NOT INDEXED LIMIT {SCANNED_ROWS}"
        query = f"SELECT quote(value), COUNT(*) FROM ({first}) WHERE typeof(value) = 'text' GROUP BY 1"
        found = dict(connection.execute(f"{query} ORDER BY 2 DESC, 1").fetchmany(max(count, FEW_VALUES) + 1))
        # A line break or a backtick would end the comment or the prompt's fence.
        shown = [text for text in found if len(text) <= SHORT_VALUE and text.isprintable() and "`" not in text][:count]
        if shown and len(found) <= max(count, FEW_VALUES) and (max(found.values()) > 1 or len(names) <= 3):
            yield f"-- {quote(table)}.{name}: {', '.join(shown)}{', ...' if len(shown) < len(found) else ''}"


@cache
def quote(name: str) -> str:
    """The name as a query must spell it: bare if SQLite takes it so."""
    if re.fullmatch(r"[A-Za-z_]\w*", name):
        with closing(sqlite3.connect(":memory:")) as connection, suppress(sqlite3.Error):
            if connection.execute(f"SELECT {name} FROM (SELECT 7 AS [{name}])").fetchall() == [(7,)]:
                return name
    return '"' + name.replace('"', '""') + '"'
