"""A database that another process writes to is copied once, so that a query and its reference see the same rows."""

import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from minigrpo.errors import UserError, say

from .schemas import uri


def stamp(path: Path) -> list[tuple[int, int]]:
    """Changes whenever the database or its write-ahead log does."""
    stamps = []
    for file in (path, Path(f"{path}-wal")):
        with suppress(FileNotFoundError):
            stamps.append((file.stat().st_mtime_ns, file.stat().st_size))
    return stamps


class Snapshots:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.stamps: dict[Path, object] = {}  # as each database was when it was first read
        self.copies: dict[Path, Path] = {}

    def readable(self, path: Path) -> Path:
        """The file to read this database from."""
        if path not in self.stamps:
            self.stamps.setdefault(path, stamp(path))
        return self.copies.get(path, path)

    def take(self) -> bool:
        """Copy the databases that have changed. If there are any, what was last read from them cannot be trusted."""
        changed = [path for path, then in self.stamps.items() if path not in self.copies and stamp(path) != then]
        for path in changed:
            say(f"warning: {path} is being written to, so queries now run on a temporary copy of it.")
            copy = Path(tempfile.mkdtemp(dir=self.scratch), path.name)
            try:
                source = sqlite3.connect(f"{uri(path)}?mode=ro", uri=True)
                with closing(source), closing(sqlite3.connect(copy)) as target:
                    source.backup(target)
            except sqlite3.Error as error:
                raise UserError(f"{path} has changed, and cannot be copied to {copy.parent}: {error}") from error
            self.copies[path] = copy
        return bool(changed)
