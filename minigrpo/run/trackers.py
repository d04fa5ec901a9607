"""Optional copies of the metrics, in TensorBoard or Weights & Biases."""

import importlib
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import UserError


def wandb_id(folder: Path) -> str:
    """One for the run's whole life. A run with no record of it has it in the name of wandb's own folder."""
    path, earlier = folder / "wandb_id", sorted(folder.glob("wandb/*run-*-*"))
    if not path.exists():
        path.write_text(earlier[-1].name.rpartition("-")[2] if earlier else uuid.uuid4().hex[:12])
    return path.read_text()


def open_tracker(
    name: str, folder: Path, config: Config, done: int, stack: ExitStack
) -> Callable[[dict[str, Any]], None]:
    """A function that records one line of metrics. `stack` closes the tracker."""
    try:
        module = importlib.import_module({"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}[name])
    except ImportError as error:
        raise UserError(f"--trackers {name} needs: pip install {name}") from error
    if name == "wandb":
        named = {"project": "minigrpo", "name": folder.name, "id": wandb_id(folder), "resume": "allow"}
        run = stack.enter_context(module.init(**named, dir=folder, config=asdict(config), allow_val_change=True))
        return lambda line: run.log(line, step=line["step"])
    writer = stack.enter_context(module.SummaryWriter(folder / "tensorboard", purge_step=done + 1))

    def record(line: dict[str, Any]) -> None:
        for key, value in line.items():
            if key != "step" and value is not None:
                writer.add_scalar(key, value, line["step"])

    return record
