"""Optional copies of the metrics, in TensorBoard or Weights & Biases."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import UserError


def open_tracker(
    name: str, folder: Path, config: Config, done: int, stack: ExitStack
) -> Callable[[dict[str, Any]], None]:
    """A function that records one line of metrics. `stack` closes the tracker."""
    try:
        module = importlib.import_module({"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}[name])
    except ImportError as error:
        raise UserError(f"--trackers {name} needs: pip install {name}") from error
    if name == "wandb":
        run = stack.enter_context(module.init(project="minigrpo", name=folder.name, dir=folder, config=asdict(config)))
        return lambda line: run.log(line, step=line["step"])
    writer = stack.enter_context(module.SummaryWriter(folder / "tensorboard", purge_step=done + 1))

    def record(line: dict[str, Any]) -> None:
        for key, value in line.items():
            if key != "step" and value is not None:
                writer.add_scalar(key, value, line["step"])

    return record
