"""checkpoint/state.safetensors: the trained weights in fp32 and their moments, with the step and a checksum.

Random draws and the order of the data follow from (seed, step), so a run needs no other state to continue exactly.
A script may have some: its optimiser's, and a `state`. That is pickled in own-STEP.pt, which is in place first.
"""

import pickle
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..backend.files import digest, drafted
from ..backend.huggingface import save_file
from ..backend.setup import Setup
from ..errors import UserError
from ..evidence.record import FORMAT
from . import trust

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
    except (SafetensorError, TypeError, KeyError, ValueError) as error:
        raise UserError(f"cannot read {folder / STATE}, which is damaged: {error}") from error


def own_file(folder: Path, step: int) -> Path:
    return folder / STATE.with_name(f"own-{step}.pt")


def checksum(tensors: Iterable[tuple[str, Tensor]], step: int) -> str:
    total = step
    for name, tensor in tensors:
        heading = zlib.crc32(f"{name}{[*tensor.shape]}".encode())
        total ^= zlib.crc32(tensor.detach().cpu().contiguous().numpy().data, heading)
    return str(total)


def stored(folder: Path, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    with safe_open(folder / STATE, "pt") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
    for name in names:
        with safe_open(folder / STATE, "pt") as file:  # what has been read stays in memory while the file is open
            yield name.removeprefix(prefix), file.get_tensor(name)


def check_whole(folder: Path) -> None:
    if (folder / STATE).exists():
        step = last_step(folder)
        with safe_open(folder / STATE, "pt") as file:
            written, own = file.metadata().get("checksum"), file.metadata().get("own")
        if own and not (own_file(folder, step).is_file() and digest(own_file(folder, step)) == own):
            raise UserError(f"{own_file(folder, step)} is damaged or gone; restore it from a copy")
        tensors = stored(folder)
        if not (checksum(tensors, step) == written if written else all(t.isfinite().all() for _, t in tensors)):
            raise UserError(f"{folder / STATE} is damaged: it no longer holds what was saved; restore it from a copy")


def check_space(folder: Path, setup: Setup, on_the_way: bool) -> None:
    """A checkpoint is three copies of what is trained, and its successor is whole before it goes. Then model/."""
    config, (parameters, in_adapters) = setup.config, setup.footprint().parameters()
    model_bytes, checkpoint_bytes = 4 * parameters, 3 * 4 * (in_adapters or parameters)
    stages = 2 if config.warm_start and not (on_the_way or (folder / "warm").exists()) else 1
    needed = stages * checkpoint_bytes + (stages if config.steps else 1) * model_bytes
    saves_twice = on_the_way or 0 < config.save_every < config.steps
    if saves_twice and not (folder / STATE).exists():
        needed += checkpoint_bytes
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise UserError(f"{folder} has {free / 1e9:.1f} GB free, and saving needs {needed / 1e9:.1f} GB; see --out")


def save(folder: Path, state: dict[str, Tensor], step: int, own: dict[str, Any]) -> None:
    header = {"format": str(FORMAT), "step": str(step), "checksum": checksum(state.items(), step)}
    try:
        with drafted(folder / STATE.parent) as draft:
            if own:
                with (path := draft / own_file(folder, step).name).open("wb") as file:
                    torch.save(own, file)
                header["own"] = digest(path)
                trust.remember(header["own"])
            save_file(state, draft / STATE.name, metadata=header)
    except UserError as error:
        raise UserError(f"cannot save step {step} in {folder}, whose last checkpoint is unharmed: {error}") from error
    for earlier in set((folder / STATE.parent).glob("own-*.pt")) - {own_file(folder, step)}:
        earlier.unlink()


def read_own(folder: Path, step: int) -> dict[str, Any]:
    """A script's part of the checkpoint.

    An optimiser's tensors and numbers are loaded with `weights_only`. Unpickling anything else could run code, so this
    user must have saved or confirmed the file.
    """
    path = own_file(folder, step)
    with suppress(pickle.UnpicklingError):
        own = torch.load(path, map_location="cpu", weights_only=True)
        if "states" not in own:
            return own
    if not trust.is_remembered(digest(path)):
        problem = (
            f"resuming would unpickle {path}, which can run any code. There is no record that you saved that file."
        )
        raise trust.Untrusted(problem, ["--trust-state"], "trust_state=True")
    return torch.load(path, map_location="cpu", weights_only=False)


def restore(folder: Path, state: dict[str, Tensor], stand_ins: dict[str, str]) -> None:
    """Fill these tensors with those that were saved under their names."""
    for key, tensor in state.items():
        kind, name = key.split("/")
        # Opened anew for each tensor: what has been read stays in memory while the file is open.
        with safe_open(folder / STATE, "pt") as file:
            found = key if key in file.keys() else f"{kind}/{stand_ins.get(name)}"  # noqa: SIM118
            if found not in file.keys() or file.get_slice(found).get_shape() != [*tensor.shape]:  # noqa: SIM118
                raise UserError(
                    f"{folder / STATE} is damaged, or is another model's: it has no {key} of the right shape"
                )
            tensor.copy_(file.get_tensor(found))
