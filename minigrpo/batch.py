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

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from .model import Model

Ids = list[int]  # a sequence of tokens

ATTENTION_PARITY = 2048  # the row length at which a token's attention takes about as long as the rest of its work
HEAD_CHUNK = 1024  # tokens whose logits exist at one time


@dataclass
class Tree:
    """One row, under construction."""

    tokens: Ids = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)  # a sequence's index -> the slots of its tokens
    last: list[int] = field(default_factory=list)  # the latest path

    def shared(self, sequence: Ids) -> int:
        """How many of the sequence's first tokens are already here. In sorted order, the latest path has the most."""
        count = 0
        while count < min(len(sequence), len(self.last)) and sequence[count] == self.tokens[self.last[count]]:
            count += 1
        return count

    def add(self, index: int, sequence: Ids, shared: int) -> None:
        """Branch off the latest path after its first `shared` tokens."""
        path = self.last[:shared]
        for position in range(shared, len(sequence)):
            path.append(len(self.tokens))
            self.tokens.append(sequence[position])
            self.positions.append(position)
            self.ends.append(0)
        for slot in path:
            self.ends[slot] = len(self.tokens)
        self.last = self.paths[index] = path


@dataclass(frozen=True, eq=False)
class Batch:
    """A micro-batch: rows that go through the model together."""

    tokens: Tensor  # [rows, slots]
    positions: Tensor  # [rows, slots]
    ends: Tensor  # [rows, slots], 0 in padding
    paths: dict[int, Tensor]  # a sequence's index -> the places of its tokens

    @property
    def mask(self) -> Tensor:
        """[rows, slots, slots]. Padding sees itself, so that no softmax is empty."""
        j = torch.arange(self.ends.shape[1], device=self.ends.device)
        i = j[:, None]
        return (j == i) | ((j < i) & (i < self.ends[:, None, :]))

    def places(self, completions: Sequence[Ids]) -> Tensor:
        """Where each token of this batch's completions is predicted, one completion after another."""
        return torch.cat([path[-len(completions[index]) :] for index, path in self.paths.items()])


def pack(sequences: Sequence[Ids], token_budget: int, device: torch.device) -> list[Batch]:
    """Lay the sequences out as trees, and stack those in batches of about `token_budget` slots at most."""
    rows: list[Tree] = []
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index]):
        sequence = sequences[index]
        if not rows or needs_new_row(rows[-1], sequence, token_budget):
            rows.append(Tree())
        rows[-1].add(index, sequence, rows[-1].shared(sequence))

    rows.sort(key=lambda row: len(row.tokens), reverse=True)  # neighbours of like length need little padding
    batches = []
    while rows:
        count = max(1, token_budget // len(rows[0].tokens))
        batches.append(stack(rows[:count], device))
        del rows[:count]
    return batches


def needs_new_row(row: Tree, sequence: Ids, token_budget: int) -> bool:
    """Whether the row is full, or so long that its attention costs more than repeating the shared tokens would."""

    def cost(length: int) -> float:
        return length + length**2 / ATTENTION_PARITY

    length, shared = len(row.tokens), row.shared(sequence)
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

    def grid(lists: list[list[int]]) -> Tensor:
        return torch.tensor([values + [0] * (slots - len(values)) for values in lists], device=device)

    paths: dict[int, Tensor] = {}
    for number, row in enumerate(rows):
        paths |= {index: number * slots + torch.tensor(path) for index, path in row.paths.items()}
    tokens = grid([row.tokens for row in rows])
    positions = grid([row.positions for row in rows])
    ends = grid([row.ends for row in rows])
    return Batch(tokens, positions, ends, paths)


def padded(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    """A value for each token of each completion -> [completions, tokens], padded with 0."""
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (longest - len(row))] for row in rows], dtype=torch.float32, device=device)


class Predictions:
    """One pass of a model over a batch, read at its completions' tokens.

    The batch holds `prompt + completion[:-1]`, since each token is predicted at the place of the one before it.
    Results are [completions, tokens], in the order of `batch.paths`, and padded with 0.
    """

    def __init__(self, model: Model, batch: Batch, completions: Sequence[Ids], temperature: float) -> None:
        self.model, self.temperature = model, temperature
        self.lengths = [len(completions[index]) for index in batch.paths]
        targets = torch.tensor([token for index in batch.paths for token in completions[index]])
        # Completions that begin alike ask for the same target at the same place, so each such pair is computed once.
        pairs = torch.stack([batch.places(completions), targets], dim=1)  # [all the completions' tokens, 2]
        distinct, self.pair_of_token = pairs.unique(dim=0, return_inverse=True)  # each token's row of `distinct`
        places, self.distinct_targets = distinct.to(model.device).unbind(dim=1)
        hidden = model(batch.tokens, batch.positions, batch.mask).flatten(0, 1)  # [places, width]
        self.hidden = hidden.index_select(0, places)  # [distinct pairs, width]

    def log_probs(self) -> Tensor:
        """log p(token | all before it)."""
        return self.by_completion(head_log_probs(self.model, self.hidden, self.distinct_targets, self.temperature))

    def entropy(self) -> Tensor:
        """The entropy of the model's distribution at each token."""

        def of_chunk(hidden: Tensor) -> Tensor:
            log_p = self.model.logits(hidden, self.temperature).log_softmax(-1)
            return -(log_p.exp() * log_p).sum(-1)

        return self.by_completion(in_chunks(of_chunk, self.hidden))

    def by_completion(self, values: Tensor) -> Tensor:
        """[distinct pairs] -> [completions, tokens]."""
        by_token = values.index_select(0, self.pair_of_token.to(values.device))
        return pad_sequence(list(by_token.split(self.lengths)), batch_first=True)


def log_probs(model: Model, batch: Batch, completions: Sequence[Ids], temperature: float) -> Tensor:
    return Predictions(model, batch, completions, temperature).log_probs()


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
