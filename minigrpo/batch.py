"""Token sequences in, the log-probability of each token out.

The completions of a group share their prompt, and often their first words too. So a row holds them as a tree,
with each shared token once. For the sequences `p p a a`, `p p a b` and `p p c`:

    slot       0 1 2 3 4 5
    token      p p a a b c
    position   0 1 2 3 3 2
    end        6 6 5 4 5 6

A slot is an index in the row, a position is an index in the sequence, and a path is the slots of one sequence.
Once rows are stacked, a path is given as places: indices in the rows laid end to end.

Sorting the sequences lists the tree depth first, so all that continues slot j lies between j and end[j],
and the whole mask is "i sees j when j <= i < end[j]". Values and gradients are those of separate sequences.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .model import Model

Ids = list[int]  # a sequence of tokens
Indices = NDArray[np.int64]  # on the host

ATTENTION_PARITY = 2048  # the row length at which a token's attention takes about as long as the rest of its work
HEAD_CHUNK = 1024  # tokens whose logits exist at one time


@dataclass
class Tree:
    """One row, under construction."""

    tokens: Ids = field(default_factory=list)
    paths: dict[int, Indices] = field(default_factory=dict)  # a sequence's index -> the slots of its tokens
    last_sequence: Ids = field(default_factory=list)
    last_path: Indices = field(default_factory=lambda: np.arange(0))

    def add(self, index: int, sequence: Ids, shared: int) -> None:
        """Branch off the last path after its first `shared` tokens."""
        start = len(self.tokens)
        self.tokens += sequence[shared:]
        self.paths[index] = np.concatenate([self.last_path[:shared], np.arange(start, len(self.tokens))])
        self.last_sequence, self.last_path = sequence, self.paths[index]


@dataclass(frozen=True)
class Targets:
    """What a batch must predict. Completions that begin alike ask for the same token at the same place: one pair."""

    places: Tensor  # [pairs]
    tokens: Tensor  # [pairs]
    pair_of: Tensor  # [completions, tokens], counted from 1, and 0 in padding


@dataclass(frozen=True, eq=False)
class Batch:
    """A micro-batch: rows that go through the model together."""

    tokens: Tensor  # [rows, slots]
    positions: Tensor  # [rows, slots]
    ends: Tensor  # [rows, slots], 0 in padding
    paths: dict[int, Indices]  # a sequence's index -> the places of its tokens

    @property
    def mask(self) -> Tensor:
        """[rows, slots, slots]. Padding sees itself, so that no softmax is empty."""
        j = torch.arange(self.ends.shape[1], device=self.ends.device)
        i = j[:, None]
        return (j == i) | ((j < i) & (i < self.ends[:, None, :]))

    def targets(self, completions: Sequence[Ids]) -> Targets:
        """The batch holds `prompt + completion[:-1]`, since a token is predicted at the place of the one before it."""
        device = self.tokens.device
        own = [completions[index] for index in self.paths]
        places = [path[-len(ids) :] for path, ids in zip(self.paths.values(), own, strict=True)]
        pair_places, pair_tokens, pair_of_token = distinct_pairs(np.concatenate(places), np.concatenate(own))
        boundaries = np.cumsum([len(ids) for ids in own])[:-1]
        pair_of = padded(np.split(pair_of_token + 1, boundaries), device, np.int64)
        return Targets(upload(pair_places, device), upload(pair_tokens, device), pair_of)


def distinct_pairs(firsts: Indices, seconds: Indices) -> tuple[Indices, Indices, Indices]:
    """The firsts and the seconds of the distinct pairs, and which of those each given pair is.

    Each pair is spelt as one number, since numbers sort a hundred times as fast as rows do.
    """
    base = seconds.max() + 1
    distinct, which = np.unique(firsts * base + seconds, return_inverse=True)
    return distinct // base, distinct % base, which


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """As a tensor on the device. A GPU copies from pinned memory in its own time, so the host need not wait for it."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def padded(rows: Sequence[Any], device: torch.device, kind: type = np.float32) -> Tensor:
    """Rows of numbers -> [rows, the longest] on the device, padded with 0."""
    grid: NDArray[Any] = np.zeros((len(rows), max(map(len, rows))), kind)
    for number, row in enumerate(rows):
        grid[number, : len(row)] = row
    return upload(grid, device)


