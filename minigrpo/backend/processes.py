"""Several processes under `torchrun`. With one process, every function here is the identity."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the processes that `torchrun` started, if it did."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    # AdamW imports this on first use. Imported once the group exists, it keeps the group in its default arguments,
    # and gloo's threads then outlive the interpreter and now and then abort the exit.
    import_module("torch.distributed.nn")
    # Objects go through gloo, which raises if a process has left. In NCCL the others would hang, and could not save.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def leads() -> bool:
    """Whether this is the process that speaks and writes. It is known before the processes have joined."""
    return rank() == 0 and os.environ.get("RANK", "0") == "0"


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def share(items: list[T]) -> list[T]:
    """This process's part of a list that all of them hold."""
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]


def gather(items: list[T]) -> list[T]:
    """All the processes' parts, joined in order: the inverse of `share`."""
    if count() == 1:
        return items
    parts: list[Any] = [None] * count()
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def add_up(tensor: Tensor) -> None:
    """Replace the tensor with its sum over the processes."""
    if count() > 1:
        reachable = tensor.cpu() if tensor.is_mps else tensor  # gloo takes no MPS tensor
        dist.all_reduce(reachable)
        tensor.copy_(reachable)
