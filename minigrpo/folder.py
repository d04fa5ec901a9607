"""A run's folder: its record and its logs, written so that a crash at any moment leaves them usable."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .config import Config
from .errors import UserError

LOGS = ("metrics.jsonl", "samples.jsonl")


def claim(config: Config) -> Path:
    """Create the run's folder. Another run's folder is never used."""
    stem = f"runs/{Path(config.task or 'reward').stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder, number = Path(config.out or stem), 1
    while not config.out and folder.exists():
        number += 1
        folder = Path(f"{stem}-{number}")
    refuse_used(folder)
    folder.mkdir(parents=True, exist_ok=bool(config.out))
    return folder


def refuse_used(folder: Path) -> None:
    if folder.is_file() or any(path.suffix != ".partial" for path in folder.glob("*")):
        raise UserError(f"--out {folder} is not empty; choose another, or continue a run with --resume {folder}")


def commit(draft: Path, path: Path) -> None:
    """Make a finished draft the real file, in one step that survives a power cut."""
    flush(draft)
    draft.replace(path)


def flush(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_suffix(".partial")
    draft.write_text(text, encoding="utf-8", errors="replace")
    commit(draft, path)


def write_lines(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    write_atomically(path, "".join(json.dumps(line) + "\n" for line in lines))


def append_lines(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The complete lines of a log, which need not exist."""
    if path.exists():
        with path.open(encoding="utf-8") as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))


def rewind(folder: Path, step: int) -> None:
    """Cut the logs back to the end of `step`: later steps were not saved, and will be taken again."""
    for name in LOGS:
        with (folder / name).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n") and json.loads(line)["step"] <= step))
