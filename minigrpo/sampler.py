"""Token ids in, grouped token ids out.

A group has one row of the cache: its prompt, computed once, then the tokens of all its completions in the order drawn.

    slot    0 1 2 3 | 4 5 6 | 7 8 9 | ...
    owner   p p p - | 0 1 2 | 0 1 2 | ...

A token sees the slots that the prompt (p) or its own completion owns. Nobody owns the padding (-) after a short prompt.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .batch import Ids, pack, upload
from .model import Cache, Model

Completions = list[Ids]  # those of one group

PROMPT, NOBODY = -1, -2  # owners of a slot, beside the completions 0, 1, ...


@dataclass
class State:
    """All that a decode step reads and writes. It is changed in place, so that a CUDA graph can replay the step."""

    cache: Tensor  # [layers, 2, groups, kv_heads, slots, head_width]
    owner: Tensor  # [groups, slots]
    cursor: Tensor  # [1], the first free slot
    time: Tensor  # [1], how many tokens each completion has
    noise: Tensor  # [max_new_tokens, completions], uniform in (0, 1]: a 0 could pick a token of probability 0
    output: Tensor  # [max_new_tokens, completions]; what follows a stop token is ignored
    completion: Tensor  # [groups, rollouts], each one's number: its mark in `owner`, its column in `noise` and `output`
    token: Tensor  # [groups, rollouts], the latest drawn
    position: Tensor  # [groups, 1], of that token
    finished: Tensor  # [groups, rollouts]


@dataclass(eq=False)
class GroupSampler:
    """Draws completions from softmax(logits / temperature), with no top-k, top-p or penalty. Temperature 0 is greedy.

    This is the plain version. Runs use backend/fast_sampler.py, which wraps `step` to suit each device.
    """

    model: Model
    stop_ids: Collection[int]
    max_new_tokens: int
    temperature: float
    token_budget: int

    def __post_init__(self) -> None:
        self.stops = torch.tensor(list(self.stop_ids), dtype=torch.long, device=self.model.device)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Ids], rollouts: int, seed: Sequence[int]) -> list[Completions]:
        """`rollouts` completions of each prompt. Each ends with its stop token, unless it was cut off."""
        drawn = self.complete(prompts, rollouts, seed).output.T.tolist()  # [completions][max_new_tokens]
        completions = [self.until_stop(ids) for ids in drawn]
        return [completions[start : start + rollouts] for start in range(0, len(completions), rollouts)]

    def until_stop(self, ids: Ids) -> Ids:
        stops = [ids.index(stop) for stop in self.stop_ids if stop in ids]
        return ids[: min(stops) + 1] if stops else ids

    def complete(self, prompts: Sequence[Ids], rollouts: int, seed: Sequence[int]) -> State:
        state = self.allocate(len(prompts), rollouts, longest_prompt=max(map(len, prompts)))
        self.prefill(state, prompts, seed)
        while state.time < self.max_new_tokens and not state.finished.all():
            self.step(state, slots=int(state.cursor) + rollouts)
        return state

    def prefill(self, state: State, prompts: Sequence[Ids], seed: Sequence[int]) -> None:
        """Start `state` afresh: cache the prompts, and draw the first tokens."""
        hidden = self.cache_prompts(state, prompts)
        lengths = np.array([[len(prompt)] for prompt in prompts])  # [groups, 1]
        in_prompt = np.arange(state.owner.shape[1]) < lengths  # [groups, slots]
        state.owner.copy_(upload(np.where(in_prompt, PROMPT, NOBODY), hidden.device))
        state.position.copy_(upload(lengths, hidden.device))
        state.cursor.fill_(int(lengths.max()))
        state.time.zero_()
        state.finished.zero_()
        noise = 1 - np.random.default_rng(seed).random(state.noise.shape, np.float32)
        state.noise.copy_(upload(noise, hidden.device))
        self.draw(state, hidden[:, None])

    def cache_prompts(self, state: State, prompts: Sequence[Ids]) -> Tensor:
        """Put each prompt in its group's row, computing once what they share. Returns its last hidden state."""
        model = self.model
        last_hidden: dict[int, Tensor] = {}
        for batch in pack(prompts, self.token_budget, model.device):
            rows, slots = batch.tokens.shape
            cache = Cache(model.empty_cache(rows, slots), torch.arange(slots, device=model.device))
            hidden = model(batch.tokens, batch.positions, batch.mask, cache).flatten(0, 1)  # [places, width]
            entries = cache.entries.transpose(2, 3).flatten(3, 4)  # [layers, 2, kv_heads, places, head_width]
            for group, places in batch.paths.items():  # copy each prompt out of its tree
                state.cache[:, :, group, :, : len(places)] = entries.index_select(3, upload(places, model.device))
                last_hidden[group] = hidden[int(places[-1])]
        return torch.stack([last_hidden[group] for group in range(len(prompts))])  # [groups, width]

    def step(self, state: State, slots: int) -> None:
        """Give every completion one more token, looking at the first `slots` slots. Reads nothing back to the host."""
        rollouts = state.token.shape[1]
        new = state.cursor + torch.arange(rollouts, device=state.cursor.device)
        state.owner[:, new] = state.completion
        owner = state.owner[:, None, :slots]
        mask = (owner == PROMPT) | (owner == state.completion[:, :, None])  # [groups, rollouts, slots]
        hidden = self.model(state.token, state.position, mask, Cache(state.cache, new))
        state.cursor += rollouts
        state.position += 1
        self.draw(state, hidden)

    def draw(self, state: State, hidden: Tensor) -> None:
        """Draw each completion's next token, given `hidden` [groups, rollouts or 1, width]."""
        # Each distribution has its draws in the last axis. That is [groups, rollouts, 1]; but after the prompt,
        # where siblings share one distribution, [groups, 1, rollouts].
        noise = state.noise[state.time, state.completion].view(*hidden.shape[:2], -1)
        self.append(state, self.pick(hidden, noise).flatten(1))

    def pick(self, hidden: Tensor, noise: Tensor) -> Tensor:
        """A token is the first whose cumulative probability reaches its noise: one random number, not one a logit."""
        if self.temperature == 0:
            return self.model.logits(hidden).argmax(-1, keepdim=True).expand_as(noise)
        cumulative = self.model.logits(hidden, self.temperature).softmax(-1).cumsum_(-1)
        token = torch.searchsorted(cumulative, noise * cumulative[..., -1:])
        return token.clamp_(max=cumulative.shape[-1] - 1)  # NaN logits would index past the end

    def append(self, state: State, token: Tensor) -> None:
        state.token.copy_(token)
        state.output[state.time, state.completion] = state.token
        state.finished |= (state.token[..., None] == self.stops).any(-1)
        state.time += 1

    def allocate(self, groups: int, rollouts: int, longest_prompt: int) -> State:
        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self.model.device)

        slots = longest_prompt + rollouts * self.max_new_tokens
        slots += -slots % 16  # a GPU's attention kernel wants an aligned mask
        return State(
            cache=self.model.empty_cache(groups, slots),
            owner=zeros(groups, slots),
            cursor=zeros(1),
            time=zeros(1),
            noise=zeros(self.max_new_tokens, groups * rollouts, dtype=torch.float32),
            output=zeros(self.max_new_tokens, groups * rollouts),
            completion=torch.arange(groups * rollouts, device=self.model.device).view(groups, rollouts),
            token=zeros(groups, rollouts),
            position=zeros(groups, 1),
            finished=zeros(groups, rollouts, dtype=torch.bool),
        )
