r"""Token sequences in, the log-probability of each token out.

The completions of a group share their prompt, and often their first tokens too. So they are packed as a prefix tree, in
which the model computes each shared token once. The sequences `p q a b`, `p q a c` and `p q d` become one row:

    p - q - a - b        slot       0 1 2 3 4 5     the index in the row
         \   \           token      p q a b c d
          d   c          position   0 1 2 3 3 2     the index in the sequence, for the position embedding
                         end        6 6 5 4 5 6     the first slot after this token's subtree

The row lists the tree depth first, so slot i may attend to slot j exactly when j <= i < end[j]. With that mask, every
value and gradient is the same as if the sequences had been run one by one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .model import Model

Ids = list[int]  # a sequence of tokens
Slots = NDArray[np.int64]  # the path of one sequence through its tree: `p q a c` above has [0, 1, 2, 4]

ATTENTION_BREAK_EVEN = 2048  # the row length at which attention takes about as long as the rest of the model
HEAD_CHUNK = 1024  # tokens whose logits exist at one time


@dataclass(frozen=True, eq=False)
class Trees:
    """Rows that go through the model together."""

    tokens: Tensor  # [rows, slots]
    positions: Tensor  # [rows, slots]
    ends: Tensor  # [rows, slots], 0 in padding
    paths: dict[int, Slots]  # a sequence's index -> its slots in the flattened [rows * slots]

    @property
    def mask(self) -> Tensor:
        """[rows, slots, slots]. Padding attends to itself, so that no softmax is empty."""
        j = torch.arange(self.ends.shape[1], device=self.ends.device)
        i = j[:, None]
        return (j == i) | ((j < i) & (i < self.ends[:, None, :]))


@dataclass(frozen=True, eq=False)
class Batch:
    """Packed prompts and completions, and what the model must predict.

    A target is a token with the slot that predicts it. If `p q` is the prompt in the drawing at the top, then slot 1
    predicts `a` and `d`. Two completions begin with `a`, but that target is computed only once.
    """

    trees: Trees
    completion_indices: list[int]  # which of the given completions it holds, in the order of its results
    target_slots: Tensor  # [targets]
    target_tokens: Tensor  # [targets]
    target_index: Tensor  # [completions, tokens], each token's target, counted from 1; 0 in padding


class Predictions:
    """One forward pass of a model over a batch. Every result is [completions, tokens], padded with 0."""

    def __init__(self, model: Model, batch: Batch, temperature: float) -> None:
        self.model, self.batch, self.temperature = model, batch, temperature
        hidden = model(batch.trees.tokens, batch.trees.positions, batch.trees.mask).flatten(0, 1)
        self.hidden = hidden.index_select(0, batch.target_slots)  # [targets, width]

    @cached_property
    def log_probs(self) -> Tensor:
        """log p(token | the tokens before it)."""

        def of_chunk(hidden: Tensor, tokens: Tensor) -> Tensor:
            return -F.nll_loss(self.distribution(hidden), tokens, reduction="none")

        return self.by_completion(in_chunks(of_chunk, self.hidden, self.batch.target_tokens))

    def log_probs_and_kl(self, reference: "Predictions") -> tuple[Tensor, Tensor]:
        """`log_probs`, and from the same logits KL(reference || model) at each token, summed over the vocabulary."""

        def of_chunk(hidden: Tensor, reference_hidden: Tensor, tokens: Tensor) -> Tensor:
            log_p, log_q = self.distribution(hidden), reference.distribution(reference_hidden)
            difference = log_q - log_p
            kl = difference.mul_(log_q.exp_()).sum(-1)  # in place, to save memory
            # The next line zeroes the gradient where the KL is exactly 0. The true gradient is 0 there, but autograd
            # gives rounding error, which the optimizer could scale up to a whole step.
            kl = kl * (kl != 0)
            return torch.stack([-F.nll_loss(log_p, tokens, reduction="none"), kl], dim=1)

        log_probs, kl = in_chunks(of_chunk, self.hidden, reference.hidden, self.batch.target_tokens).unbind(1)
        return self.by_completion(log_probs), self.by_completion(kl)

    def entropy(self) -> Tensor:
        """The entropy of the model's distribution at each token."""

        def of_chunk(hidden: Tensor) -> Tensor:
            log_p = self.distribution(hidden)
            return -(log_p.exp() * log_p).sum(-1)

        return self.by_completion(in_chunks(of_chunk, self.hidden))

    def distribution(self, hidden: Tensor) -> Tensor:
        """Log-probabilities [targets, vocabulary]."""
        return self.model.logits(hidden, self.temperature).log_softmax(-1)

    def by_completion(self, values: Tensor) -> Tensor:
        """[targets] -> [completions, tokens]."""
        target_index = self.batch.target_index
        return F.pad(values, (1, 0)).index_select(0, target_index.flatten()).view_as(target_index)


