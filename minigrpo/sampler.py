"""Samples a group of completions for each prompt. It sees token ids, and no text.

Each group has one row of the KV cache. The row holds the prompt once, and then the tokens of all the group's
completions, in the order in which they were sampled. A mask lets each completion see only the prompt and itself.
Here three completions all differ, so each decode step takes three slots:

    slot                0 1 2 3 | 4 5 6 | 7 8 9 | ...
    completion 0 sees   x x x . | x . . | x . . |
    completion 1 sees   x x x . | . x . | . x . |        (slot 3 is padding after a short prompt)
    completion 2 sees   x x x . | . . x | . . x |

Every device decodes with the same `step`. On a CPU the cost is arithmetic, so completions that are identical so far go
through the model as one sequence and share one slot, and finished ones are left out. On a GPU the cost is launching
kernels, so `step` always gets every completion, and is replayed as a CUDA graph.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from . import cpu
from .batch import Ids, pack, padded, upload
from .cuda import Graphs
from .model import Cache, Model, with_padding, without_padding

Completions = list[Ids]  # those of one group

GPU_STEPS_PER_CHECK = 8  # to see whether the completions have ended, the host must wait for the GPU


@dataclass
class State:
    """What a decode step reads and writes. A step changes it only in place, so that a CUDA graph can replay it."""

    model: Model
    length: Tensor  # [1], how many tokens each completion has so far
    cursor: Tensor  # [1], the first free slot of the cache
    cache: Tensor  # [groups, layers, 2, kv_heads, slots, head_width]
    visible: Tensor  # [groups, rollouts, slots], the mask in the drawing above
    prompt_length: Tensor  # [groups, 1]
    uniform: Tensor  # [groups, rollouts, max_new_tokens], one random number in (0, 1] for each token
    tokens: Tensor  # [groups, rollouts, max_new_tokens]

    def by_group(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("cache", "visible", "prompt_length", "uniform", "tokens")}

    def first(self, groups: int) -> "State":
        """A view of the first groups."""
        return replace(self, **{name: rows[:groups] for name, rows in self.by_group().items()})  # type: ignore[arg-type]

    def every_sequence(self) -> "Sequences":
        """For a CUDA graph, in which every completion is its own sequence."""
        numbers = torch.arange(self.tokens.shape[1], device=self.tokens.device).repeat(len(self.tokens), 1)
        return Sequences(sequence_of=numbers, representative=numbers)


@dataclass(frozen=True)
class Sequences:
    """Which sequences a step feeds to the model. For the group [a b, a c, a b] these are `a b` and `a c`."""

    sequence_of: Tensor  # [groups, rollouts], each completion's sequence: [0, 1, 0]
    representative: Tensor  # [groups, sequences], any one completion that has each sequence: [0, 1] or [2, 1]
    present: Tensor | None = None  # [groups, sequences], false where a group with fewer sequences is padded


@dataclass(eq=False, kw_only=True)
class GroupSampler:
    """Samples from softmax(logits / temperature), with no top-k, top-p or penalty. Temperature 0 is greedy."""

    model: Model
    ended: Callable[[Ids], bool]  # whether the latest token is a stop token, or completes a stop text
    max_new_tokens: int
    temperature: float
    token_budget: int  # for the prefill
    graphs: Graphs = field(default_factory=Graphs)
    counts: Counter[str] = field(default_factory=Counter)  # the log reads its "sampled_tokens"

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Ids], rollouts: int, seed: Sequence[int]) -> list[Completions]:
        """`rollouts` completions of each prompt. Each includes its stop token, unless it was cut off."""
        groups: list[Completions] = [[[] for _ in range(rollouts)] for _ in prompts]
        decode = self.decode_with_graphs if self.model.device.type == "cuda" else self.decode_distinct
        decode(prompts, groups, seed)
        self.counts["sampled_tokens"] += sum(len(ids) for group in groups for ids in group)
        return groups

    def step(self, state: State, sequences: Sequences, slots: int) -> None:
        """Feed the model each sequence's latest token, and sample the next. It reads the first `slots` slots."""
        numbers = torch.arange(sequences.representative.shape[1], device=state.cursor.device)
        new_slots = state.cursor + numbers  # one for each sequence's latest token
        state.visible[:, :, new_slots] = sequences.sequence_of[:, :, None] == numbers
        state.cursor += len(numbers)

        latest = state.tokens[:, :, state.length - 1].squeeze(2)  # [groups, rollouts]
        latest = latest.gather(1, sequences.representative)  # [groups, sequences]
        positions = state.prompt_length + state.length - 1
        mask = state.visible[:, :, :slots].take_along_dim(sequences.representative[:, :, None], dim=1)
        cache = Cache(state.cache, new_slots, sequences.present)
        hidden = state.model(without_padding(latest, sequences.present), positions, mask, cache)
        self.append_tokens(state, hidden, sequences.sequence_of, sequences.present)

    def sample(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """For `logits` [..., vocabulary], one token for each of the random numbers in `uniform` [..., rollouts].

        This is inverse-CDF sampling: the token is the first whose cumulative probability reaches the random number.
        """
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True).expand_as(uniform)
        probabilities = logits.softmax(-1)
        cumulative = probabilities.cumsum_(-1)
        tokens = torch.searchsorted(cumulative, uniform * cumulative[..., -1:])
        return tokens.clamp_(max=logits.shape[-1] - 1)  # NaN logits would give an index past the end

    def append_tokens(self, state: State, hidden: Tensor, sequence_of: Tensor, present: Tensor | None) -> None:
        """Give each completion its next token.

        We sample from every sequence of a group with every completion's random number. Each completion then keeps the
        token that came from its own sequence.
        """
        count = hidden.shape[1] if present is None else present.shape[1]  # of sequences in a group
        uniform = state.uniform[:, :, state.length].transpose(1, 2)  # [groups, 1, rollouts]
        uniform = uniform.expand(-1, count, -1)  # [groups, sequences, rollouts]
        logits = state.model.logits(hidden, self.temperature or 1.0)
        candidates = with_padding(self.sample(logits, without_padding(uniform, present)), present)
        state.tokens[:, :, state.length] = candidates.gather(1, sequence_of[:, None]).transpose(1, 2)
        state.length += 1

    def prefill(self, state: State, prompts: Sequence[Ids], seed: Sequence[int]) -> None:
        """Reset the state, put each prompt in its group's row of the cache, and sample the first tokens."""
        model, device = state.model, state.cursor.device
        last_hidden: dict[int, Tensor] = {}
        for trees in pack(prompts, self.token_budget, device):  # a prefix that prompts share is computed once
            rows, slots = trees.tokens.shape
            cache = Cache(model.empty_cache(rows, slots), torch.arange(slots, device=device))
            hidden = model(trees.tokens, trees.positions, trees.mask, cache).flatten(0, 1)
            entries = cache.entries.movedim(0, 3).flatten(3, 4)  # [layers, 2, kv_heads, rows * slots, head_width]
            for group, path in trees.paths.items():
                state.cache[group, :, :, :, : len(path)] = entries.index_select(3, upload(path, device))
                last_hidden[group] = hidden[int(path[-1])]

        groups, rollouts, _ = state.tokens.shape
        state.prompt_length.copy_(padded([[len(prompt)] for prompt in prompts], device, int))
        state.visible.copy_(torch.arange(state.visible.shape[2], device=device) < state.prompt_length[:, :, None])
        state.cursor.fill_(max(map(len, prompts)))
        state.length.zero_()
        # A random number of 0 could pick a token of probability 0, so the range is (0, 1].
        uniform = 1 - np.random.default_rng(seed).random((self.max_new_tokens, groups, rollouts), np.float32)
        state.uniform.copy_(upload(uniform, device).permute(1, 2, 0))
        # So far, all the completions of a group have the same sequence: its prompt.
        hidden = torch.stack([last_hidden[group] for group in range(groups)])[:, None]
        self.append_tokens(state, hidden, state.tokens.new_zeros(groups, rollouts), present=None)

    def is_finished(self, completion: Ids) -> bool:
        return len(completion) == self.max_new_tokens or (bool(completion) and self.ended(completion))

    def read_tokens(self, groups: list[Completions], tokens: Tensor) -> list[list[bool]]:
        """Append new `tokens` [groups, rollouts, any] to the completions, and return which are still unfinished."""
        for group, rows in zip(groups, tokens.tolist(), strict=True):
            for completion, row in zip(group, rows, strict=True):
                for token in row:
                    if self.is_finished(completion):
                        break
                    completion.append(token)
        return [[not self.is_finished(completion) for completion in group] for group in groups]

    def decode_distinct(self, prompts: Sequence[Ids], groups: list[Completions], seed: Sequence[int]) -> None:
        """The loop for a CPU, which computes each distinct unfinished sequence once."""
        cpu.trim_heap()
        state = self.allocate(len(prompts), len(groups[0]), max(map(len, prompts)))
        # Lay the weights out for fast matrix products. This is redone in each call, so it has the latest update.
        state.model = cpu.with_layers(self.model, cpu.prepacked)
        self.prefill(state, prompts, seed)
        groups = list(groups)  # a finished group leaves this list, but stays in the caller's
        for length in range(self.max_new_tokens):
            unfinished = self.read_tokens(groups, state.tokens[:, :, length : length + 1])
            for g in reversed(range(len(groups))):
                if not any(unfinished[g]):  # the last group takes this one's row, so the cache is never copied whole
                    last = len(groups) - 1
                    groups[g], unfinished[g] = groups[last], unfinished[last]
                    for rows in state.by_group().values():
                        rows[g] = rows[last]
                    del groups[last], unfinished[last]
            if not groups:
                break
            state, sequences = state.first(len(groups)), distinct_sequences(groups, unfinished, self.model.device)
            self.step(state, sequences, slots=int(state.cursor) + sequences.representative.shape[1])
        del state
        cpu.trim_heap()

    def decode_with_graphs(self, prompts: Sequence[Ids], groups: list[Completions], seed: Sequence[int]) -> None:
        """The loop for a GPU, where no tensor changes its shape."""
        rollouts, longest = len(groups[0]), max(map(len, prompts))
        recording = self.graphs.fitting(self, len(prompts), rollouts, longest)  # a state, and graphs that step it
        state = recording.state.first(len(prompts))
        self.prefill(state, prompts, seed)
        for start in range(0, self.max_new_tokens, GPU_STEPS_PER_CHECK):
            end = min(start + GPU_STEPS_PER_CHECK, self.max_new_tokens)
            for length in range(max(start, 1), end):  # the prefill has sampled the first token
                recording.replay(slots=longest + length * rollouts)  # this runs `step`
            if not any(map(any, self.read_tokens(groups, state.tokens[:, :, start:end]))):
                break

    def allocate(self, groups: int, rollouts: int, longest_prompt: int) -> State:
        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self.model.device)

        slots = longest_prompt + rollouts * self.max_new_tokens
        slots += -slots % 16  # a GPU's attention kernel wants an aligned mask
        return State(
            model=self.model,
            length=zeros(1),
            cursor=zeros(1),
            cache=self.model.empty_cache(groups, slots),
            visible=zeros(groups, rollouts, slots, dtype=torch.bool),
            prompt_length=zeros(groups, 1),
            uniform=zeros(groups, rollouts, self.max_new_tokens, dtype=torch.float32),
            tokens=zeros(groups, rollouts, self.max_new_tokens),
        )


def distinct_sequences(groups: list[Completions], unfinished: list[list[bool]], device: torch.device) -> Sequences:
    """Each group's distinct unfinished completions. A finished one gets sequence 0, and its new tokens are ignored."""
    sequence_of, rollouts = [], []
    for group, is_unfinished in zip(groups, unfinished, strict=True):
        rollout_with = {tuple(ids): r for r, ids in enumerate(group) if is_unfinished[r]}
        number_of = {sequence: number for number, sequence in enumerate(rollout_with)}
        sequence_of.append([number_of.get(tuple(ids), 0) for ids in group])
        rollouts.append(list(rollout_with.values()))
    present = padded([[True] * len(row) for row in rollouts], device, bool)
    if_padded = None if present.all() else present
    return Sequences(padded(sequence_of, device, int), padded(rollouts, device, int), if_padded)
