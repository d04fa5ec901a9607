"""The least time that a step can take here. It counts the matrices alone: attention and all else are taken as free."""

import math
from collections.abc import Callable
from functools import partial

import torch

from minigrpo.checkpoint import load_model
from minigrpo.device import DTYPES, choose_device, clock

from .contenders import Workload


def best_seconds(work: Callable[[], object]) -> float:
    best = math.inf
    for _ in range(8):
        started, _, ended = clock(), work(), clock()
        best = min(best, ended - started)
    return best


@torch.no_grad()
def floor_seconds(w: Workload) -> tuple[float, float]:
    """For sampling and for learning, with each prompt computed once."""
    device = choose_device(w.device)
    model = load_model(w.model, device, DTYPES[w.precision])
    matrices = [weight for weight in model.blocks[0].parameters() if weight.dim() == 2]
    body, head = model.arch.layers * sum(weight.numel() for weight in matrices), model.head.weight.numel()

    inputs = [(weight.new_ones(rows, weight.shape[1]), weight.T) for weight in matrices for rows in (512, 2048, 8192)]
    rate = max(len(x) * weight.numel() / best_seconds(partial(torch.mm, x, weight)) for x, weight in inputs)
    memory = torch.ones(2**28, device=device)  # far larger than any cache
    bandwidth = memory.nbytes / best_seconds(memory.sum)

    rows, prompt_tokens = w.prompts * w.rollouts, w.prompts * w.prompt_tokens
    decode_step = (body + head) * max(rows / rate, model.head.weight.element_size() / bandwidth)
    one_pass = ((prompt_tokens + rows * (w.new_tokens - 1)) * body + rows * w.new_tokens * head) / rate
    passes = 4  # the reference's, the policy's, and two for the backward pass
    return prompt_tokens * body / rate + (w.new_tokens - 1) * decode_step, passes * one_pass
