"""GRPO from scratch. To learn how it works, start at trainer.py."""

from typing import TYPE_CHECKING, Any

from .config import Config
from .errors import UserError
from .task import Example, Probes, Score, Task, load_task

if TYPE_CHECKING:
    from .run import train

__all__ = ["Config", "Example", "Probes", "Score", "Task", "UserError", "load_task", "train"]


def __getattr__(name: str) -> Any:
    """`train` is imported on first use, so that scoring text never waits for torch."""
    if name != "train":
        raise AttributeError(name)
    from .run import train

    return train
