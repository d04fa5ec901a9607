"""Faster products with a model's matrices on an x86 CPU, as layers that stand in for its `nn.Linear`s.

    fast = with_matrices(model, prepacked)

gives a second model on the same weights. The first stays as it is.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .device import cpu_has

FP16_RESOLUTION = 2.0**-24  # its smallest step, which only weights near 0 are rounded to
AMD = cpu_has("sse4a")  # no Intel CPU has it

M = TypeVar("M", bound=nn.Module)


class Product(nn.Module):
    """Has a layer's weights, and another way to multiply with them."""

    def __init__(self, layer: "Matrix", multiply: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weight: Tensor = layer.weight
        self.bias: Tensor | None = layer.bias
        self.multiply = multiply

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x)


Matrix = nn.Linear | Product


def with_matrices(module: M, change: Callable[[Matrix], nn.Module]) -> M:
    """A copy of the module that shares its weights, and has `change(matrix)` in place of each matrix."""
    children = dict(module.named_children())
    matrices = {name: change(child) for name, child in children.items() if isinstance(child, Matrix)}
    other = copy.copy(module)
    other._modules = {name: matrices.get(name) or with_matrices(child, change) for name, child in children.items()}
    return other


def prepacked(layer: Matrix) -> Matrix:
    """Lay the matrix out for oneDNN once, and not at every decode step. The copy has no gradient, and no updates."""
    if isinstance(layer, Product) or not can_prepack(layer.weight):
        return layer
    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
    return Product(layer, partial(onednn_linear, packed, layer.bias))


def onednn_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def can_prepack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and cpu_has("avx2")):
        return False
    if not all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight")):
        return False  # they are private, so a version of torch may lack them
    return weight.dtype == torch.float32 or cpu_has("avx512_bf16")


def from_fp16(layer: Matrix) -> Matrix:
    """For a frozen fp32 matrix of bf16 values, which fit in fp16. FBGEMM stores them so and still computes in fp32.

    The result is the same, and half as many bytes are read, which is most of what a decode step costs.
    """
    if not fits_fp16(layer.weight):
        return layer
    packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)
    return Product(layer, lambda x: Fp16Product.apply(x, layer.weight, packed))


class Fp16Product(torch.autograd.Function):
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
    exact = ((part.half() - part).abs().max() <= FP16_RESOLUTION for part in weight.split(1024))
    return hasattr(torch.ops.quantized, "linear_prepack_fp16") and all(exact)
