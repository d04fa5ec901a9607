"""GRPO from scratch. To learn how it works, start at trainer.py."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import released
from .config import Config
from .errors import UserError
from .task import Example, Probes, Score, Task, load_task

if TYPE_CHECKING:
    from .run.training import train

__all__ = ["Config", "Example", "Probes", "Score", "Task", "UserError", "load_task", "train"]


def __getattr__(name: str) -> Any:
    """`train` is imported on first use, so that scoring text never waits for torch."""
    if name == "train":
        return import_module("minigrpo.run.training").train
    if name in (*released.MOVED, "rewards"):
        return import_module(f"minigrpo.{name}")
    raise AttributeError(f"module 'minigrpo' has no attribute {name!r}")
