"""The default optimizer. It is for LoRA adapters, and learns more from a small batch than AdamW does.

A layer's inputs are much alike from prompt to prompt, so a few directions dominate its gradient. A step along those
changes the answers to all prompts together, which limits the learning rate that AdamW can use. What tells one prompt
from another lies in the weak directions, and is learned slowly. So this optimizer whitens the gradient:

    update = momentum (G^T G + damping)^-1,   scaled so that its root mean square is the learning rate

G is the gradient of an adapter's B, [outputs, rank], so the inverse is only [rank, rank]. This is one side of Shampoo's
preconditioner (Gupta et al., 2018), with the exponent -1. A is not trained, so that the directions keep their meaning.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.8
GRAM_DECAY = 0.95  # of the moving average of G^T G
DAMPING = 0.01  # relative to the mean eigenvalue, so that a direction with almost no gradient is not blown up
NOISE = 1e-8  # a gradient with a smaller norm is rounding error, which must not be scaled up to a whole step
TINY = 1e-30


class Whitened(torch.optim.Optimizer):
    def __init__(self, weights: list[Tensor], learning_rate: float, weight_decay: float = 0.0) -> None:
        super().__init__(weights, {"lr": learning_rate, "weight_decay": weight_decay})
        for b in weights:
            self.state[b] = {"momentum": torch.zeros_like(b), "gram": b.new_zeros(b.shape[1], b.shape[1])}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for b in group["params"]:
            momentum = self.state[b]["momentum"].lerp_(b.grad, 1 - MOMENTUM)
            gram = self.state[b]["gram"].lerp_(b.grad.T @ b.grad, 1 - GRAM_DECAY)
            damped = gram / (gram.diagonal().mean() + TINY)
            damped.diagonal().add_(DAMPING)
            update = b.grad.lerp(momentum, MOMENTUM) @ torch.linalg.inv_ex(damped).inverse  # Nesterov momentum
            update *= (b.grad.norm() > NOISE) / (update.square().mean() + TINY).sqrt()
            b.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])
