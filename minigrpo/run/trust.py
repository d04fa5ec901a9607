"""Decides which code a stored run may execute.

A run folder may come from anyone, so nothing in it can vouch for the Python that its config.yaml names, or for a pickle
in its checkpoint. What the user has named, trained or confirmed is therefore remembered outside it, in their cache.
"""

import hashlib
import os
from pathlib import Path

from ..config import Values, convert
from ..errors import UserError
from ..task.loader import task_file
from ..task.user_code import module_file

UNWRITTEN: set[Path] = set()  # entries that a read-only cache did not take; they last as long as this process


class Untrusted(UserError):
    """A run would execute code that the user has not allowed. The `flags` allow it, as `keyword` does in Python."""

    def __init__(self, problem: str, flags: list[str], keyword: str) -> None:
        super().__init__(f"{problem} If you trust it, pass {keyword}")
        self.problem, self.flags = problem, flags


def entry(key: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "minigrpo", "trusted", hashlib.sha256(os.fsencode(key)).hexdigest())


def remember(key: str) -> None:
    try:
        entry(key).parent.mkdir(parents=True, exist_ok=True)
        entry(key).touch()
    except OSError:
        UNWRITTEN.add(entry(key))


def is_remembered(key: str) -> bool:
    return entry(key) in UNWRITTEN or os.path.exists(entry(key))


def code_in(settings: Values) -> dict[str, list[str]]:
    """The Python that the settings name, with its `keys`: the reward functions, or else a task's file."""
    reward = settings.get("reward", {})
    if "functions" in reward:
        specs = convert(reward["functions"] or [], list[str], "reward.functions")
        return {spec: keys(*spec.rsplit(":", 1)) for spec in specs}
    name = settings.get("task") or reward.get("parser")
    file = task_file(str(name)) if name else None
    return {str(file): keys(str(file))} if file else {}


def keys(source: str, function: str = "") -> list[str]:
    """The names under which the permission to run this code is stored.

    A file has two: its inode and timestamps, which survive moving its folder, and its path, which survives an edit.
    We do not hash the content, because a sender could copy a trusted file and put their own `__init__.py` beside it.
    """
    if source.endswith(".py"):
        file = Path(source).resolve()
        if not file.is_file():  # nothing can run, and importing it will say that it is missing
            return []
    else:
        file, function = Path(module_file(source) or ""), f"{source}:{function}"
        if not file.is_file():  # such as a module that is built into Python
            return [function]
    status = file.lstat()
    return [f"{status.st_ino} {status.st_ctime_ns} {status.st_mtime_ns}:{function}", f"{file}:{function}"]


def allow_code(named: Values, is_own: bool) -> None:
    """Remember the code that the user has named.

    A file that they named only to open a stored run is not their own. It is allowed until it changes, because
    unpacking a second download could replace it.
    """
    for some in code_in(named).values():
        for key in some if is_own else some[:1]:
            remember(key)


def require_allowed(settings: Values) -> None:
    code = code_in(settings)
    if unnamed := [name for name, some in code.items() if some and not any(map(is_remembered, some))]:
        problem = (
            f"the run would execute {', '.join(unnamed)}, which you have not named yourself. Read that code first."
        )
        if "functions" in settings.get("reward", {}):
            raise Untrusted(problem, ["--reward", *code], f"reward={list(code)!r}")
        raise Untrusted(problem, ["--task", *code], f"task={unnamed[0]!r}")
