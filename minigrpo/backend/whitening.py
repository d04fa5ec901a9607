"""An update rule for adapters that learns more from a small batch than AdamW does.

A layer's inputs are much alike from prompt to prompt, and so are its gradients along a few directions. A step along
those moves the answers to all prompts together. That swing limits AdamW's rate, while what tells one prompt from
another lies in the weak directions, and is learnt slowly. So this rule divides each direction by its usual strength:

    step = momentum (G^T G + damping)^-1,   scaled so that its root mean square is the learning rate

G is the gradient of an adapter's B, [outputs, rank], so the inverse is only [rank, rank]. That is one side of Shampoo
(Gupta et al., 2018), at the power of a natural gradient. A stays as it was drawn, so the directions keep their meaning.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.8
MEMORY = 0.95  # of G^T G, from one step to the next
DAMPING = 0.01  # as a share of the mean strength, so that a direction with next to no gradient is not blown up
NOISE = 1e-8  # a gradient with a smaller norm is rounding error, which must not be scaled up to a whole step
TINY = 1e-30


class Whitened(torch.optim.Optimizer):
    def __init__(self, weights: list[Tensor], rate: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": rate, "weight_decay": weight_decay})
        for b in weights:
            self.state[b] = {"momentum": torch.zeros_like(b), "gram": b.new_zeros(b.shape[1], b.shape[1])}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for b in group["params"]:
            momentum = self.state[b]["momentum"].lerp_(b.grad, 1 - MOMENTUM)
            gram = self.state[b]["gram"].lerp_(b.grad.T @ b.grad, 1 - MEMORY)
            strengths = gram / (gram.diagonal().mean() + TINY)
            strengths.diagonal().add_(DAMPING)
            direction = b.grad.lerp(momentum, MOMENTUM) @ torch.linalg.inv_ex(strengths).inverse  # Nesterov's
            direction *= (b.grad.norm() > NOISE) / (direction.square().mean() + TINY).sqrt()
            b.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
