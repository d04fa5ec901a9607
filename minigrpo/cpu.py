"""What only a CPU needs: linear layers for x86 that save 5% to 10% of a step, and handing memory back to the system.

`with_layers(model, prepacked)` gives a second model on the same weights, and leaves the first as it is.
"""

import copy
import ctypes
import platform
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


def has(feature: str) -> bool:
    """Whether the CPU has an instruction set. Older versions of torch tell only through private functions."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature))
    return getattr(torch.cpu, f"_is_{feature}_supported", lambda: False)()


AMD = has("sse4a")  # no Intel CPU has it
GLIBC = platform.libc_ver()[0] == "glibc"


def trim_heap() -> None:
    """Hand free memory back between two kinds of work, since the tensors of one fit badly in the gaps of the other."""
    if GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


class PackedLinear(nn.Module):
    """A linear layer's weights, with a faster way to multiply by them."""

    def __init__(self, layer: "Linear", multiply: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weight: Tensor = layer.weight
        self.bias: Tensor | None = layer.bias
        self.multiply = multiply

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x)


Linear = nn.Linear | PackedLinear


def with_layers(module: M, change: Callable[[Linear], nn.Module]) -> M:
    """A copy of the module that shares its weights, and has `change(layer)` in place of each linear layer."""
    children, other = dict(module.named_children()), copy.copy(module)
    changed = {name: change(child) for name, child in children.items() if isinstance(child, Linear)}
    other._modules = {name: changed.get(name) or with_layers(child, change) for name, child in children.items()}
    return other


def prepacked(layer: Linear) -> Linear:
    """Lay the matrix out for oneDNN once, and not at every decode step. The copy gets no gradient and no updates."""
    if isinstance(layer, PackedLinear) or not can_prepack(layer.weight):
        return layer
    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
    return PackedLinear(layer, partial(onednn_linear, packed, layer.bias))


def onednn_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def can_prepack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and has("avx2")):
        return False
    if not all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight")):
        return False  # they are private, so a version of torch may lack them
    return weight.dtype == torch.float32 or has("avx512_bf16")


def stored_in_fp16(layer: Linear) -> Linear:
    """For a frozen fp32 layer whose values fit in fp16, as a bf16 checkpoint's do. FBGEMM still computes in fp32.

    The result is the same, and half as many bytes are read, which is most of what a decode step costs.
    """
    if not fits_fp16(layer.weight):
        return layer
    packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)
    return PackedLinear(layer, lambda x: Fp16Linear.apply(x, layer.weight, packed))


class Fp16Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, packed: Any) -> Tensor:
        context.weight = weight  # the backward pass reads the fp32 matrix
        return torch.ops.quantized.linear_dynamic_fp16(x, packed)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # `@` calls MKL, which is faster than oneDNN on Intel, and can be half as fast on AMD.
        return onednn_linear(context.weight.T, None, gradient) if AMD else gradient @ context.weight, None, None


def fits_fp16(weight: Tensor) -> bool:
    if weight.dtype != torch.float32 or not can_prepack(weight) or torch.backends.quantized.engine != "x86":
        return False
    smallest_step = 2.0**-24  # of fp16; only weights near 0 are rounded to it
    exact = ((part.half() - part).abs().max() <= smallest_step for part in weight.split(1024))
    return hasattr(torch.ops.quantized, "linear_prepack_fp16") and all(exact)
