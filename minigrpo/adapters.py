"""Low-rank adapters (LoRA): a matrix W stays frozen, and the model learns W + B A through two thin matrices.

The policy shares every frozen weight with the base model. So the base is the KL's reference, and takes no more memory.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cpu import Linear, with_layers
from .model import Model


class Adapter(nn.Module):
    def __init__(self, frozen: Linear, rank: int, generator: torch.Generator, train_a: bool) -> None:
        super().__init__()
        self.frozen = frozen
        outputs, inputs = frozen.weight.shape
        a = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        self.a = nn.Parameter(a.to(frozen.weight.device), requires_grad=train_a)
        self.b = nn.Parameter(self.a.new_zeros(outputs, rank))  # zero, so that training starts at the base model

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cuda":
            return self.frozen(x) + F.linear(F.linear(x, self.a), self.b)
        rows = x.flatten(0, -2)  # `addmm_` takes matrices, and saves a kernel launch by adding as it multiplies
        return self.frozen(rows).addmm_(F.linear(rows, self.a), self.b.T).unflatten(0, x.shape[:-1])


def with_adapters(base: Model, rank: int, seed: int = 0, train_a: bool = True) -> Model:
    """A second model on the weights of `base`, with an fp32 adapter on every linear layer but the head."""
    generator = torch.Generator().manual_seed(seed)  # every process gets the same A
    return with_layers(base, lambda layer: layer if layer is base.head else Adapter(layer, rank, generator, train_a))


def frozen_copy(policy: Model) -> Model:
    """The policy as it is now, to serve as a reference. Only the trained weights are copied; the others are shared."""
    shared = {id(weight): weight for weight in policy.parameters() if not weight.requires_grad}
    return copy.deepcopy(policy, shared).requires_grad_(False)
