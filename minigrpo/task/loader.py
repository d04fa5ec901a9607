"""Finds the class of the task that a config names."""

import importlib
import pkgutil
from dataclasses import replace
from pathlib import Path

from ..config import Config, unknown
from ..errors import UserError, say
from .contract import Example, Task
from .functions import RewardFunctions
from .user_code import import_file


def shipped_tasks() -> dict[str, bool]:
    """The tasks in minigrpo's own rewards/. True marks a built-in package, and False a file that a user dropped in."""
    rewards = importlib.import_module("minigrpo.rewards")
    return {module.name: module.ispkg for module in pkgutil.iter_modules(rewards.__path__)}


def task_file(name: str) -> Path | None:
    """The user's file that `--task name` means: a path, or rewards/NAME.py in the current folder.

    A built-in task's name always means that task, whatever files lie in the current folder.
    """
    if name.endswith(".py"):
        return Path(name)
    dropped_in = Path("rewards", f"{name}.py")
    return dropped_in if dropped_in.is_file() and not shipped_tasks().get(name) else None


def with_system(examples: list[Example], config: Config) -> list[Example]:
    """Under `--system`, each prompt is a chat that opens with that message, or with none if it is empty."""
    if config.system is None:
        return examples
    opening = [{"role": "system", "content": config.system}] if config.system else []
    chats = ([{"role": "user", "content": e.text}] if isinstance(e.messages, str) else e.messages for e in examples)
    kept = ([message for message in chat if message["role"] != "system"] for chat in chats)
    return [replace(example, messages=opening + chat) for example, chat in zip(examples, kept, strict=True)]


def task_class(config: Config) -> type[Task]:
    """The one `Task` subclass in the module that `task` (or `reward.parser`) names; or the user's reward functions."""
    name, names = config.task or config.reward.get("parser"), shipped_tasks()
    if "functions" in config.reward:
        if name:
            raise UserError(f"give either --task {name} or reward functions, not both")
        return RewardFunctions
    if not name:
        raise UserError(f"give --task ({', '.join(names)} or a .py file), or --data with --reward FILE.py:NAME")
    if path := task_file(str(name)):
        module = import_file(path)
    elif name in names:
        module = importlib.import_module(f"minigrpo.rewards.{name}")
        if (namesake := Path("rewards", f"{name}.py")).is_file():
            say(f"warning: {name} is the built-in task. To use {namesake}, give --task {namesake}.")
    else:
        raise unknown("task", name, names)
    classes = [c for c in vars(module).values() if isinstance(c, type) and issubclass(c, Task)]
    classes = [c for c in classes if c.__module__ == module.__name__]
    if len(classes) != 1:
        raise UserError(f"{name} must define one subclass of minigrpo.Task, but defines {len(classes)}")
    return classes[0]
