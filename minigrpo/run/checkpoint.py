"""checkpoint/state.safetensors: the trained weights in fp32 and AdamW's moments, with the step in its header.

Random draws and the order of the data follow from (seed, step), so a run needs no other state to continue exactly.
"""

import shutil
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..backend.files import drafted
from ..backend.huggingface import save_file
from ..backend.optimizer import Optimizer
from ..backend.setup import Setup
from ..errors import UserError
from ..evidence.record import FORMAT

STATE = Path("checkpoint", "state.safetensors")


def last_step(folder: Path) -> int:
    """0 if none was saved."""
    if not (folder / STATE).exists():
        if (folder / "model").exists():
            raise UserError(f"{folder / STATE} is gone, and starting over would overwrite {folder / 'model'}")
        return 0
    try:
        with safe_open(folder / STATE, "pt") as file:
            return int(file.metadata()["step"])
    except SafetensorError as error:
        raise UserError(f"cannot read {folder / STATE}: {error}") from error


def check_space(folder: Path, setup: Setup, on_the_way: bool) -> None:
    """A checkpoint is three copies of what is trained, and its successor is whole before it goes. Then model/."""
    config, (parameters, in_adapters) = setup.config, setup.footprint().parameters()
    model_bytes, checkpoint_bytes = 4 * parameters, 3 * 4 * (in_adapters or parameters)
    stages = 2 if config.warm_start and not (on_the_way or (folder / "warm").exists()) else 1
    needed = stages * (checkpoint_bytes + model_bytes)
    saves_twice = on_the_way or 0 < config.save_every < config.steps
    if saves_twice and not (folder / STATE).exists():
        needed += checkpoint_bytes
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise UserError(f"{folder} has {free / 1e9:.1f} GB free, and saving needs {needed / 1e9:.1f} GB; see --out")


def save(folder: Path, optimizer: Optimizer, step: int) -> None:
    try:
        with drafted(folder / STATE.parent) as draft:
            save_file(optimizer.state(), draft / STATE.name, metadata={"format": str(FORMAT), "step": str(step)})
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot save step {step} in {folder}, whose last checkpoint is unharmed: {error}") from error


def restore(folder: Path, optimizer: Optimizer, stand_ins: dict[str, str]) -> None:
    for key, tensor in optimizer.state().items():
        kind, name = key.split("/")
        # Opened anew for each tensor: what has been read stays in memory while the file is open.
        with safe_open(folder / STATE, "pt") as file:
            tensor.copy_(file.get_tensor(key if key in file.keys() else f"{kind}/{stand_ins[name]}"))  # noqa: SIM118
    optimizer.publish()
