"""The choice of device and precision, a clock that waits for a GPU, and CUDA graphs."""

import os
import time
from collections.abc import Callable

import torch

from ..errors import UserError

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def choose_device(name: str | None) -> torch.device:
    """The named device, or the best there is, made ready for use."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name = name or next(kind for kind in present if present[kind])
    kind, _, index = name.partition(":")
    indices = map(str, range(torch.cuda.device_count())) if kind == "cuda" else ()
    if not present.get(kind) or index not in ("", *indices):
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
