"""The settings that name files: making them absolute, and finding them again after a project has moved."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..backend.files import digest
from ..config import Settings
from ..errors import say
from ..evidence.record import Record


def with_paths(settings: Settings, change: Callable[[str], str]) -> Settings:
    """The settings, with `change` applied to each text that may be a path, alone or as FILE.py:NAME."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        if not isinstance(value, str):
            return value
        file, colon, name = value.partition(".py:")
        return f"{change(f'{file}.py')}:{name}" if colon else change(value)

    def if_dotted(value: Any) -> Any:
        """A bare word may be both a value and the name of a folder."""
        return changed(value) if "." in str(value) else value

    paths = {key: changed(settings[key]) for key in settings.keys() & {"model", "data", "eval_data", "db", "general"}}
    reward = {key: if_dotted(value) for key, value in settings.get("reward", {}).items()}
    return settings | paths | {"task": if_dotted(settings.get("task")), "reward": reward}


def absolute(path: str) -> str:
    """Text that names a file, made to name it from any folder."""
    return os.path.abspath(path) if os.path.exists(path) else path


def relocated(record: Record) -> Settings:
    """A run's settings, with each file where it is now."""
    here = record.run.resolve()
    origin = record.folder or str(here)

    def moved_along(path: str) -> str:
        try:
            return os.path.normpath(here / os.path.relpath(path, origin))
        except ValueError:  # on Windows it was on another drive than the run, so it did not move with the run
            return path

    # Where a file beside the run has other content than the run began with, the run was put into another project.
    beside = {Path(moved_along(name)): content for name, content in record.sha256.items()}
    own_project = origin == str(here) or all(digest(f) == content for f, content in beside.items() if f.is_file())

    def found(path: str) -> str:
        if not os.path.isabs(path):
            return path
        tails = [Path(*Path(path).parts[start:]) for start in range(1, len(Path(path).parts))]
        nearby = [str(folder / tail) for tail in tails for folder in (*here.parents, Path.cwd())]
        likeliest = [moved_along(path), path] if own_project else [path]
        place = next(filter(os.path.exists, likeliest + nearby), path)
        if place != path:
            say(f"using {place} for {path}")
        return place

    return with_paths(record.settings, found)
