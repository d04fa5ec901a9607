"""Imports the Python file that holds a user's task or reward functions."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from ..errors import UserError


def import_file(path: Path) -> ModuleType:
    """Run a user's Python file. It can import the files beside it, but they hide no installed package."""
    spec = importlib.util.spec_from_file_location(f"minigrpo_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"there is no Python file {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"cannot import {path}: {type(error).__name__}: {error}") from error
    return module
