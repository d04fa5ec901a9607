"""Files written so that a crash at any moment leaves them usable, and logs of one JSON object a line."""

import hashlib
import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ..errors import UserError

LOCK = ".lock"


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except (OSError, SafetensorError, sqlite3.OperationalError) as error:
        raise UserError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def flush(path: Path) -> None:
    with writing(path), path.open("ab") as file:
        os.fsync(file.fileno())


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_suffix(".partial")
    with writing(path):
        draft.write_text(text, encoding="utf-8", errors="replace")
        flush(draft)
        draft.replace(path)  # in one step, which survives a power cut


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """An empty folder to write in, whose files then go into `folder`. Any others that it holds stay.

    They go in the order of their names.
    """
    draft = folder.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(folder):
            draft.mkdir(parents=True)
            yield draft
            for file in draft.iterdir():
                flush(file)
            if not folder.exists():
                draft.rename(folder)
            for file in sorted(draft.glob("*")):
                file.replace(folder / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_lines(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    write_atomically(path, "".join(json.dumps(line) + "\n" for line in lines))


def append_lines(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The complete lines of a log, which need not exist."""
    if path.exists():
        with path.open(encoding="utf-8") as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system releases the lock however the process ends."""
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"{folder} is in use by another process; wait for it to end, or stop it") from error
    with lock:
        yield
