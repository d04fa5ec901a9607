"""What only a CUDA GPU needs: the sampler's step as CUDA graphs, and a smaller micro-batch when memory runs out."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch

from .errors import say

if TYPE_CHECKING:
    from .sampler import GroupSampler, Sequences, State

KEPT = 4  # recordings; each holds a KV cache
LENGTHS = 3  # graphs in a recording, which read a third of the cache, two thirds, and all of it
COMPLETIONS = 8  # a recording has room for a multiple of this many, if its cache then holds at most two token budgets
LEAST_TOKEN_BUDGET = 256


@dataclass(frozen=True, eq=False)
class Recording:
    """A sampler's state, and the graphs that step it. Smaller batches use its first rows, and ignore the others."""

    key: tuple[object, ...]  # the settings that are built into the graphs
    groups: int
    longest_prompt: int
    state: State
    sequences: Sequences  # the graphs read these tensors, so they must stay alive
    graphs: dict[int, Callable[[], None]]  # by how many slots of the cache each reads

    def replay(self, slots: int) -> None:
        self.graphs[min(length for length in self.graphs if length >= slots)]()


@dataclass
class Graphs:
    """Recording is slow, so each recording serves many calls of the sampler."""

    longest_prompt: int = 0  # if the longest prompt is known beforehand, one recording serves every call
    compile: bool = False
    recordings: list[Recording] = field(default_factory=list)  # the one used last is at the end

    def fitting(self, sampler: GroupSampler, groups: int, rollouts: int, longest: int) -> Recording:
        """The smallest recording with room for these prompts, or else a new one."""
        key = (sampler.model, sampler.temperature, sampler.max_new_tokens, rollouts)
        roomy = [r for r in self.recordings if r.key == key and r.groups >= groups and r.longest_prompt >= longest]
        found = min(roomy, key=lambda r: r.state.visible.numel(), default=None)
        self.recordings = [r for r in self.recordings if r is not found][1 - KEPT :]
        if found is None:
            expected = self.longest_prompt or longest
            room = expected if longest <= expected else 2 * longest  # a later turn of an episode may be longer still
            affordable = 2 * sampler.token_budget // (room + rollouts * sampler.max_new_tokens)
            groups = max(groups, min(affordable, groups + -groups % math.ceil(COMPLETIONS / rollouts)))
            outgrown = [r for r in self.recordings if r.key == key and r.groups <= groups and r.longest_prompt <= room]
            while outgrown:  # their memory is freed first
                self.recordings.remove(outgrown.pop())
            state = sampler.allocate(groups, rollouts, room)
            sequences = state.every_sequence()
            found = Recording(key, groups, room, state, sequences, self.record(sampler, state, sequences))
        self.recordings.append(found)
        return found

    def record(self, sampler: GroupSampler, state: State, sequences: Sequences) -> dict[int, Callable[[], None]]:
        if self.compile:  # only the decoder: torch 2.11 cannot compile a cumulative sum over a large vocabulary
            state = replace(state, model=torch.compile(state.model, dynamic=False))  # type: ignore[arg-type]
        (_, rollouts, slots), graphs = state.visible.shape, {}
        for length in {16 * math.ceil(slots * part / LENGTHS / 16) for part in range(1, LENGTHS + 1)}:
            # Recording takes two steps, and each new token must be able to see itself.
            if length >= min(2 * rollouts, slots) and sampler.max_new_tokens > 1:
                state.cursor.zero_()
                state.length.zero_()
                with torch._dynamo.config.patch(cache_size_limit=64):  # by default, only eight shapes are compiled
                    graphs[length] = cuda_graph(partial(sampler.step, state, sequences, length))
        return graphs


def cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    """Record the kernels that `step` launches, and return the function that replays them. This runs `step` once."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # libraries allocate and compile on first use, which a recording does not allow
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # cuBLAS keeps a workspace for each stream, and streams are reused. Clearing them gives each graph its own.
    torch._C._cuda_clearCublasWorkspaces()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    torch._C._cuda_clearCublasWorkspaces()
    return graph.replay


def retry_if_out_of_memory(learn: Callable[..., dict[str, float]]) -> Callable[..., dict[str, float]]:
    """If a GPU runs out of memory before any weight has changed, `Trainer.learn` starts over with half the budget."""

    @wraps(learn)
    def retried(trainer: Any, *arguments: Any, **keywords: Any) -> dict[str, float]:
        config, updates = trainer.config, trainer.optimizer.updates
        while True:
            try:
                return learn(trainer, *arguments, **keywords)
            except torch.OutOfMemoryError:
                if trainer.optimizer.updates != updates or config.token_budget < 2 * LEAST_TOKEN_BUDGET:
                    raise
            trainer.optimizer.zero_grad()
            trainer.sampler.token_budget = config.token_budget = config.token_budget // 2
            say(f"the GPU ran out of memory, so the run goes on with --token-budget {config.token_budget}")

    return retried
