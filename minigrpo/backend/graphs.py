"""The decode step as CUDA graphs. Recording one is slow, so each serves many calls."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..sampler import GroupSampler, State

KEPT = 4  # shapes; each holds a cache
LENGTHS = 3  # graphs of a shape, which read a third of its slots, two thirds, and all
COMPLETIONS = 8  # a shape has a multiple of so many

Record = Callable[[State, int], Callable[[], None]]  # gives the replay of a step that reads so many slots


@dataclass(frozen=True)
class Shape:
    """One state, and the graphs that step it."""

    fixed: tuple[object, ...]  # what its graphs have built in, other than sizes
    longest_prompt: int
    state: State
    graphs: dict[int, Callable[[], None]]  # by how many slots each reads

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
        alike = (shape for shape in self.shapes if shape.fixed == fixed)
        roomy = (shape for shape in alike if len(shape.state.token) >= groups and shape.longest_prompt >= longest)
        shape = min(roomy, key=lambda shape: shape.state.owner.numel(), default=None)
        self.shapes = [other for other in self.shapes if other is not shape][1 - KEPT :]
        if shape is None:
            room = expected if longest <= expected else 2 * longest  # such as a later turn's, and there may be longer
            groups += -groups % math.ceil(COMPLETIONS / rollouts)
            state = sampler.allocate(groups, rollouts, room)
            shape = Shape(fixed, room, state, recorded(record, state))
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
