"""GRPO from scratch. To learn how it works, read train.py, and then trainer.py."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from train import train

    from . import cli
    from .config import Config
    from .errors import UserError
    from .run.asking import load
    from .run.settings import load_task
    from .task import Answer, Example, Probes, Score, Task

__all__ = ["Answer", "Config", "Example", "Probes", "Score", "Task", "UserError", "cli", "load", "load_task", "train"]

HOMES = dict.fromkeys(["Answer", "Example", "Probes", "Score", "Task"], "task")
HOMES |= {"Config": "config", "UserError": "errors", "load_task": "run.settings"}
HOMES |= {"load": "run.asking", "train": "run.train"}


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that the core loads alone, and scoring text never waits for torch."""
    if name == "cli":
        return import_module("minigrpo.cli")
    if name in HOMES:
        return getattr(import_module(f"minigrpo.{HOMES[name]}"), name)
    raise AttributeError(f"module 'minigrpo' has no attribute {name!r}")
