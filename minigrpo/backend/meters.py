"""The means of what the loss measured in a step."""

from statistics import fmean

import torch
from torch import Tensor

from . import processes


class Tally:
    """Sums over a step's micro-batches and updates. They stay on the device, so that the host need not wait for it."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.grad_norms: list[float] = []

    def add(self, loss: Tensor, measures: dict[str, Tensor], mask: Tensor) -> None:
        per_token = {name: (values * mask).sum() for name, values in measures.items()}
        for name, value in {"loss": loss, "tokens": mask.sum(), **per_token}.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach()

    def means(self) -> dict[str, float]:
        """Over all processes: the loss and the gradient's norm for each update, and the measures for each token.

        A step that learns from no token has measured nothing.
        """
        totals = {"loss": 0.0, "tokens": 0.0}
        values = torch.stack([value.float() for value in self.sums.values()]).tolist() if self.sums else []  # one wait
        for name, value in processes.gather(list(zip(self.sums, values, strict=True))):
            totals[name] = totals.get(name, 0.0) + value
        loss, tokens = totals.pop("loss"), totals.pop("tokens")
        per_update = {"loss": loss / len(self.grad_norms), "grad_norm": fmean(self.grad_norms)}
        return per_update | {name: total / tokens for name, total in totals.items() if tokens}
