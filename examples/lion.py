"""Lion as the optimizer: every weight moves by the rate, in the direction of its smoothed gradient.

From "Symbolic Discovery of Optimization Algorithms" (arXiv 2302.06675). It keeps one moment, where AdamW keeps two.

python -m benchmarks.testbed examples/lion.py
"""

from typing import Any

import torch
from torch import Tensor

from minigrpo.cli import train_command

RATE_SHARE = 0.2  # its steps are longer than AdamW's, so the paper takes a third to a tenth of that rate


class Lion(torch.optim.Optimizer):
    def __init__(self, weights: list[Tensor], rate: float) -> None:
        super().__init__(weights, {"lr": RATE_SHARE * rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight -= group["lr"] * momentum.lerp(weight.grad, 0.1).sign()
                momentum.lerp_(weight.grad, 0.01)


if __name__ == "__main__":
    raise SystemExit(train_command(optimizer=Lion))
