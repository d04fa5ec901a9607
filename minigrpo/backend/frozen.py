"""Faster products with frozen fp32 matrices, on an x86 CPU.

A checkpoint's bf16 values fit in fp16. FBGEMM stores them so and still computes in fp32: the result is the same, and
half as many bytes are read, which is most of what a decode step costs. The backward pass reads the fp32 matrix.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .device import can_prepack, cpu_has, onednn_linear

FP16_RESOLUTION = 2.0**-24  # its smallest step, which only weights near 0 are rounded to
AMD = cpu_has("sse4a")  # no Intel CPU has it


class FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, packed: Any) -> Tensor:
        context.weight = weight
        return torch.ops.quantized.linear_dynamic_fp16(x, packed)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # `@` calls MKL, which is faster than oneDNN on Intel, and can be half as fast on AMD.
        return onednn_linear(context.weight.T, None, gradient) if AMD else gradient @ context.weight, None, None


def pack_frozen(model: nn.Module) -> None:
    """Give each matrix that fits an fp16 copy to multiply with. The `model`'s weights must never change after this."""

    def product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        return lambda x: FrozenProduct.apply(x, weight, packed)  # a copy of the model shares a function

    for layer in model.modules():
        if isinstance(layer, nn.Linear) and fits_fp16(layer.weight):
            vars(layer)["forward"] = product(layer.weight, layer.bias)


def fits_fp16(weight: Tensor) -> bool:
    if weight.dtype != torch.float32 or not can_prepack(weight) or torch.backends.quantized.engine != "x86":
        return False
    exact = ((part.half() - part).abs().max() <= FP16_RESOLUTION for part in weight.split(1024))
    return hasattr(torch.ops.quantized, "linear_prepack_fp16") and all(exact)
