"""The sampler's step, wrapped to suit each device. The completions come from the same distribution."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import torch
from torch import Tensor

from ..batch import Ids, shared_length
from ..model import Cache
from ..sampler import GroupSampler, State
from .allocator import trim_heap
from .device import cuda_graph
from .graphs import Graphs
from .products import Matrix, Product, prepacked, with_matrices

GPU_STEPS_PER_CHECK = 8  # asking a GPU "all finished?" makes the host wait for it


@dataclass(eq=False, kw_only=True)
class FastSampler(GroupSampler):
    stop_length: Callable[[Ids], int] | None = None  # where a stop text ends a completion, or 0 if none does
    longest_prompt: int = 0  # giving the longest that will come lets one shape of CUDA graph serve every call
    compile: bool = False
    drawn: Counter[str] = field(default_factory=Counter)  # its "tokens"; a copy of the sampler adds to the same count
    remembered: tuple[Ids, Tensor] | None = None  # a prompt and its cache: see `remember`
    graphs: Graphs = field(default_factory=Graphs)

    def until_stop(self, ids: Ids) -> Ids:
        ids = super().until_stop(ids)
        if self.stop_length and (length := self.stop_length(ids)):
            ids = ids[:length]
        self.drawn["tokens"] += len(ids)
        return ids

    def all_finished(self, state: State) -> bool:
        """Text is read on the host, so this is where a stop text finishes a completion."""
        if self.stop_length:
            live = ~state.finished
            drawn = state.output[: int(state.time), state.completion[live]].T.tolist()
            state.finished[live] = state.finished.new_tensor([self.stop_length(ids) > 0 for ids in drawn])
        return bool(state.finished.all())

    def complete(self, prompts: Sequence[Ids], rollouts: int, seed: Sequence[int]) -> State:
        decode = self.decode_graph if self.model.device.type == "cuda" else self.decode_eager
        return decode(prompts, rollouts, seed)

    def decode_eager(self, prompts: Sequence[Ids], rollouts: int, seed: Sequence[int]) -> State:
        """On a CPU the arithmetic is the cost: look only at slots in use, and compute each live text once."""
        trim_heap()
        texts = DistinctTexts()
        # This model lasts only as long as the call, so its prepacked matrices cannot go stale.
        fast = replace(self, model=with_matrices(self.model, lambda layer: texts.once_each(prepacked(layer))))
        state = self.allocate(len(prompts), rollouts, max(map(len, prompts)))
        fast.prefill(state, prompts, seed)
        while state.time < self.max_new_tokens and not self.all_finished(state):
            drop_finished(state)
            texts.find(state)
            fast.step(state, int(state.cursor) + state.token.shape[1])
        del fast  # so that its matrices are handed back too
        trim_heap()
        return state

    def decode_graph(self, prompts: Sequence[Ids], rollouts: int, seed: Sequence[int]) -> State:
        """On a GPU launching kernels is the cost: keep every shape fixed, and replay the step as one graph."""
        longest = max(map(len, prompts))
        shape = self.graphs.fitting(self, self.record, len(prompts), rollouts, longest, self.longest_prompt or longest)
        state = shape.first_rows(len(prompts))
        ended = 0  # so many of the first completions are known to have ended
        self.prefill(state, prompts, seed)
        for time in range(1, self.max_new_tokens):
            if time % GPU_STEPS_PER_CHECK == 0:
                drawn = state.output[:time].T.tolist()
                ended += len(list(takewhile(self.has_ended, drawn[ended:])))
                if ended == len(drawn):
                    break
            shape.replay(slots=longest + time * rollouts)
        return state

    def record(self, state: State, slots: int) -> Callable[[], None]:
        if not self.compile:
            return cuda_graph(lambda: self.step(state, slots))
        step = torch.compile(self.step, dynamic=False)
        with torch._dynamo.config.patch(recompile_limit=64):  # by default, the ninth graph would be left uncompiled
            return cuda_graph(lambda: step(state, slots))

    def has_ended(self, ids: Ids) -> bool:
        return not set(self.stop_ids).isdisjoint(ids) or bool(self.stop_length and self.stop_length(ids))

    @torch.no_grad()
    def remember(self, prompt: Ids) -> None:
        """From now on, a lone prompt computes only where it differs from this one. The weights must not change."""
        state = self.allocate(1, 1, len(prompt))
        self.cache_prompts(state, [prompt])
        self.remembered = (prompt, state.cache)

    def cache_prompts(self, state: State, prompts: Sequence[Ids]) -> Tensor:
        if not self.remembered or len(prompts) > 1:
            return super().cache_prompts(state, prompts)
        (prompt,), (earlier, entries) = prompts, self.remembered
        known = shared_length(earlier, prompt[:-1])
        state.cache[..., :known, :] = entries[..., :known, :]
        slots = torch.arange(len(prompt), device=self.model.device)
        tokens, new = slots.new_tensor([prompt[known:]]), slots[known:]
        return self.model(tokens, new[None], slots <= new[None, :, None], Cache(state.cache, new))[:, -1]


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


class DistinctTexts:
    """Siblings often agree for many tokens. A matrix then multiplies one row for each text, and all get the result."""

    places: Tensor | None = None  # in the flattened state, one for each live text; None while all texts differ
    text_of: Tensor  # [groups, rollouts]. Nobody reads what a finished completion draws, so it gets text 0

    def find(self, state: State) -> None:
        drawn = state.output[: int(state.time), state.completion.flatten()].T.tolist()
        rollouts, text_of = state.token.shape[1], [0] * len(drawn)
        numbers: dict[tuple[int, ...], int] = {}
        places: dict[int, int] = {}
        for place in (~state.finished).flatten().nonzero()[:, 0].tolist():
            text_of[place] = numbers.setdefault((place // rollouts, *drawn[place]), len(numbers))
            places.setdefault(text_of[place], place)
        self.places = state.token.new_tensor(list(places.values())) if len(places) < len(drawn) else None
        self.text_of = state.token.new_tensor(text_of).view_as(state.token)

    def once_each(self, layer: Matrix) -> Product:
        def multiply(x: Tensor) -> Tensor:
            return layer(x) if self.places is None else layer(x.flatten(0, 1)[self.places])[self.text_of]

        return Product(layer, multiply)
