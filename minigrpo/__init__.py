"""GRPO from scratch. To learn how it works, start at trainer.py."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import released
from .config import Config
from .errors import UserError
from .task import Answer, Example, Probes, Score, Task, load_task

if TYPE_CHECKING:
    from .run.asking import load
    from .run.training import train

__all__ = ["Answer", "Config", "Example", "Probes", "Score", "Task", "UserError", "load", "load_task", "train"]


def __getattr__(name: str) -> Any:
    """`train` and `load` are imported on first use, so that scoring text never waits for torch."""
    if module := {"train": "training", "load": "asking"}.get(name):
        return getattr(import_module(f"minigrpo.run.{module}"), name)
    if name in (*released.MOVED, "rewards"):
        return import_module(f"minigrpo.{name}")
    raise AttributeError(f"module 'minigrpo' has no attribute {name!r}")
