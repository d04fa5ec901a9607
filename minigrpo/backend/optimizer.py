"""AdamW, or any other optimiser of torch, on fp32 weights, for a model that may compute in bf16.

bf16 has 8 bits of precision, so an update of 1e-6 to a weight of 0.05 would round away. The optimiser therefore owns
the true weights, and the model holds their rounded copy. Every buffer is allocated once.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..errors import Diverged
from ..model import Model
from . import processes

Rule = Callable[[list[Tensor], float], torch.optim.Optimizer]  # given the weights and the peak learning rate


def adamw(weights: list[Tensor], rate: float, weight_decay: float) -> torch.optim.Optimizer:
    rule = torch.optim.AdamW(weights, rate, weight_decay=weight_decay, fused=True)
    for weight in weights:  # AdamW would allocate these in the gaps that step 1 leaves in the heap
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        rule.state[weight] = {"step": weight.new_zeros(()), **moments}
    return rule


def scheduled(warmup_steps: int, last_step: int | None, step: int) -> float:
    """A share of the peak rate, which rises to 1. With a `last_step` it then falls, to reach 0 just after that."""
    top = max(1, warmup_steps)
    if step > top and last_step is not None:
        return (last_step + 1 - step) / (last_step + 1 - top)
    return min(1, step / top)


class Optimizer:
    def __init__(self, model: Model, max_grad_norm: float, rule: Rule, rate: float) -> None:
        """Take over the `model`'s weights that have a gradient, which are fp32. The model may then be cast to bf16."""
        self.model, self.max_grad_norm = model, max_grad_norm
        self.updates = 0  # that have begun to change the weights
        # A tied embedding then adds its few rows to the head's gradient, and makes no second matrix of 0.4 GB.
        model.embedding.sparse = model.arch.tied_head and model.device.type == "cpu"
        # An adapter's A is saved and exported even where it is not trained.
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad or name.endswith(".a")}
        self.weights = {name: parameter.detach() for name, parameter in self.parameters.items()}
        for weight, parameter in zip(self.weights.values(), self.parameters.values(), strict=True):
            if parameter.requires_grad:
                weight.grad = torch.zeros_like(weight)
                parameter.register_post_accumulate_grad_hook(partial(move_gradient, weight.grad))
        self.gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        self.begin(rule, rate)

    def begin(self, rule: Rule, rate: float) -> None:
        """Start afresh, with this rule for the updates."""
        vars(self).pop("rule", None)  # so that two sets of moments never exist at once
        self.rule = rule([weight for weight in self.weights.values() if weight.grad is not None], rate)
        self.peak_rates = [group["lr"] for group in self.rule.param_groups]

    def step(self, share_of_rate: float) -> float:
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
        for group, peak in zip(self.rule.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * share_of_rate
        self.updates += 1
        self.rule.step()
        for gradient in self.gradients:
            gradient.zero_()
        self.publish()
        return norm

    @torch.no_grad()
    def publish(self) -> None:
        """Copy the weights into the model, in place: a captured CUDA graph reads the same memory."""
        for name, parameter in self.parameters.items():
            parameter.copy_(self.weights[name])

    def state(self, moments: bool = True) -> dict[str, Tensor]:
        """The weights, and the rule's `moments`, under flat names. After writing into them, call `publish`."""
        return {
            f"{kind}/{name}": tensor
            for name, weight in self.weights.items()
            for kind, tensor in {"weight": weight, **(self.rule.state.get(weight, {}) if moments else {})}.items()
        }


def move_gradient(total: Tensor, parameter: Tensor) -> None:
    """Add a gradient to its fp32 total as soon as it is ready, so that the model never holds a full set."""
    assert parameter.grad is not None
    total += parameter.grad
    parameter.grad = None
