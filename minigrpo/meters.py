"""The metrics of `Trainer.learn`."""

import time
from statistics import fmean

import torch
from torch import Tensor

from . import distributed


class Meters:
    """Sums over a step's micro-batches and updates. They stay on the device, so that the host need not wait for it."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.grad_norms: list[float] = []
        self.started = time.perf_counter()

    def add(self, loss: Tensor, measures: dict[str, Tensor], mask: Tensor) -> None:
        per_token = {name: (values * mask).sum() for name, values in measures.items()}
        for name, value in {"loss": loss, "tokens": mask.sum(), **per_token}.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach()

    def means(self) -> dict[str, float]:
        """The loss and the gradient's norm for an update, and each measure for a token, over all processes."""
        totals = {"loss": 0.0, "tokens": 0.0}
        values = torch.stack([value.float() for value in self.sums.values()]).tolist() if self.sums else []
        for name, value in distributed.gather(list(zip(self.sums, values, strict=True))):
            totals[name] = totals.get(name, 0.0) + value
        loss, tokens = totals.pop("loss"), totals.pop("tokens")
        means = {"loss": loss / len(self.grad_norms), "grad_norm": fmean(self.grad_norms)}
        means |= {name: total / tokens for name, total in totals.items() if tokens}  # every group may be skipped
        return means | {"learn_seconds": time.perf_counter() - self.started}
