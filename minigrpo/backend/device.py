"""The choice of device and precision, and connecting the processes that torchrun started."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import torch
import torch.distributed as dist

from .. import cpu, distributed
from ..errors import UserError

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
OLDER_CARDS = "https://download.pytorch.org/whl/cu126"  # has kernels for the GTX 10xx and the V100


def choose_device(name: str | None) -> torch.device:
    """The named device, or else CUDA or the CPU, made ready for use. MPS is untested, so it must be asked for."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name = name or ("cuda" if present["cuda"] else "cpu")
    kind, _, index = name.partition(":")
    indices = map(str, range(torch.cuda.device_count())) if kind == "cuda" else ()
    if not present.get(kind) or index not in ("", *indices):
        raise UserError(f"--device {name} is not available; this machine has {', '.join(filter(present.get, present))}")
    if kind == "cuda":
        processes, cards = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if index and processes > 1:
            raise UserError(
                f"--device {name} would put all {processes} processes on one card. Give --device cuda, and choose"
                " the cards with CUDA_VISIBLE_DEVICES"
            )
        if processes > cards:
            raise UserError(f"each of the {processes} processes needs a card of its own, and torch finds {cards}")
        card = int(index or os.environ.get("LOCAL_RANK", "0"))
        require_kernels(card)
        torch.cuda.set_device(card)
    return torch.device(name)


def require_kernels(card: int) -> None:
    """Kernels for sm_XY run on X.Y and later cards of the same X. Those for compute_XY compile for any later card."""
    major, minor = torch.cuda.get_device_capability(card)
    has, built = 10 * major + minor, re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not built or any(int(n) <= has and (kind == "compute" or int(n) // 10 == major) for kind, n in built):
        return
    advice = "the newest torch, built for the newest CUDA that your driver takes"
    if has < min(int(n) for _, n in built):
        advice = f"one built for CUDA 12.6: pip install --force-reinstall torch --index-url {OLDER_CARDS}"
    raise UserError(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(card)} (compute capability"
        f" {major}.{minor}). Give --device cpu, or install {advice}"
    )


def best_precision(device: torch.device) -> str:
    """bf16 where the hardware multiplies it. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if device.type == "cpu" and cpu.has("avx512_bf16") else "fp32"


@contextmanager
def joined(device: str) -> Iterator[None]:
    """Connect to the other processes, if there are any."""
    if distributed.count() == 1 or dist.is_initialized():
        yield
        return
    # AdamW imports this on first use. If the group exists by then, the module keeps it in its default arguments,
    # and gloo's threads outlive the interpreter, which now and then aborts the exit.
    import_module("torch.distributed.nn")
    # Objects go through gloo, which raises if a process has left. In NCCL the others would hang, and could not save.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
