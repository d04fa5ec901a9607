"""The choice of device and precision, and the thin wrappers that make each device fast."""

import ctypes
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import UserError

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
GLIBC = platform.libc_ver()[0] == "glibc"


def choose_device(name: str | None) -> torch.device:
    """The named device, or the best there is, made ready for use."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name = name or next(kind for kind in present if present[kind])
    kind, _, index = name.partition(":")
    if not present.get(kind) or (
        index and not (kind == "cuda" and index in map(str, range(torch.cuda.device_count())))
    ):
        raise UserError(f"--device {name} is not available; this machine has {', '.join(filter(present.get, present))}")
    if kind == "cuda":
        torch.cuda.set_device(int(index or os.environ.get("LOCAL_RANK", "0")))
    if kind == "cpu":
        keep_freed_memory()
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # large tensors get 2 MB pages, and 1/512 of the faults
        # oneDNN and torch each keep the kernels of the last 1,024 shapes, about 1 GB, and few of our shapes recur.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "64")
    return torch.device(name)


def best_precision(device: torch.device) -> str:
    """bf16 where the hardware multiplies it. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def keep_freed_memory() -> None:
    """Stop glibc from handing freed tensors back to the kernel: fresh pages are ten times slower to touch.

    Tensors over 32 MB still go back. Kept, their gaps are split by small blocks, and the heap grows at every step.
    """
    if GLIBC:
        m_trim_threshold, m_mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_threshold, 32 * 2**20)
        libc.mallopt(m_trim_threshold, -1)


@contextmanager
def own_heap(device: torch.device) -> Iterator[None]:
    """Hand the heap's gaps back before and after: learning's tensors fit badly into those that sampling leaves."""
    trim = ctypes.CDLL(None).malloc_trim if device.type == "cpu" and GLIBC else lambda _: 0
    trim(0)
    yield
    trim(0)


def clock() -> float:
    """Seconds, read once the GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def prepacked(model: nn.Module) -> Iterator[None]:
    """On an x86 CPU, lay the matrices out for oneDNN once, and not at every decode step. There are no gradients inside.

    The packed copies last only as long as the block, so they cannot go stale.
    """

    def linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and can_prepack(layer.weight)]
    try:
        for layer in layers:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
            vars(layer)["forward"] = partial(linear, weight, layer.bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def can_prepack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()):
        return False
    return weight.dtype == torch.float32 or torch.cpu._is_avx512_bf16_supported()


def cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    """Record the kernels that `step` launches, and return the function that replays them. Runs `step` once."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # libraries allocate and compile on first use, which a recording does not allow
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    return graph.replay