def pack(sequences: Sequence[Ids], token_budget: int, device: torch.device) -> list[Batch]:
    """Lay the sequences out as trees, and stack those in batches of about `token_budget` slots at most."""
    rows: list[Tree] = []
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index]):
        sequence = sequences[index]
        shared = shared_length(rows[-1].last_sequence, sequence) if rows else 0  # no earlier one shares more
        if not rows or needs_new_row(rows[-1], sequence, shared, token_budget):
            rows.append(Tree())
            shared = 0
        rows[-1].add(index, sequence, shared)

    rows.sort(key=lambda row: len(row.tokens), reverse=True)  # neighbours of like length need little padding
    batches = []
    while rows:
        fitting = max(1, token_budget // len(rows[0].tokens))
        batches.append(stack(rows[:fitting], device))
        del rows[:fitting]
    return batches


def shared_length(ours: Ids, theirs: Ids) -> int:
    """For how many tokens two sequences begin alike."""
    differing_positions = compress(count(), map(ne, ours, theirs))
    return next(differing_positions, min(len(ours), len(theirs)))


def needs_new_row(row: Tree, sequence: Ids, shared: int, token_budget: int) -> bool:
    """Whether the row is full, or so long that its attention costs more than repeating the shared tokens would."""

    def cost(length: int) -> float:
        return length + length**2 / ATTENTION_PARITY

    length = len(row.tokens)
    grown = length + len(sequence) - shared
    if grown == length:  # the row already holds all of it
        return False
    room = max(token_budget, 1.5 * shared)  # a prompt past the budget gets half as much again, to be shared at all
    cheaper_apart = cost(length) + cost(len(sequence)) < cost(grown)
    return grown > room or cheaper_apart


def stack(rows: list[Tree], device: torch.device) -> Batch:
    """Pad the rows to one length. On CUDA it is a multiple of 8, or attention would copy the mask in every layer."""
    slots = max(len(row.tokens) for row in rows)
    slots += -slots % 8 if device.type == "cuda" else 0
    tokens = np.zeros((len(rows), slots), np.int64)
    positions, ends = np.zeros_like(tokens), np.zeros_like(tokens)
    paths: dict[int, Indices] = {}
    for number, row in enumerate(rows):
        tokens[number, : len(row.tokens)] = row.tokens
        for index, path in row.paths.items():
            positions[number, path] = np.arange(len(path))
            ends[number, path] = path[-1] + 1  # the last path through a slot reaches furthest
            paths[index] = number * slots + path
    return Batch(upload(tokens, device), upload(positions, device), upload(ends, device), paths)


class Predictions:
    """One pass of a model over a batch. Results are [completions, tokens], in the order of its paths, padded with 0."""

    def __init__(self, model: Model, batch: Batch, targets: Targets, temperature: float) -> None:
        self.model, self.targets, self.temperature = model, targets, temperature
        hidden = model(batch.tokens, batch.positions, batch.mask).flatten(0, 1)  # [places, width]
        self.hidden = hidden.index_select(0, targets.places)  # [pairs, width]

    def log_probs(self) -> Tensor:
        """log p(token | all before it)."""
        return self.by_completion(head_log_probs(self.model, self.hidden, self.targets.tokens, self.temperature))

    def log_probs_and_kl(self, reference: "Predictions") -> tuple[Tensor, Tensor]:
        """`log_probs`, and from the same logits KL(reference || model) at each token, summed over the vocabulary."""

        def of_chunk(hidden: Tensor, reference_hidden: Tensor, tokens: Tensor) -> Tensor:
            log_p, log_q = self.distribution(hidden), reference.distribution(reference_hidden)
            kl = (log_q - log_p).mul_(log_q.exp_()).sum(-1)
            # Where the model equals the reference, the KL's true gradient is 0, but autograd gives rounding error,
            # which an optimiser may scale up to a whole step. This keeps every value, and drops only that gradient.
            kl = kl * (kl != 0)
            return torch.stack([-F.nll_loss(log_p, tokens, reduction="none"), kl], dim=1)

        log_probs, kl = in_chunks(of_chunk, self.hidden, reference.hidden, self.targets.tokens).unbind(1)
        return self.by_completion(log_probs), self.by_completion(kl)

    def entropy(self) -> Tensor:
        """The entropy of the model's distribution at each token."""

        def of_chunk(hidden: Tensor) -> Tensor:
            log_p = self.distribution(hidden)
            return -(log_p.exp() * log_p).sum(-1)

        return self.by_completion(in_chunks(of_chunk, self.hidden))

    def distribution(self, hidden: Tensor) -> Tensor:
        """Log-probabilities [tokens, vocabulary]."""
        return self.model.logits(hidden, self.temperature).log_softmax(-1)

    def by_completion(self, values: Tensor) -> Tensor:
        """[pairs] -> [completions, tokens]."""
        pair_of = self.targets.pair_of
        values = F.pad(values, (1, 0))  # pair 0 is padding
        return values.index_select(0, pair_of.flatten()).view_as(pair_of)


def log_probs(model: Model, batch: Batch, completions: Sequence[Ids], temperature: float) -> Tensor:
    return Predictions(model, batch, batch.targets(completions), temperature).log_probs()


def head_log_probs(model: Model, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """log_softmax(logits) at `targets` [tokens], given `hidden` [tokens, width]."""

    def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        return -F.cross_entropy(model.logits(hidden, temperature), targets, reduction="none")

    return in_chunks(of_chunk, hidden, targets)


def in_chunks(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, on HEAD_CHUNK tokens at a time, because a token's 100,000 logits take 400 kB."""
    *others, last = zip(*(tensor.split(HEAD_CHUNK) for tensor in inputs), strict=True)
    # `checkpoint` drops a chunk's logits, and computes them again in the backward pass.
    results = [checkpoint(function, *chunk, use_reentrant=False) for chunk in others]
    return torch.cat([*results, function(*last)])  # that pass begins with the last chunk, which may keep its own
