"""Where a step's lines go: metrics.jsonl, samples.jsonl, the progress bar, and TensorBoard or Weights & Biases."""

import importlib
import json
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..backend.files import append_lines, read_lines
from ..backend.setup import Setup
from ..config import Config
from ..errors import UserError, say
from .alerts import alerts

Line = dict[str, Any]
METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"


class Log:
    def __init__(self, setup: Setup, folder: Path, done: int, last: int, warm: bool, stack: ExitStack) -> None:
        """Open the logs after step `done`. `stack` closes the progress bar and the trackers."""
        config, self.folder, self.warm = setup.config, folder, warm
        folder.mkdir(exist_ok=True)
        rewind(folder, done)
        self.history, self.warned = list(read_lines(folder / METRICS)), set[str]()
        self.validation = config.validation
        self.could_warm_start = not config.warm_start and any(map(setup.task.right_answer, setup.splits["train"][:32]))
        self.trackers = [] if warm else [open_tracker(name, folder, config, done, stack) for name in config.trackers]
        self.bar = stack.enter_context(tqdm(total=last, initial=done, unit="step", smoothing=0.1))

    def write(self, line: Line, samples: list[Line]) -> None:
        append_lines(self.folder / SAMPLES, samples)
        append_lines(self.folder / METRICS, [line])
        self.history.append(line)
        for track in self.trackers:
            track(line)
        shown = ["loss"] if self.warm else ["reward", "kl", *self.validation]
        self.bar.set_postfix({name: line[name] for name in shown if name in line}, refresh=False)
        self.bar.update()
        for message in [] if self.warm else alerts(self.history, self.could_warm_start, self.validation):
            if message not in self.warned:
                self.warned.add(message)
                say(f"warning: {message}.")


def rewind(folder: Path, step: int) -> None:
    """Cut the logs back to the end of `step`: later steps were not saved, and will be taken again."""
    with (folder / METRICS).open("a+b") as file:
        file.seek(0)
        file.truncate(sum(len(line) for line in islice(file, step) if line.endswith(b"\n")))
    with (folder / SAMPLES).open("a+b") as file:
        file.seek(0)
        file.truncate(sum(len(line) for line in file if line.endswith(b"\n") and json.loads(line)["step"] <= step))


def tracker_library(name: str) -> Any:
    try:
        return importlib.import_module({"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}[name])
    except ImportError as error:
        raise UserError(f"--trackers {name} needs: pip install {name}") from error


def open_tracker(name: str, folder: Path, config: Config, done: int, stack: ExitStack) -> Callable[[Line], None]:
    """A function that records one line of metrics. `stack` closes the tracker."""
    if name == "wandb":
        identity = folder / "wandb_id"  # one for the run's whole life
        if not identity.exists():
            identity.write_text(uuid.uuid4().hex[:12])
        named = {"project": "minigrpo", "name": folder.name, "id": identity.read_text(), "resume": "allow"}
        run = tracker_library(name).init(**named, dir=folder, config=vars(config), allow_val_change=True)
        run = stack.enter_context(run)
        # wandb drops a line whose own step is not new, and after a crash the unsaved steps are taken again.
        run.define_metric("*", step_metric="step")
        return run.log
    writer = stack.enter_context(tracker_library(name).SummaryWriter(folder / "tensorboard", purge_step=done + 1))

    def record(line: Line) -> None:
        for key, value in line.items():
            if key != "step" and value is not None:
                writer.add_scalar(key, value, line["step"])

    return record
