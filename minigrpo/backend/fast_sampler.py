"""The sampler's step, wrapped to suit each device. The completions come from the same distribution."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import cast

import torch
from torch import Tensor

from ..batch import Ids, shared_length
from ..model import Cache, Model
from ..sampler import GroupSampler, State
from .allocator import trim_heap
from .device import cuda_graph
from .graphs import Graphs
from .products import prepacked, with_matrices
from .texts import Texts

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
        state = self.allocate(len(prompts), rollouts, max(map(len, prompts)))
        texts = Texts()
        # This model lasts only as long as the call, so its prepacked matrices cannot go stale.
        fast = replace(self, model=with_matrices(self.model, lambda layer: texts.without_padding(prepacked(layer))))
        fast.prefill(state, prompts, seed)
        texts.begin(state)
        while state.time < self.max_new_tokens and not self.all_finished(state):
            texts.drop_finished(state)
            texts.step(fast, state)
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
        compiled = copy(self)  # `replace` would make new `stops`, which nothing keeps alive for the graph
        # Only the decoder: torch 2.11 cannot compile the draw's cumulative sum over a large vocabulary.
        compiled.model = cast(Model, torch.compile(self.model, dynamic=False))
        with torch._dynamo.config.patch(cache_size_limit=64):  # by default, the ninth graph would be left uncompiled
            return cuda_graph(lambda: compiled.step(state, slots))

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
