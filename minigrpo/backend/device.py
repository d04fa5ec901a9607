"""The choice of device and precision, and the thin wrappers that make each device fast."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import UserError

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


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
    return torch.device(name)


def best_precision(device: torch.device) -> str:
    """bf16 where the hardware multiplies it. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if device.type == "cpu" and cpu_has("avx512_bf16") else "fp32"


def cpu_has(feature: str) -> bool:
    """Older versions of torch say so only through private functions. Where it cannot tell, the answer is no."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature))
    return getattr(torch.cpu, f"_is_{feature}_supported", lambda: False)()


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
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and can_prepack(layer.weight)]
    layers = [layer for layer in layers if "forward" not in vars(layer)]  # an outer block has packed the others
    try:
        for layer in layers:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
            vars(layer)["forward"] = partial(onednn_linear, weight, layer.bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def onednn_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def can_prepack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and cpu_has("avx2")):
        return False
    if not all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight")):
        return False  # they are private, so a version of torch may lack them
    return weight.dtype == torch.float32 or cpu_has("avx512_bf16")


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
