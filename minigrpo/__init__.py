"""GRPO from scratch. To learn how it works, start at trainer.py."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config import Config
from .errors import UserError
from .run.settings import load_task
from .task import Answer, Example, Probes, Score, Task

if TYPE_CHECKING:
    from . import cli
    from .run.asking import load
    from .run.training import train

__all__ = ["Answer", "Config", "Example", "Probes", "Score", "Task", "UserError", "cli", "load", "load_task", "train"]


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that scoring text never waits for torch."""
    if name == "cli":
        return import_module("minigrpo.cli")
    if module := {"train": "training", "load": "asking"}.get(name):
        return getattr(import_module(f"minigrpo.run.{module}"), name)
    raise AttributeError(f"module 'minigrpo' has no attribute {name!r}")
