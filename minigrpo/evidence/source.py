"""The code that makes a run's figures: the text of the core, and digests of the reward's and the user's files."""

import hashlib
import inspect
import linecache
import uuid
from functools import partial
from pathlib import Path
from typing import Any

from ..task import Task

# Read now, as they are imported: the user may be editing them for the next run while this one loads its data.
FILES = [path for path in sorted(Path(__file__).parents[1].glob("*.py")) if path.stem != "cli"]
CORE = {path.name: path.read_text(encoding="utf-8") for path in FILES}


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def described(function: Any) -> dict[str, str]:
    """The name of a function or class, and a digest of its file. The file is not copied, since it may hold a secret."""
    bound = ""
    if isinstance(function, partial):
        values = (*function.args, *function.keywords.values())
        function, bound = function.func, repr([value for value in values if isinstance(value, int | float | str)])
    named = inspect.unwrap(function) if hasattr(function, "__name__") else type(function)
    code = getattr(named, "__code__", None)
    file = code.co_filename if code else getattr(inspect.getmodule(named), "__file__", None) or ""
    linecache.checkcache(file)
    text = "".join(linecache.getlines(file)) or uuid.uuid4().hex  # code with no text is never taken for the same
    # The line tells two lambdas of one file apart.
    return {"name": named.__name__, "digest": short_digest(f"{text}{code and code.co_firstlineno}{bound}")}


def reward_source(task: Task) -> list[dict[str, str]]:
    """The task's classes, and its reward functions if it has some. A built-in task is known by its whole folder."""
    functions = getattr(task, "functions", None)
    sources = list(map(described, functions.values())) if isinstance(functions, dict) else []
    for kind in type(task).__mro__:
        if kind.__module__.startswith("minigrpo.rewards."):
            files = sorted(Path(inspect.getfile(kind)).parent.rglob("*.py"))
            text = "".join(file.read_text(encoding="utf-8") for file in files)
            sources.append({"name": kind.__name__, "digest": short_digest(text)})
        elif kind not in (Task, object):
            sources.append(described(kind))
    return sources
