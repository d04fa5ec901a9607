"""A run's folder: claiming a new one, and cutting an old one's logs back to its checkpoint."""

import json
import time
from pathlib import Path

from ..config import Config
from ..errors import UserError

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


def rewind(folder: Path, step: int) -> None:
    """Cut the logs back to the end of `step`: later steps were not saved, and will be taken again."""
    for name in LOGS:
        with (folder / name).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n") and json.loads(line)["step"] <= step))
