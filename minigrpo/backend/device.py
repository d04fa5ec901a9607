"""The choice of device and precision, a clock that waits for a GPU, and CUDA graphs."""

import os
import re
import time
from collections.abc import Callable

import torch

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
    # cuBLAS keeps a workspace for each stream, and streams are reused. Cleared like this, each graph has its own.
    torch._C._cuda_clearCublasWorkspaces()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    torch._C._cuda_clearCublasWorkspaces()
    return graph.replay
