"""Token ids in, grouped token ids out.

A group has one row of the cache: its prompt, computed once, then the tokens of all its completions in the order drawn.

    slot    0 1 2 3 | 4 5 6 | 7 8 9 | ...
    owner   p p p - | 0 1 2 | 0 1 2 | ...

A token sees the slots that the prompt (p) or its own completion owns. Nobody owns the padding (-) after a short prompt.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .backend.device import cuda_graph, own_heap, prepacked
from .batch import pack
from .model import Cache, Model

PROMPT, NOBODY = -1, -2  # owners of a slot, beside the completions 0, 1, ...
GPU_STEPS_PER_CHECK = 8  # asking a GPU "all finished?" makes the host wait for it


@dataclass
class State:
    """All that a decode step reads and writes. It is changed in place, so that a CUDA graph can replay the step."""

    cache: Tensor  # [layers, 2, groups, kv_heads, slots, head_width]
    owner: Tensor  # [groups, slots]
    cursor: Tensor  # [1], the first free slot
    time: Tensor  # [1], how many tokens each completion has
    noise: Tensor  # [max_new_tokens, completions], uniform in (0, 1]
    output: Tensor  # [max_new_tokens, completions]
    completion: Tensor  # [groups, rollouts], columns of `noise` and `output`
    token: Tensor  # [groups, rollouts], the latest drawn
    position: Tensor  # [groups, 1], of that token
    finished: Tensor  # [groups, rollouts]


class Sampler:
    """Draws completions from softmax(logits / temperature), with no top-k, top-p or penalty. Temperature 0 is greedy.

    Giving the `longest_prompt` that will come lets one CUDA graph serve every call.
    """

    def __init__(
        self,
        model: Model,
        stop_ids: Collection[int],
        max_new_tokens: int,
        temperature: float,
        token_budget: int,
        longest_prompt: int = 0,
        compile: bool = False,
    ) -> None:
        self.model, self.stop_ids, self.max_new_tokens = model, stop_ids, max_new_tokens
        self.temperature, self.token_budget = temperature, token_budget
        self.longest_prompt, self.compile = longest_prompt, compile
        self.stops = torch.tensor(list(stop_ids), dtype=torch.long, device=model.device)
        self.graphs: dict[tuple[int, int, int], tuple[State, Callable[[], None]]] = {}

    @torch.no_grad()
    def __call__(self, prompts: Sequence[list[int]], rollouts: int, seed: Sequence[int]) -> list[list[list[int]]]:
        """[prompt][rollout] -> token ids, ending with the stop token unless the completion was cut off."""
        decode = self.decode_graph if self.model.device.type == "cuda" else self.decode_eager
        with own_heap(self.model.device), prepacked(self.model):
            columns = decode(prompts, rollouts, seed).output.T.tolist()
        stops = [next((t for t, token in enumerate(ids) if token in self.stop_ids), len(ids)) for ids in columns]
        completions = [ids[: stop + 1] for ids, stop in zip(columns, stops, strict=True)]
        return [completions[start : start + rollouts] for start in range(0, len(completions), rollouts)]

    def step(self, state: State, slots: int) -> None:
        """Give every completion one more token, looking at the first `slots` slots. Reads nothing back to the host."""
        rollouts = state.token.shape[1]
        new = state.cursor + torch.arange(rollouts, device=state.cursor.device)
        state.owner.index_copy_(1, new, state.completion)
        owner = state.owner[:, None, :slots]
        mask = (owner == PROMPT) | (owner == state.completion[:, :, None])  # [groups, rollouts, slots]
        hidden = self.model(state.token, state.position, mask, Cache(state.cache, new))
        state.cursor += rollouts
        state.position += 1
        self.draw(state, hidden)

    def draw(self, state: State, hidden: Tensor) -> None:
        """Draw each completion's next token, given `hidden` [groups, rollouts or 1, width]."""
        if self.temperature == 0:
            state.token.copy_(self.model.logits(hidden).argmax(-1))
        else:
            # Inverting the distribution function takes one random number a token; `multinomial` takes one a logit.
            cumulative = self.model.logits(hidden, self.temperature).softmax(-1).cumsum_(-1)
            noise = state.noise[state.time, state.completion].view(*hidden.shape[:2], -1)
            token = torch.searchsorted(cumulative, noise * cumulative[..., -1:])
            state.token.copy_(token.flatten(1).clamp_(max=cumulative.shape[-1] - 1))  # NaN sorts past the end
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

    def prefill(self, state: State, prompts: Sequence[list[int]], seed: Sequence[int]) -> None:
        """Start `state` afresh: cache the prompts, computing once what they share, and draw the first tokens."""
        model, last_hidden = self.model, {}
        for batch in pack(prompts, self.token_budget, model.device):
            rows, slots = batch.tokens.shape
            tree = Cache(model.empty_cache(rows, slots), torch.arange(slots, device=model.device))
            hidden = model(batch.tokens, batch.positions, batch.mask, tree)
            for group, path in batch.paths.items():
                row, path = int(path[0]) // slots, (path % slots).to(model.device)
                state.cache[:, :, group, :, : len(path)] = tree.entries[:, :, row].index_select(3, path)
                last_hidden[group] = hidden[row, path[-1:]]
        lengths = torch.tensor([[len(prompt)] for prompt in prompts])
        state.owner.copy_(torch.where(torch.arange(state.owner.shape[1]) < lengths, PROMPT, NOBODY))
        state.position.copy_(lengths)
        state.cursor.fill_(int(lengths.max()))
        state.time.zero_()
        state.finished.zero_()
        state.noise.copy_(torch.from_numpy(1 - np.random.default_rng(seed).random(state.noise.shape, np.float32)))
        self.draw(state, torch.stack([last_hidden[group] for group in range(len(prompts))]))

    def decode_eager(self, prompts: Sequence[list[int]], rollouts: int, seed: Sequence[int]) -> State:
        """On a CPU the arithmetic is the cost: look only at slots in use, and let finished completions leave."""
        state = self.allocate(len(prompts), rollouts, max(map(len, prompts)))
        self.prefill(state, prompts, seed)
        while state.time < self.max_new_tokens and not state.finished.all():
            drop_finished(state)
            self.step(state, int(state.cursor) + state.token.shape[1])
        return state

    def decode_graph(self, prompts: Sequence[list[int]], rollouts: int, seed: Sequence[int]) -> State:
        """On a GPU launching kernels is the cost: keep every shape fixed, and replay the step as one graph."""
        self.longest_prompt = max(self.longest_prompt, *map(len, prompts))
        shape = (len(prompts), rollouts, self.longest_prompt)
        if shape not in self.graphs:
            state = self.allocate(*shape)
            step = torch.compile(self.step, dynamic=False) if self.compile else self.step
            self.graphs = {shape: (state, cuda_graph(lambda: step(state, state.owner.shape[1])))}
        state, replay = self.graphs[shape]
        self.prefill(state, prompts, seed)
        for time in range(1, self.max_new_tokens):
            if time % GPU_STEPS_PER_CHECK == 0 and state.finished.all():
                break
            replay()
        return state


def drop_finished(state: State) -> None:
    """Narrow the state to the unfinished completions, as far as a rectangle allows."""
    live = (~state.finished).sum(1)
    order = state.finished.int().argsort(dim=1, stable=True)[:, : int(live.max())]
    state.completion, state.token = state.completion.gather(1, order), state.token.gather(1, order)
    state.finished = state.finished.gather(1, order)
    keep = live > 0
    if keep.float().mean() <= 0.75:  # dropping groups copies the cache, so wait until it is worth that
        state.cache, state.owner, state.position = state.cache[:, :, keep], state.owner[keep], state.position[keep]
        state.completion, state.token, state.finished = state.completion[keep], state.token[keep], state.finished[keep]
