"""AdamW on fp32 weights, for a model that may compute in bf16.

bf16 has 8 bits of precision, so an update of 1e-6 to a weight of 0.05 would round away. The optimiser therefore owns
the true weights, and the model holds their rounded copy. Every buffer is allocated once.
"""

import math
from functools import partial

import torch
from torch import Tensor

from ..errors import Diverged
from ..model import Model
from . import processes


def scheduled(peak: float, warmup_steps: int, last_step: int | None, step: int) -> float:
    """A learning rate that rises to its `peak`. With a `last_step` it then falls, to reach 0 just after that."""
    top = max(1, warmup_steps)
    if step > top and last_step is not None:
        return peak * (last_step + 1 - step) / (last_step + 1 - top)
    return peak * min(1, step / top)


class Optimizer:
    def __init__(self, model: Model, weight_decay: float, max_grad_norm: float) -> None:
        """Take over the `model`'s weights that have a gradient, which are fp32. The model may then be cast to bf16."""
        self.model, self.max_grad_norm = model, max_grad_norm
        self.updates = 0  # that have begun to change the weights
        # A tied embedding then adds its few rows to the head's gradient, and makes no second matrix of 0.4 GB.
        model.embedding.sparse = model.arch.tied_head and model.device.type == "cpu"
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.weights = {name: parameter.detach() for name, parameter in self.parameters.items()}
        for weight, parameter in zip(self.weights.values(), self.parameters.values(), strict=True):
            weight.grad = torch.zeros_like(weight)
            parameter.register_post_accumulate_grad_hook(partial(move_gradient, weight.grad))
        self.gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        self.adamw = torch.optim.AdamW(self.weights.values(), weight_decay=weight_decay, fused=True)
        for weight in self.weights.values():  # AdamW would allocate these in the gaps that step 1 leaves in the heap
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.adamw.state[weight] = {"step": weight.new_zeros(()), **moments}

    def step(self, learning_rate: float) -> float:
        """Apply the gradients gathered since the last call, and return their norm before clipping."""
        processes.gather([])  # raises if a process has left
        for gradient in self.gradients:
            processes.add_up(gradient)
        norm = math.sqrt(torch.stack([gradient.view(-1) @ gradient.view(-1) for gradient in self.gradients]).sum())
        if not math.isfinite(norm):
            raise Diverged(f"the gradient is {norm}")
        if norm > self.max_grad_norm:
            for gradient in self.gradients:
                gradient *= self.max_grad_norm / norm
        self.adamw.param_groups[0]["lr"] = learning_rate
        self.updates += 1
        self.adamw.step()
        self.adamw.zero_grad(set_to_none=False)
        self.publish()
        return norm

    @torch.no_grad()
    def publish(self) -> None:
        """Copy the weights into the model, in place: a captured CUDA graph reads the same memory."""
        for name, parameter in self.parameters.items():
            parameter.copy_(self.weights[name])

    def forget(self) -> None:
        """Set AdamW's moments to 0, as they were at the start."""
        for state in self.adamw.state.values():
            for moment in state.values():
                moment.zero_()

    def state(self) -> dict[str, Tensor]:
        """The weights and AdamW's moments, under flat names. After writing into them, call `publish`."""
        return {
            f"{kind}/{name}": tensor
            for name, weight in self.weights.items()
            for kind, tensor in {"weight": weight, **self.adamw.state[weight]}.items()
        }


def move_gradient(total: Tensor, parameter: Tensor) -> None:
    """Add a gradient to its fp32 total as soon as it is ready, so that the model never holds a full set."""
    assert parameter.grad is not None
    total += parameter.grad
    parameter.grad = None
