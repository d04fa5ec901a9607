"""The settings that name files: making them absolute, and finding them again after a project has moved."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backend.files import digest
from ..config import Config
from ..errors import read_json, say

PATH_SETTINGS = ("task", "model", "data", "eval_data", "db", "general")


def changed(value: Any, change: Callable[[str], str]) -> Any:
    """A setting's value, with `change` applied to each text that may be a path, alone or as FILE.py:NAME."""
    if isinstance(value, list):
        return [changed(item, change) for item in value]
    if not isinstance(value, str):
        return value
    file, colon, name = value.partition(".py:")
    return f"{change(f'{file}.py')}:{name}" if colon else change(value)


def with_paths(config: Config, change: Callable[[str], str]) -> Config:
    settings = {key: changed(getattr(config, key), change) for key in PATH_SETTINGS}
    # A bare word may be both a value and the name of a folder, so these count as files only if they have a dot.
    settings["task"] = settings["task"] if "." in str(config.task) else config.task
    reward = {key: changed(value, change) if "." in str(value) else value for key, value in config.reward.items()}
    return replace(config, **settings, reward=reward)


def absolute(value: Any) -> Any:
    """Text that names a file, made to name it from any folder."""
    return changed(value, lambda path: os.path.abspath(path) if os.path.exists(path) else path)


def relocated(config: Config, run: Path) -> Config:
    """A run's recorded settings, with each file where it is now."""
    here, inputs = run.resolve(), run / "checkpoint" / "inputs.json"
    record = read_json(inputs) if inputs.exists() else {}
    origin = record.get("folder", str(here))

    def moved_along(path: str) -> str:
        return os.path.normpath(here / os.path.relpath(path, origin))

    # Where a file beside the run has other content than the run began with, the run was put into another project.
    beside = {Path(moved_along(name)): content for name, content in record.get("sha256", {}).items()}
    own_project = origin == str(here) or all(digest(f) == content for f, content in beside.items() if f.is_file())

    def found(path: str) -> str:
        if not os.path.isabs(path):
            return path
        tails = [Path(*Path(path).parts[start:]) for start in range(1, len(Path(path).parts))]
        nearby = [str(folder / tail) for tail in tails for folder in (*here.parents, Path.cwd())]
        place = next(filter(os.path.exists, [*[moved_along(path)] * own_project, path, *nearby]), path)
        if place != path:
            say(f"using {place} for {path}")
        return place

    return with_paths(config, found)
