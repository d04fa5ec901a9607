"""A run's folder: claiming and locking it, the record of its settings, and cutting its logs back to a checkpoint."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..config import Config
from ..errors import UserError
from ..grpo import ALGORITHMS

LOGS = ("metrics.jsonl", "samples.jsonl")
LOCK = ".lock"


def claim(config: Config) -> Path:
    """Create the run's folder. Another run's folder is never used."""
    stem = f"runs/{Path(config.task or 'reward').stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    if config.out:
        refuse_used(Path(config.out))
        Path(config.out).mkdir(parents=True, exist_ok=True)
        return Path(config.out)
    folder, number = Path(stem), 1
    while True:
        with suppress(FileExistsError):  # of two runs that start in one second, only one makes it
            folder.mkdir(parents=True)
            return folder
        number += 1
        folder = Path(f"{stem}-{number}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system releases the lock however the process ends."""
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"{folder} is in use by another process; wait for it to end, or stop it") from error
    try:
        yield
    finally:
        lock.release()


def refuse_used(folder: Path) -> None:
    if folder.is_file() or any(path.suffix != ".partial" and path.name != LOCK for path in folder.glob("*")):
        raise UserError(f"--out {folder} is not empty; choose another, or continue a run with --resume {folder}")


def rewind(folder: Path, step: int) -> None:
    """Cut the logs back to the end of `step`: later steps were not saved, and will be taken again."""
    for name in LOGS:
        with (folder / name).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n") and json.loads(line)["step"] <= step))


def record(config: Config) -> str:
    """The text of config.yaml. Clip bounds that are the algorithm's own stay null, and so follow an edit of it."""
    usual = ALGORITHMS[config.algorithm]
    own = [key for key in ("clip_low", "clip_high") if getattr(config, key) == getattr(usual, key)]
    text = config.to_yaml()
    for key in own:
        text = re.sub(rf"(?m)^{key}: (.*)$", rf"{key}: null  # the algorithm's own: \1 for {config.algorithm}", text)
    return text
