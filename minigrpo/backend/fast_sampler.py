"""The sampler's step, wrapped to suit each device. The completions come from the same distribution."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from itertools import takewhile

import torch
from torch import Tensor, nn

from ..batch import Ids
from ..model import Cache
from ..sampler import GroupSampler, State
from .allocator import own_heap
from .device import cuda_graph, prepacked

GPU_STEPS_PER_CHECK = 8  # asking a GPU "all finished?" makes the host wait for it


@dataclass(eq=False)
class FastSampler(GroupSampler):
    longest_prompt: int = 0  # giving the longest that will come lets one CUDA graph serve every call
    compile: bool = False
    has_stop_text: Callable[[Ids], bool] | None = None  # a completion also ends as soon as this is true of it
    graphs: dict[tuple[int, int, int], tuple[State, Callable[[], None]]] = field(default_factory=dict, init=False)

    def until_stop(self, ids: Ids) -> Ids:
        ids = super().until_stop(ids)
        if has_stop_text := self.has_stop_text:
            return ids[: bisect(range(len(ids)), False, key=lambda length: has_stop_text(ids[:length]))]
        return ids

    def stopped(self, completion: Ids) -> bool:
        return super().stopped(completion) or bool(self.has_stop_text and self.has_stop_text(completion))

    def all_finished(self, state: State) -> bool:
        """Text is read on the host, so this is where a stop text finishes a completion."""
        if self.has_stop_text:
            live = ~state.finished
            drawn = state.output[: int(state.time), state.completion[live]].T.tolist()
            state.finished[live] = state.finished.new_tensor([self.has_stop_text(ids) for ids in drawn])
        return bool(state.finished.all())

    def complete(self, prompts: Sequence[Ids], rollouts: int, seed: Sequence[int]) -> State:
        decode = self.decode_graph if self.model.device.type == "cuda" else self.decode_eager
        with own_heap(self.model.device), prepacked(self.model):
            return decode(prompts, rollouts, seed)

    def decode_eager(self, prompts: Sequence[Ids], rollouts: int, seed: Sequence[int]) -> State:
        """On a CPU the arithmetic is the cost: look only at slots in use, and compute each live text once."""
        state = self.allocate(len(prompts), rollouts, max(map(len, prompts)))
        self.prefill(state, prompts, seed)
        while state.time < self.max_new_tokens and not self.all_finished(state):
            drop_finished(state)
            with once_each(self.model, *distinct_completions(state)):
                self.step(state, int(state.cursor) + state.token.shape[1])
        return state

    def decode_graph(self, prompts: Sequence[Ids], rollouts: int, seed: Sequence[int]) -> State:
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
            if time % GPU_STEPS_PER_CHECK == 0 and self.all_finished(state):
                break
            replay()
        return state


@dataclass(eq=False)
class RememberingSampler(FastSampler):
    """For one prompt at a time, on weights that never change: what it shares with the last is not computed again."""

    last: Ids = field(default_factory=list, init=False)
    entries: Tensor | None = field(default=None, init=False)  # the cache of `last`

    @classmethod
    def like(cls, other: FastSampler) -> "RememberingSampler":
        return cls(**{f.name: getattr(other, f.name) for f in fields(other) if f.init})

    @torch.no_grad()
    def remember(self, prompt: Ids) -> None:
        self.prefill(self.allocate(1, 1, len(prompt)), [prompt], [0])

    def prefill(self, state: State, prompts: Sequence[Ids], seed: Sequence[int]) -> None:
        (prompt,), forward = prompts, self.model.forward
        known = sum(takewhile(bool, map(int.__eq__, self.last, prompt[:-1])))

        def the_rest(tokens: Tensor, positions: Tensor, mask: Tensor, cache: Cache) -> Tensor:
            if self.entries is not None:
                cache.entries[..., :known, :] = self.entries[..., :known, :]
            rest = Cache(cache.entries, cache.slots[known:])
            hidden = forward(tokens[:, known:], positions[:, known:], mask[:, known:], rest)
            self.last, self.entries = prompt, cache.entries
            return torch.nn.functional.pad(hidden, (0, 0, known, 0))

        vars(self.model)["forward"] = the_rest
        try:
            super().prefill(state, prompts, seed)
        finally:
            del vars(self.model)["forward"]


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


def distinct_completions(state: State) -> tuple[Tensor, Tensor]:
    """A place in the flattened state for each live text, and for each completion [groups, rollouts] its text's number.

    Siblings often agree for many tokens. Nobody reads what a finished completion draws, so it gets text 0.
    """
    drawn = state.output[: int(state.time), state.completion.flatten()].T.tolist()
    rollouts, text_of = state.token.shape[1], [0] * len(drawn)
    numbers: dict[tuple[int, ...], int] = {}
    places: dict[int, int] = {}
    for place in (~state.finished).flatten().nonzero()[:, 0].tolist():
        text_of[place] = numbers.setdefault((place // rollouts, *drawn[place]), len(numbers))
        places.setdefault(text_of[place], place)
    return state.token.new_tensor(list(places.values())), state.token.new_tensor(text_of).view_as(state.token)


@contextmanager
def once_each(model: nn.Module, places: Tensor, text_of: Tensor) -> Iterator[None]:
    """Multiply the matrices by one row for each text, and hand the result to every completion that has that text."""
    with ExitStack() as hooks:
        for layer in model.modules() if len(places) < text_of.numel() else ():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: x[0].flatten(0, 1)[places]))
                hooks.enter_context(layer.register_forward_hook(lambda _, x, y: y[text_of]))
        yield
