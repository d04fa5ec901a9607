"""Data parallelism under `torchrun`. With one process, `share` and `gather` return what they are given.

Each process samples its share of the prompts, receives all the groups, and computes the gradient of its share of them.
The caller starts the process group.
"""

import os
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from .errors import UserError

T = TypeVar("T")


class FailedElsewhere(UserError):
    """Another process met a `UserError`, and sent its message."""


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    """Rank 0 is the process that prints and writes."""
    return int(os.environ.get("RANK", 0))


def share(items: list[T]) -> list[T]:
    """This process's part of a list that all of them hold."""
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]


def gather(items: list[T]) -> list[T]:
    """The parts of all processes, joined in order. If one of them sends a `FailedElsewhere`, all of them raise it."""
    if count() == 1:
        return items
    parts: list[Any] = [None] * count()
    dist.all_gather_object(parts, items)
    items = [item for part in parts for item in part]
    if failure := next((item for item in items if isinstance(item, FailedElsewhere)), None):
        raise failure
    return items


def add_up(tensor: Tensor) -> None:
    """Replace the tensor with its sum over the processes."""
    if count() > 1:
        reachable = tensor.cpu() if tensor.is_mps else tensor  # gloo takes no MPS tensor
        dist.all_reduce(reachable)
        tensor.copy_(reachable)