def in_chunks(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, on HEAD_CHUNK tokens at a time, because a token's 100,000 logits take 400 kB."""
    *others, last = zip(*(tensor.split(HEAD_CHUNK) for tensor in inputs), strict=True)
    # `checkpoint` drops a chunk's logits, and computes them again in the backward pass. That pass begins with the last
    # chunk, so the last chunk can keep its logits.
    results = [checkpoint(function, *chunk, use_reentrant=False) for chunk in others]
    return torch.cat([*results, function(*last)])


def pack_completions(pairs: Sequence[tuple[Ids, Ids]], token_budget: int, device: torch.device) -> list[Batch]:
    """Pack (prompt, completion) pairs into batches of about `token_budget` slots."""
    batches = []
    # A token is predicted at the slot of the token before it, so the model need not read the last one.
    for trees in pack([prompt + completion[:-1] for prompt, completion in pairs], token_budget, device):
        completions = [pairs[index][1] for index in trees.paths]
        slots = np.concatenate([path[-len(ids) :] for path, ids in zip(trees.paths.values(), completions, strict=True)])
        tokens = np.concatenate(completions)
        # Each (slot, token) is written as one number, since NumPy sorts numbers a hundred times as fast as pairs.
        base = tokens.max() + 1
        targets, target_index = np.unique(slots * base + tokens, return_inverse=True)
        by_completion = np.split(target_index + 1, np.cumsum([len(ids) for ids in completions])[:-1])
        on_device = upload(targets // base, device), upload(targets % base, device), padded(by_completion, device, int)
        batches.append(Batch(trees, list(trees.paths), *on_device))
    return batches


def pack(sequences: Sequence[Ids], token_budget: int, device: torch.device) -> list[Trees]:
    """Lay the sequences out as trees, in batches of at most `token_budget` slots. A longer row is a batch alone."""
    rows: list[tuple[Ids, dict[int, Slots]]] = []  # each has its tokens and its paths
    previous: Ids = []
    path = np.arange(0)
    # In sorted order, a sequence shares its longest prefix with the one just before it.
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index]):
        sequence = sequences[index]
        shared = shared_prefix(previous, sequence)
        if not rows or needs_new_row(len(rows[-1][0]), len(sequence), shared, token_budget):
            rows.append(([], {}))
            shared = 0
        tokens, paths = rows[-1]
        path = np.concatenate([path[:shared], len(tokens) + np.arange(len(sequence) - shared)])
        tokens.extend(sequence[shared:])
        paths[index], previous = path, sequence

    rows.sort(key=lambda row: len(row[0]), reverse=True)  # rows of similar length need little padding
    batches = []
    while rows:
        fitting = max(1, token_budget // len(rows[0][0]))
        batches.append(stack(rows[:fitting], device))
        del rows[:fitting]
    return batches


def shared_prefix(ours: Ids, theirs: Ids) -> int:
    """The length of the prefix that two sequences share."""
    differing = (position for position, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))


def needs_new_row(row_length: int, sequence_length: int, shared: int, token_budget: int) -> bool:
    """Whether the row is full, or so long that its attention costs more than computing the shared prefix again."""

    def cost(length: int) -> float:
        return length + length**2 / ATTENTION_BREAK_EVEN

    grown = row_length + sequence_length - shared
    if grown == row_length:  # the row already holds the whole sequence
        return False
    room = max(token_budget, 1.5 * shared)  # so that even a prompt longer than the budget is shared
    return grown > room or cost(row_length) + cost(sequence_length) < cost(grown)


def stack(rows: list[tuple[Ids, dict[int, Slots]]], device: torch.device) -> Trees:
    """Pad the rows to one length. On CUDA it is a multiple of 8, or attention would copy the mask in every layer."""
    slots = max(len(row) for row, _ in rows)
    slots += -slots % 8 if device.type == "cuda" else 0
    tokens = np.zeros((len(rows), slots), np.int64)
    positions, ends = np.zeros_like(tokens), np.zeros_like(tokens)
    paths: dict[int, Slots] = {}
    for number, (row, row_paths) in enumerate(rows):
        tokens[number, : len(row)] = row
        for index, path in row_paths.items():
            positions[number, path] = np.arange(len(path))
            ends[number, path] = path[-1] + 1  # of the paths through a slot, the last one reaches furthest
            paths[index] = number * slots + path
    return Trees(upload(tokens, device), upload(positions, device), upload(ends, device), paths)


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """The array as a tensor on the device. From pinned memory the copy is asynchronous, so the host need not wait."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def padded(rows: Sequence[Any], device: torch.device, kind: type = np.float32) -> Tensor:
    """Rows of numbers as one tensor on the device, padded with 0 to the longest."""
    grid: NDArray[Any] = np.zeros((len(rows), max(map(len, rows))), np.int64 if kind is int else kind)
    for number, row in enumerate(rows):
        grid[number, : len(row)] = row
    return upload(grid, device)
