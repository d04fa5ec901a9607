"""A CPU's decode step. Siblings often agree for many tokens, so the model reads each unfinished text only once.

Siblings that agree share that step's slot of the cache. So in place of an owner for each slot, each completion has a
record of the slots that it sees.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import padded
from ..model import Cache
from ..sampler import PROMPT, GroupSampler, State
from .products import Matrix, Product


class Texts:
    sees: Tensor  # [groups, rollouts, slots]
    live: Tensor | None = None  # [groups, texts], false in padding; only while the model reads a padded step
    row_of: Tensor  # [groups, texts], each live one's place among all the live ones

    def begin(self, state: State) -> None:
        self.sees = (state.owner == PROMPT)[:, None].repeat(1, state.token.shape[1], 1)

    def step(self, sampler: GroupSampler, state: State) -> None:
        """What `sampler.step` does."""
        writers, text_of, live = distinct_texts(state)
        start, end = int(state.cursor), int(state.cursor) + writers.shape[1]
        self.sees[..., start:end] = F.one_hot(text_of, end - start)
        mask = self.sees[..., :end].take_along_dim(writers[..., None], dim=1)  # [groups, texts, slots]
        cache = Cache(state.cache, torch.arange(start, end, device=mask.device))
        self.row_of = (live.flatten().cumsum(0) - 1).view_as(live)
        self.live = None if live.all() else live
        hidden = sampler.model(state.token.gather(1, writers), state.position, mask, cache)
        self.live = None
        state.cursor.fill_(end)
        state.position += 1

        # Each text draws a token for all of its group, and each completion then takes the one of its own text.
        noise = state.noise[state.time, state.completion][:, None].expand(*live.shape, -1)
        tokens = sampler.pick(hidden[live], noise[live])  # [live texts, rollouts]
        sampler.append(state, tokens.gather(0, self.row_of.gather(1, text_of)))

    def without_padding(self, layer: Matrix) -> Product:
        return Product(layer, lambda x: layer(x) if self.live is None else layer(x[self.live])[self.row_of])

    def drop_finished(self, state: State) -> None:
        """The last groups take the rows of those that have finished, so that the cache is never copied whole."""
        finished = state.finished.all(1)
        if not finished.any():
            return
        count = int((~finished).sum())
        rows = torch.arange(len(finished), device=finished.device)
        kept, freed, moved = rows[:count].clone(), finished[:count], rows[count:][~finished[count:]]
        for free, last in zip(kept[freed], moved, strict=True):
            state.cache[:, :, free] = state.cache[:, :, last]
        kept[freed] = moved
        self.sees, state.cache, state.position = self.sees[kept], state.cache[:, :, :count], state.position[kept]
        state.completion, state.token, state.finished = state.completion[kept], state.token[kept], state.finished[kept]


def distinct_texts(state: State) -> tuple[Tensor, Tensor, Tensor]:
    """A completion that has each unfinished text, [groups, texts]; each completion's text; and which are no padding.

    Nobody reads what a finished completion draws, so it gets text 0.
    """
    drawn = state.output[: int(state.time), state.completion].permute(1, 2, 0).tolist()  # [groups][rollouts][time]
    writers, text_of = [], []
    for group, finished in zip(drawn, state.finished.tolist(), strict=True):
        writer_of = {tuple(ids): r for r, ids in enumerate(group) if not finished[r]}
        numbers = {text: number for number, text in enumerate(writer_of)}
        writers.append(list(writer_of.values()))
        text_of.append([numbers.get(tuple(ids), 0) for ids in group])
    device = state.token.device
    live = padded([[True] * len(row) for row in writers], device, bool)
    return padded(writers, device, int), padded(text_of, device, int), live
