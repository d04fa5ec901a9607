"""The settings that name files: making them absolute, and finding them again after a project has moved."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..config import Values
from ..evidence.record import Record


def with_paths(settings: Values, change: Callable[[str], str]) -> Values:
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


def relocated(record: Record, settings: Values) -> Values:
    """A stored run's settings. A file that is still at the same place relative to the run is taken from there."""

    def found(path: str) -> str:
        with suppress(ValueError):  # on Windows, a path on another drive has no relative form
            if record.folder and os.path.isabs(path):
                moved = os.path.normpath(record.run.resolve() / os.path.relpath(path, record.folder))
                return moved if os.path.exists(moved) else path
        return path

    return with_paths(settings, found)
