"""Where a step's lines go: metrics.jsonl, samples.jsonl, and any copy in TensorBoard or Weights & Biases."""

import importlib
import json
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..config import Config, every_setting
from ..errors import UserError

Line = dict[str, Any]
METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"


@dataclass(frozen=True)
class Entry:
    """What the logs get for one step."""

    metrics: Line
    samples: list[Line]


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
        run = tracker_library(name).init(**named, dir=folder, config=every_setting(config), allow_val_change=True)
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
