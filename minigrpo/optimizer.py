"""Applies the gradients: mixed precision, clipping and a learning-rate schedule, around any optimizer of torch.

bf16 has 8 bits of precision, so an update of 1e-6 to a weight of 0.05 would round away. `Optimizer` therefore keeps
master weights in fp32, and the model computes with their rounded copy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from . import distributed
from .errors import Diverged
from .model import Model

MakeOptimizer = Callable[[list[Tensor], float], torch.optim.Optimizer]  # given the weights and the peak learning rate


def adamw(weights: list[Tensor], learning_rate: float, weight_decay: float = 0.0) -> torch.optim.Optimizer:
    optimizer = torch.optim.AdamW(weights, learning_rate, weight_decay=weight_decay, fused=True)
    for weight in weights:  # AdamW would allocate its moments later, in the gaps that step 1 leaves in the heap
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": weight.new_zeros(()), **moments}
    return optimizer


@dataclass(frozen=True)
class Schedule:
    """The learning rate rises to its `peak`. With a `last_step` it then falls linearly, to reach 0 just after it."""

    peak: float
    warmup_steps: int = 0
    last_step: int | None = None

    def factor(self, step: int) -> float:
        top = max(1, self.warmup_steps)
        if step > top and self.last_step is not None:
            return (self.last_step + 1 - step) / (self.last_step + 1 - top)
        return min(1, step / top)


class Optimizer:
    def __init__(
        self,
        model: Model,
        make: MakeOptimizer,
        schedule: Schedule,
        max_grad_norm: float = 1.0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Take the model's trainable weights, which are fp32, as the master weights. Then cast the model to `dtype`."""
        self.model, self.max_grad_norm = model, max_grad_norm
        self.updates = 0  # how many have begun to change the weights
        # A tied embedding then adds only its few rows to the head's gradient, and makes no second matrix of 0.4 GB.
        model.embedding.sparse = model.arch.tied_head and model.device.type == "cpu"
        # An adapter's A is saved and exported even when it is not trained.
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad or name.endswith(".a")}
        self.weights = {name: parameter.detach() for name, parameter in self.parameters.items()}
        for weight, parameter in zip(self.weights.values(), self.parameters.values(), strict=True):
            if parameter.requires_grad:
                weight.grad = torch.zeros_like(weight)
                parameter.register_post_accumulate_grad_hook(partial(move_gradient, weight.grad))
        self.gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        self.restart(make, schedule)
        model.to(dtype)

    def restart(self, make: MakeOptimizer, schedule: Schedule) -> None:
        """Go on from the current weights with a new torch optimizer, and so with new moments."""
        vars(self).pop("inner", None)  # so that two sets of moments never exist at once
        self.make, self.schedule = make, schedule
        self.inner = make([weight for weight in self.weights.values() if weight.grad is not None], schedule.peak)
        self.peaks = [group["lr"] for group in self.inner.param_groups]

    def step(self, step: int) -> float:
        """Apply the accumulated gradients at this step's learning rate, and return their norm before clipping."""
        distributed.gather([])  # raises if a process has failed, where the sum below could hang
        for gradient in self.gradients:
            distributed.add_up(gradient)
        norm = math.sqrt(torch.stack([gradient.view(-1) @ gradient.view(-1) for gradient in self.gradients]).sum())
        if not math.isfinite(norm):
            raise Diverged(f"the gradient is {norm}")
        if norm > self.max_grad_norm:
            for gradient in self.gradients:
                gradient *= self.max_grad_norm / norm
        for group, peak in zip(self.inner.param_groups, self.peaks, strict=True):
            group["lr"] = peak * self.schedule.factor(step)
        self.updates += 1
        self.inner.step()
        self.zero_grad()
        self.copy_to_model()
        return norm

    def zero_grad(self) -> None:
        for gradient in self.gradients:
            gradient.zero_()

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """The copy is in place, because a recorded CUDA graph keeps reading the same memory."""
        for name, parameter in self.parameters.items():
            parameter.copy_(self.weights[name])

    def state(self, moments: bool = True) -> dict[str, Tensor]:
        """The master weights and their moments, by name. After writing into them, call `copy_to_model`."""
        return {
            f"{kind}/{name}": tensor
            for name, weight in self.weights.items()
            for kind, tensor in {"weight": weight, **(self.inner.state.get(weight, {}) if moments else {})}.items()
        }


def move_gradient(total: Tensor, parameter: Tensor) -> None:
    """Add a gradient to its fp32 total as soon as it is ready, so that the model never holds a full set."""
    assert parameter.grad is not None
    total += parameter.grad
    parameter.grad = None
