"""The decode step as CUDA graphs. Recording one is slow, so each serves many calls."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..sampler import GroupSampler, State

KEPT = 4  # shapes; each holds a cache
LENGTHS = 3  # graphs of a shape, which read a third of its slots, two thirds, and all
COMPLETIONS = 8  # a shape has a multiple of so many, if its cache then holds at most two token budgets

Record = Callable[[State, int], Callable[[], None]]  # gives the replay of a step that reads so many slots


@dataclass(frozen=True)
class Shape:
    """One state, and the graphs that step it."""

    fixed: tuple[object, ...]  # what its graphs have built in, other than sizes
    longest_prompt: int
    state: State
    graphs: dict[int, Callable[[], None]]  # by how many slots each reads
    stops: Tensor  # the graphs read it, and may outlive the sampler that made it

    def has_room(self, fixed: tuple[object, ...], groups: int, longest: int) -> bool:
        return self.fixed == fixed and len(self.state.token) >= groups and self.longest_prompt >= longest

    def fits_in(self, fixed: tuple[object, ...], groups: int, longest: int) -> bool:
        return self.fixed == fixed and len(self.state.token) <= groups and self.longest_prompt <= longest

    def first_rows(self, groups: int) -> State:
        """A view of the state. The graphs step the other rows too, and nobody reads what those draw."""
        state, completions = self.state, groups * self.state.token.shape[1]
        by_group = {
            name: getattr(state, name)[:groups] for name in ("owner", "completion", "token", "position", "finished")
        }
        by_completion = {"noise": state.noise[:, :completions], "output": state.output[:, :completions]}
        return replace(state, cache=state.cache[:, :, :groups], **by_group, **by_completion)

    def replay(self, slots: int) -> None:
        """Take a step that can see this many slots."""
        self.graphs[min(length for length in self.graphs if length >= slots)]()


@dataclass
class Graphs:
    shapes: list[Shape] = field(default_factory=list)  # the latest used is last

    def fitting(
        self, sampler: GroupSampler, record: Record, groups: int, rollouts: int, longest: int, expected: int
    ) -> Shape:
        """The smallest shape with room for these prompts; or a new one, with room for all that are `expected`."""
        fixed = (sampler.model, sampler.temperature, sampler.max_new_tokens, sampler.stop_ids, rollouts)
        roomy = (shape for shape in self.shapes if shape.has_room(fixed, groups, longest))
        shape = min(roomy, key=lambda shape: shape.state.owner.numel(), default=None)
        self.shapes = [other for other in self.shapes if other is not shape][1 - KEPT :]
        if shape is None:
            room = expected if longest <= expected else 2 * longest  # such as a later turn's, and there may be longer
            affordable = 2 * sampler.token_budget // (room + rollouts * sampler.max_new_tokens)
            groups = max(groups, min(affordable, groups + -groups % math.ceil(COMPLETIONS / rollouts)))
            self.shapes = [other for other in self.shapes if not other.fits_in(fixed, groups, room)]
            state = sampler.allocate(groups, rollouts, room)
            shape = Shape(fixed, room, state, recorded(record, state), sampler.stops)
        self.shapes.append(shape)
        return shape


def recorded(record: Record, state: State) -> dict[int, Callable[[], None]]:
    slots, graphs = state.owner.shape[1], {}
    least = 2 * state.token.shape[1]  # recording steps the state, and every new token must see itself
    for length in {16 * math.ceil(slots * part / LENGTHS / 16) for part in range(1, LENGTHS + 1)}:
        if length >= min(least, slots) and len(state.noise) > 1:
            state.cursor.zero_()
            state.time.zero_()
            graphs[length] = record(state, length)
    return graphs
