"""Sequences -> tree-masked rows -> per-token log-probabilities.

The completions of a group share their prompt, and often their first words too. A row holds each shared token once.
For the sequences `p p a a`, `p p a b` and `p p c`:

    slot       0 1 2 3 4 5
    token      p p a a b c
    position   0 1 2 3 3 2
    end        6 6 5 4 5 6

Sorting the sequences lists this tree depth first, so the tokens that continue slot j fill the slots up to end[j],
and the whole mask is "i sees j when j <= i < end[j]". Values and gradients are those of separate sequences.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from .model import Model

ATTENTION_PARITY = 2048  # the row length at which a token's attention takes about as long as the rest of its work
HEAD_CHUNK = 1024  # tokens whose logits exist at one time


@dataclass
class Row:
    """A tree under construction."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)  # a sequence's index -> the slots of its tokens
    last: list[int] = field(default_factory=list)  # the latest path

    def shared(self, sequence: list[int]) -> int:
        """How many of the sequence's first tokens are already here. In sorted order, the latest path has the most."""
        matches = [self.tokens[slot] == token for slot, token in zip(self.last, sequence, strict=False)]
        return [*matches, False].index(False)

    def add(self, index: int, sequence: list[int], shared: int) -> None:
        start = len(self.tokens)
        self.tokens += sequence[shared:]
        self.positions += range(shared, len(sequence))
        self.ends += [len(self.tokens)] * (len(sequence) - shared)
        for slot in self.last[:shared]:
            self.ends[slot] = len(self.tokens)
        self.last = self.paths[index] = [*self.last[:shared], *range(start, len(self.tokens))]


@dataclass(frozen=True)
class Batch:
    """Rows that go through the model together."""

    tokens: Tensor  # [rows, slots]
    positions: Tensor  # [rows, slots]
    ends: Tensor  # [rows, slots], 0 in padding
    paths: dict[int, Tensor]  # a sequence's index -> its tokens' places in the flattened [rows * slots]

    @property
    def mask(self) -> Tensor:
        """[rows, slots, slots]. Padding sees itself, so that no softmax is empty."""
        j = torch.arange(self.ends.shape[1], device=self.ends.device)
        i = j[:, None]
        return (j == i) | ((j < i) & (i < self.ends[:, None, :]))

    def places(self, completions: Sequence[list[int]]) -> Tensor:
        """Where each token of this batch's completions is predicted, one completion after another."""
        return torch.cat([path[-len(completions[index]) :] for index, path in self.paths.items()])


def pack(sequences: Sequence[list[int]], token_budget: int, device: torch.device) -> list[Batch]:
    """Lay the sequences out as trees, in batches of at most `token_budget` slots (or 1.5 long sequences)."""

    def cost(length: int) -> float:
        return length + length**2 / ATTENTION_PARITY

    rows = [Row()]
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence, length = sequences[index], len(rows[-1].tokens)
        shared = rows[-1].shared(sequence)
        grown = length + len(sequence) - shared
        full = grown > max(token_budget, 1.5 * shared)  # a prompt longer than the budget is still worth sharing
        # Attention is dense within a row, so at some length it is cheaper to repeat the shared tokens in a new one.
        if 0 < length < grown and (full or cost(grown) > cost(length) + cost(len(sequence))):
            rows.append(Row())
            shared = 0
        rows[-1].add(index, sequence, shared)

    rows.sort(key=lambda row: -len(row.tokens))  # neighbours of like length need little padding
    batches = []
    while rows and rows[0].tokens:
        count = max(1, token_budget // len(rows[0].tokens))
        batches.append(stack(rows[:count], device))
        del rows[:count]
    return batches


def stack(rows: list[Row], device: torch.device) -> Batch:
    """Pad the rows to the length of the first."""
    grids = pad_sequence([torch.tensor([row.tokens, row.positions, row.ends]).T for row in rows], batch_first=True)
    tokens, positions, ends = grids.to(device).unbind(-1)
    width = tokens.shape[1]
    paths = {index: r * width + torch.tensor(path) for r, row in enumerate(rows) for index, path in row.paths.items()}
    return Batch(tokens, positions, ends, paths)


def log_probs(model: Model, batch: Batch, completions: Sequence[list[int]], temperature: float) -> Tensor:
    """log p(token | all before it) for the completions of `batch.paths`: [completions, tokens], padded with 0.

    The batch must hold `prompt + completion[:-1]`: a completion's last token is predicted but never read.
    """
    targets = torch.tensor([token for index in batch.paths for token in completions[index]])
    # Completions that begin alike ask for the same pair (place, target). Written as one integer, each is computed once.
    vocabulary = model.arch.vocabulary
    pairs, asked = (batch.places(completions) * vocabulary + targets).unique(return_inverse=True)
    lengths = [len(completions[index]) for index in batch.paths]
    asked = pad_sequence(list(asked.split(lengths)), batch_first=True, padding_value=len(pairs))
    pairs, asked = pairs.to(model.device), asked.to(model.device)  # `asked` [completions, tokens] indexes `pairs`
    hidden = model(batch.tokens, batch.positions, batch.mask).flatten(0, 1).index_select(0, pairs // vocabulary)
    values = head_log_probs(model, hidden, pairs % vocabulary, temperature)
    return F.pad(values, (0, 1)).index_select(0, asked.flatten()).view_as(asked)  # padding asks for the added 0


def head_log_probs(model: Model, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """log_softmax(model.logits(hidden, temperature)) at `targets`, a chunk of the tokens at a time."""

    def part(hidden: Tensor, targets: Tensor) -> Tensor:
        return -F.cross_entropy(model.logits(hidden, temperature), targets, reduction="none")

    # A token's logits are 400 kB. `checkpoint` drops a chunk's, and computes them again in the backward pass.
    # That pass begins with the last chunk, which may therefore keep its own.
    *others, last = zip(hidden.split(HEAD_CHUNK), targets.split(HEAD_CHUNK), strict=True)
    return torch.cat([*(checkpoint(part, *chunk, use_reentrant=False) for chunk in others), part(*last)])
