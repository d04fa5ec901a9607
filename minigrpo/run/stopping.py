"""Stopping a run between two steps, and the command that continues it."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..backend import processes


def launcher() -> list[str]:
    """How this user starts training."""
    script = sys.argv[0]
    if Path(script).name != "train.py":
        return ["minigrpo-train"]
    return (
        ["python", script] if processes.count() == 1 else ["torchrun", f"--nproc-per-node={processes.count()}", script]
    )


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a request to stop after this step. A second Ctrl-C stops at once."""
    stop = threading.Event()

    def request(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()
        os.write(2, b"\nfinishing this step, then saving; Ctrl-C again quits without saving\n")

    in_main = threading.current_thread() is threading.main_thread()  # no other may handle signals
    previous = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM) if in_main}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
