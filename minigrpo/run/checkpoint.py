"""checkpoint/state.safetensors: the trained weights in fp32 and their moments, with the step and a checksum.

Random numbers and the order of the data follow from (seed, step), so a run needs no other state to continue exactly.
A script may have some: its optimizer's, and a `state`. That is pickled in own-STEP.pt, which is in place first.
"""

import pickle
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..backend.export import save_file
from ..backend.files import digest, drafted
from ..errors import UserError
from ..evidence.record import FORMAT
from ..huggingface import read_into, read_tensors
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


def check_whole(folder: Path) -> None:
    if (folder / STATE).exists():
        step = last_step(folder)
        with safe_open(folder / STATE, "pt") as file:
            written, own = file.metadata().get("checksum"), file.metadata().get("own")
        if own and not (own_file(folder, step).is_file() and digest(own_file(folder, step)) == own):
            raise UserError(f"{own_file(folder, step)} is damaged or gone; restore it from a copy")
        tensors = read_tensors([folder / STATE])
        if not (checksum(tensors, step) == written if written else all(t.isfinite().all() for _, t in tensors)):
            raise UserError(f"{folder / STATE} is damaged: it no longer holds what was saved; restore it from a copy")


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

    An optimizer's tensors and numbers are loaded with `weights_only`. Unpickling anything else could run code, so this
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


def weights(folder: Path) -> dict[str, Tensor]:
    tensors = read_tensors([folder / STATE])
    return {name.removeprefix("weight/"): tensor for name, tensor in tensors if name.startswith("weight/")}


def restore(folder: Path, state: dict[str, Tensor]) -> None:
    """Fill these tensors with those that were saved under their names."""
    # The first release saved no head if config.json tied it to the embedding, even where the model stored its own.
    head = {name: tensor for name, tensor in state.items() if name.endswith("/head.weight")}
    if head and not any(read_tensors([folder / STATE], head)):
        read_into({name.replace("/head.", "/embedding."): state.pop(name) for name in head}, [folder / STATE])
    read_into(state, [folder / STATE])
