"""DAPO's dynamic sampling, for --resample."""

from collections.abc import Callable
from dataclasses import replace

from .. import distributed
from ..trainer import Group, Trainer


def resampled(
    groups: list[Group], rounds: int, collect: Callable[..., list[Group]], trainer: Trainer, step: int
) -> list[Group]:
    """Groups from further prompts replace those whose rewards are all equal."""
    config, groups = trainer.config, list(groups)
    for round_number in range(1, rounds + 1):
        flat = [g for g, group in enumerate(groups) if group.flat]
        if not distributed.gather(flat):
            break
        seed = config.seed + round_number * 2**40  # far from the seed of any other run
        further = collect(replace(trainer, config=replace(config, seed=seed)), step)
        for g, group in zip(flat, (group for group in further if not group.flat), strict=False):
            groups[g] = replace(group, first_drawn=groups[g].first_drawn or groups[g])
    return groups
