"""Worker processes that can die.

SQLite's progress handler is silent while a statement is being prepared and inside one long function call, so only
ending the process enforces a deadline. These are plain subprocesses: `multiprocessing` would run the user's script
again in each of them, and load torch.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from . import sandbox
from .sandbox import Limits, Outcome
from .snapshots import Snapshots

T = TypeVar("T")
U = TypeVar("U")


class Workers:
    """Call `run` from inside `map`: each of its threads has a process of its own."""

    def __init__(self, limits: Limits, count: int, scratch: Path) -> None:
        self.limits, self.snapshots = limits, Snapshots(scratch)
        self.threads = ThreadPoolExecutor(count or min(8, os.cpu_count() or 1))
        self.processes: dict[int, Any] = {}  # by thread

    def map(self, function: Callable[[T], U], items: Iterable[T], progress: str = "") -> dict[T, U]:
        """Each distinct item's result. With `progress`, work that lasts over a second shows a bar of that name."""
        distinct = list(dict.fromkeys(items))
        results: Iterable[U] = self.threads.map(function, distinct)
        if progress:
            results = tqdm(results, progress, len(distinct), leave=False, delay=1)
        return dict(zip(distinct, results, strict=True))

    def steadily(self, work: Callable[[], U]) -> U:
        """The result of `work`, done again if a database changed under it."""
        while True:
            result = work()
            if not self.snapshots.take():
                return result

    def run(self, path: Path, sql: str) -> Outcome:
        thread = threading.get_ident()
        if thread not in self.processes or self.processes[thread].poll() is not None:
            self.processes[thread] = start()
            weakref.finalize(self, stop, self.processes[thread])
        process = self.processes[thread]
        deadline = time.monotonic() + self.limits.max_seconds
        try:
            pickle.dump((self.snapshots.readable(path), sql, self.limits), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            stop(self.processes.pop(thread))
            late = time.monotonic() > deadline
            return Outcome(error=f"took more than {self.limits.max_seconds:g} s" if late else "it crashed SQLite")


def start() -> Any:
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {sandbox.__name__} import serve; serve()"
    command = [sys.executable, "-I", "-c", code, *sys.path]
    # In its own session, or its own group on Windows, Ctrl-C does not reach it and turn a step's queries into errors.
    apart: Any = {"start_new_session": True, "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
    process: Any = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **apart
    )
    pickle.load(process.stdout)  # wait until it is ready, so that starting up counts against no query
    return process


def stop(process: Any) -> None:
    process.kill()
    with suppress(OSError), process:  # closes its pipes and waits for it
        pass
