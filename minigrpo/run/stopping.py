"""What stops a run early, and the command that continues it."""

import os
import platform
import re
import shlex
import signal
import stat
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ..config import flag

GRACE_SECONDS = 10  # for a step to end in. torchrun and job schedulers kill about 30 s after their signal.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Abandoned(KeyboardInterrupt):
    """A signal cut a step short, at a moment when the weights were still those of the last finished one."""


class Stop:
    """Turns Ctrl-C, SIGTERM and a closed terminal into a request to stop. A second signal abandons the step."""

    def __enter__(self) -> "Stop":
        self.requested, self.process, self.over = False, os.getpid(), threading.Event()
        self.can_abandon: Callable[[], bool] | None = None
        self.timer = threading.Thread()
        in_main = threading.current_thread() is threading.main_thread()  # no other may handle signals
        # Under nohup, SIGHUP stays ignored.
        heeded = [n for n in SIGNALS if n in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(n) != signal.SIG_IGN]
        self.previous = {number: signal.signal(number, self.request) for number in heeded if in_main}
        return self

    def __exit__(self, *_: object) -> None:
        self.over.set()
        if self.timer.is_alive():
            self.timer.join()
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def request(self, number: int, _: object) -> None:
        if os.getpid() != self.process:  # a reward has forked this process, and now ends it
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == getattr(signal, "SIGHUP", None):
            leave_terminal()
        if self.requested:
            if self.can_abandon and self.can_abandon():
                raise Abandoned
            return
        self.requested = True
        with suppress(OSError):
            os.write(2, b"\nfinishing this step, then saving; Ctrl-C again drops this step and saves at once\n")
        if number != signal.SIGINT or int(os.environ.get("WORLD_SIZE", 1)) > 1:  # nobody is there to send a second
            self.timer = threading.Thread(target=self.insist, args=[number])
            self.timer.start()

    def insist(self, number: int) -> None:
        """Send the signal again and again, since a reward's clean-up may hang as well."""
        delay = GRACE_SECONDS
        while not self.over.wait(delay):
            if hasattr(signal, "pthread_kill"):  # only a signal to the main thread wakes it from a blocking call
                signal.pthread_kill(threading.main_thread().ident or 0, number)
            else:
                signal.raise_signal(number)
            delay = 2


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an error class for it. A CPU and MPS raise a plain RuntimeError."""
    said = re.search("out of memory|can't allocate memory|not enough memory", str(error))
    by_class = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return by_class or (isinstance(error, RuntimeError) and said is not None)


def leave_terminal() -> None:
    """Writing to a terminal that has closed raises an error, which must not get in the way of saving."""
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            if stat.S_ISCHR(os.fstat(descriptor).st_mode):
                os.dup2(nowhere.fileno(), descriptor)


def launcher() -> list[str]:
    """This process's command line, up to the script's own flags."""
    python, *script = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return [python, *script]
    count = os.environ.get("LOCAL_WORLD_SIZE", "1")
    return ["torchrun", f"--nproc-per-node={count}", *(word for word in script if word != "-u")]


def command_line(words: Sequence[str]) -> str:
    """The words, quoted so that the user can paste them into this system's shell."""
    if platform.system() != "Windows":
        return shlex.join(words)
    quoted = [subprocess.list2cmdline([word]) for word in words]
    # That leaves a word without spaces bare, where cmd.exe would take the & of R&D for the end of the command.
    return " ".join(f'"{word}"' if word[0] != '"' and set(word) & set("&|<>^()") else word for word in quoted)


def how_to_resume(command: Sequence[str], run: Path) -> str:
    if command:
        return command_line([*command, "--resume", str(run)])
    return f"resume it from Python, with the same arguments, out={str(run)!r} and resume=True (--resume {run})"


def how_to_restart(command: Sequence[str], run: Path, rate_setting: str, rate: float) -> str:
    if command:
        return command_line([*command, "--config", str(run / "config.yaml"), flag(rate_setting), f"{rate:g}"])
    return f"train from Python, with another `out` and {rate_setting}={rate:g}"
