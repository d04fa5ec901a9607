"""A run's folder: claiming it, the record of its settings, and cutting its logs back to a checkpoint."""

import json
import re
import time
from pathlib import Path

from ..config import Config
from ..errors import UserError
from ..grpo import ALGORITHMS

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


def record(config: Config) -> str:
    """The text of config.yaml. Clip bounds that are the algorithm's own stay null, and so follow an edit of it."""
    usual = ALGORITHMS[config.algorithm]
    own = [key for key in ("clip_low", "clip_high") if getattr(config, key) == getattr(usual, key)]
    text = config.to_yaml()
    for key in own:
        text = re.sub(rf"(?m)^{key}: (.*)$", rf"{key}: null  # the algorithm's own: \1 for {config.algorithm}", text)
    return text
