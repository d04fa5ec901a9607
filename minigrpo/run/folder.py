"""A run's folder: claiming it, and being its only writer."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ..config import Config
from ..errors import UserError

LOCK = ".lock"


def claim(config: Config) -> Path:
    """Create the run's folder."""
    if config.out:
        Path(config.out).mkdir(parents=True, exist_ok=True)
        return Path(config.out)
    stem = f"runs/{Path(config.task or 'reward').stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in count(1):
        folder = Path(stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):  # of two runs that start in one second, only one makes it
            folder.mkdir(parents=True)
            break
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system releases the lock however the process ends."""
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"{folder} is in use by another process; wait for it to end, or stop it") from error
    with lock:
        yield


def refuse_used(folder: Path) -> None:
    if folder.is_file() or any(path.suffix != ".partial" and path.name != LOCK for path in folder.glob("*")):
        raise UserError(f"--out {folder} is not empty; choose another, or continue a run with --resume {folder}")
