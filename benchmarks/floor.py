"""The least time that a step can take here. It counts the matrices alone: attention and all else are taken as free."""

import math
from collections.abc import Callable
from functools import partial

import torch

from minigrpo.backend.device import DTYPES, choose_device
from minigrpo.cpu import can_prepack, onednn_linear
from minigrpo.huggingface import read_architecture
from minigrpo.model import Model

from .contenders import Workload, clock


def best_seconds(work: Callable[[], object]) -> float:
    best = math.inf
    for _ in range(8):
        started, _, ended = clock(), work(), clock()
        best = min(best, ended - started)
    return best


def best_rate(x: torch.Tensor, weight: torch.Tensor) -> float:
    """Multiplications a second, by the faster of torch's default library and oneDNN."""
    products = [partial(torch.mm, x, weight.T)] + [partial(onednn_linear, weight, None, x)] * can_prepack(weight)
    return len(x) * weight.numel() / min(map(best_seconds, products))


def matrix_sizes(w: Workload) -> tuple[list[torch.Size], int, int]:
    """The shapes of one layer's matrices, and the entries of all layers' and of the head's."""
    with torch.device("meta"):
        model = Model(read_architecture(w.model))
    shapes = [weight.shape for weight in model.blocks[0].parameters() if weight.dim() == 2]
    return shapes, model.arch.layers * sum(shape.numel() for shape in shapes), model.head.weight.numel()


def pass_multiplications(w: Workload) -> int:
    """In one forward pass over a step's completions, with each prompt computed once."""
    _, body, head = matrix_sizes(w)
    return w.prompts * (w.prompt_tokens * body + w.rollouts * ((w.new_tokens - 1) * body + w.new_tokens * head))


def floor_seconds(w: Workload) -> tuple[float, float]:
    """For sampling and for learning."""
    device, dtype = choose_device(w.device), DTYPES[w.precision]
    shapes, body, head = matrix_sizes(w)

    randn = partial(torch.randn, device=device, dtype=dtype)
    rate = max(best_rate(randn(rows, shape[1]), randn(shape)) for shape in shapes for rows in (512, 2048, 8192))
    memory = torch.ones(2**28, device=device)  # far larger than any cache
    bandwidth = memory.nbytes / best_seconds(memory.sum)

    prefill = w.prompts * w.prompt_tokens * body / rate
    decode_step = (body + head) * max(w.prompts * w.rollouts / rate, dtype.itemsize / bandwidth)
    passes = 3 if w.lora_rank else 4  # the reference's, the policy's, and the gradients of activations and of weights
    return prefill + (w.new_tokens - 1) * decode_step, passes * pass_multiplications(w) / rate
