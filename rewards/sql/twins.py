"""Small databases with a database's schema and other rows. A query that only happens to be right goes astray on them.

The first four hold a random share of each table's rows, and the rows that those point to. In the fourth every key is
negated, so no memorised key finds its row, and the first row has become the last. The fifth holds made-up rows.
"""

import math
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from random import Random

from minigrpo.backend.files import writing

from .schemas import address, connect, foreign_keys, pragma, primary_key, quote, table_names, uri

SHARES = (0.6, 0.1, 0.3, 0.4, 0)
MAX_ROWS, MAX_BYTES = 2000, 4_000_000  # of a table, of which the share is taken
MAX_PAGES = 16_000  # of a twin, at 4 kB each
MAX_STEPS = 5_000_000  # of one statement. Unlike a deadline, this gives the same twin on any machine
MAX_DEPTH = 8  # of a chain of rows that point to one another
# A key, a pointer and a value for each row. The first is not the least, the greatest or the commonest.
VALUES = (5, 10, 2, 7, 12, 4, 9, 1, 6, 11, 3, 8, 8, *range(14, 24))
MADE_UP = ", ".join(f"({7000 + n}, {7000 + min(max(n, 8), 12)}, {7000 + value})" for n, value in enumerate(VALUES, 1))


@cache
def made_twins(path: Path, scratch: Path) -> list[Path]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    paths = [folder / f"{number}.sqlite" for number in range(len(SHARES))]
    for number, share in enumerate(SHARES):
        twin = Twin(uri(paths[number]), uri=True, isolation_level=None, cached_statements=0)
        with writing(paths[number]), closing(twin):
            twin.create_function("draw", 0, Random(number).random)
            twin.copy_schema(path)
            twin.fill(share, negate=number == 3)
    return paths


class Twin(sqlite3.Connection):
    def attempt(self, sql: str) -> int:
        """How many rows it changed. What fails, or passes a limit, only leaves the twin with less."""
        try:
            return self.execute(sql).rowcount
        except sqlite3.Error as error:
            if "disk" in str(error) and shutil.disk_usage(tempfile.gettempdir()).free < 4096 * MAX_PAGES:
                raise
            return 0

    def copy_schema(self, path: Path) -> None:
        settings = ["synchronous = OFF", "journal_mode = MEMORY", "ignore_check_constraints = ON"]
        with closing(connect(path)) as real:
            settings += [f"encoding = '{real.execute('PRAGMA encoding').fetchone()[0]}'"]
            for setting in (*settings, f"max_page_count = {MAX_PAGES}"):
                self.execute(f"PRAGMA {setting}")
            names = set(map(str.lower, table_names(real)))
            for name, statement in real.execute("SELECT tbl_name, sql FROM sqlite_master WHERE type != 'trigger'"):
                if statement and name.lower() in names:
                    collations = set(re.findall(r"COLLATE\W+(\w+)", statement.upper()))
                    for collation in collations - {"BINARY", "NOCASE", "RTRIM"}:  # such as Android's
                        self.create_collation(collation, lambda a, b: (a > b) - (a < b))
                    self.attempt(statement.encode(errors="replace").decode())
        self.execute("ATTACH ? AS real", [address(path)])
        self.set_progress_handler(lambda: True, MAX_STEPS)

    def fill(self, share: float, negate: bool) -> None:
        tables = table_names(self, "TABLE") + table_names(self, "VIRTUAL")
        links = [(table, link) for table in tables for link in foreign_keys(self, table)]
        links = [(table, link) for table, link in links if link.parent.lower() in map(str.lower, tables)]
        keys = {}
        for number, table in enumerate(tables):
            columns = self.columns(table)
            keys[table] = primary_key(self, table) + [c for c in columns if re.search(r"(?i:(\b|_|row)id)$|I[dD]$", c)]
            pointers = [column for child, link in links if child == table for column in link.columns]
            if share:
                self.sample(table, share)
            else:
                kinds = (f"column{2 if c in pointers else 1 if c in keys[table] else 3}" for c in columns)
                self.insert(table, f"SELECT {', '.join(kinds)} FROM (VALUES {MADE_UP}) LIMIT {13 + number % 11}")
            pointed_to = [c for _, link in links if link.parent.lower() == table.lower() for c in link.targets]
            keys[table] += pointers + pointed_to

        for _ in range(MAX_DEPTH if share else 0):
            added = 0
            for child, link in links:
                targets = ", ".join(link.targets or primary_key(self, link.parent))
                wanted = f"SELECT {', '.join(link.columns)} FROM main.{quote(child)}"
                lacking = f"{wanted} EXCEPT SELECT {targets} FROM main.{quote(link.parent)}"
                rows = f"{self.real_rows(link.parent)} WHERE ({targets}) IN ({lacking}) LIMIT {4 * MAX_ROWS}"
                added += self.insert(link.parent, rows)
            if not added:
                break

        for table in tables if negate else ():
            changes = ", ".join(f"{key} = IIF({key} = {key} + 0, -{key}, '-' || {key})" for key in keys[table])
            self.attempt(f"UPDATE OR IGNORE {quote(table)} SET {changes}")
        for table in tables:
            if "rowid" in self.columns(table):  # a full-text table may index another, which is only now complete
                self.attempt(f"INSERT INTO {quote(table)} ({quote(table)}) VALUES ('rebuild')")

    def sample(self, table: str, share: float) -> None:
        real, rows = f"real.{quote(table)}", self.real_rows(table)
        lengths = " + ".join(f"TOTAL(length({column}))" for column in self.columns(table))
        with suppress(sqlite3.Error):
            (count,) = self.execute(f"SELECT COUNT(*) FROM (SELECT 1 FROM {real} LIMIT {MAX_ROWS + 1})").fetchone()
            (size,) = self.execute(f"SELECT ({lengths}) / MAX(1, COUNT(*)) FROM ({rows} LIMIT 20)").fetchone()
            most = min(count, MAX_ROWS, math.ceil(MAX_BYTES / (size + 1)))
            # Tables of one size must come to differ, so the share varies.
            chosen = f"LIMIT {most}) ORDER BY draw() LIMIT CAST(1 + {share * most} * (0.5 + draw()) AS INT)"
            # A large table is crossed in even strides, so that its late rows are there too. That takes a rowid.
            least = f"SELECT MIN(rowid) FROM {real}"
            stride = f"((SELECT MAX(rowid) FROM {real}) - ({least})) / {most}"
            following = f"SELECT ({least} WHERE rowid > _visited.place + {stride}) FROM _visited"
            strides = f"WITH _visited(place) AS ({least} UNION {following}) SELECT place FROM _visited"
            if not (count > most and self.insert(table, f"SELECT * FROM ({rows} WHERE rowid IN ({strides}) {chosen}")):
                self.insert(table, f"SELECT * FROM ({rows} {chosen}")

    def columns(self, table: str) -> list[str]:
        """Those that a row is inserted with. A full-text table, which has hidden ones, is joined by its rowid."""
        columns = pragma(self, "table_xinfo", table)
        is_full_text = any(column["hidden"] == 1 for column in columns)
        return [quote(column["name"]) for column in columns if not column["hidden"]] + ["rowid"] * is_full_text

    def real_rows(self, table: str) -> str:
        return f"SELECT {', '.join(self.columns(table))} FROM real.{quote(table)}"

    def insert(self, table: str, rows: str) -> int:
        return self.attempt(f"INSERT OR IGNORE INTO main.{quote(table)} ({', '.join(self.columns(table))}) {rows}")
