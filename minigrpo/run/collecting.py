"""Calls whatever collects a step's groups, and checks them, so that a fault is named and never trained on."""

import math
from collections.abc import Callable
from dataclasses import replace

from ..backend import processes
from ..backend.setup import Setup
from ..errors import RewardError
from ..task.scoring import checked
from ..trainer import Group, Trainer, sample_and_score

Collect = Callable[[Setup, Trainer, int], list[Group]]  # the step's number -> this process's groups
ROUND_SEEDS = 2**40  # so far apart, a further round has prompts and draws that are no other run's


def step_groups(collect: Collect | None, setup: Setup, trainer: Trainer, step: int) -> list[Group]:
    """The groups of all processes. With `resample`, those of further rounds replace the flat ones, as in DAPO."""
    config, groups = trainer.config, checked_groups(collect, setup, trainer, step)
    for turn in range(1, config.resample + 1):
        flat = [g for g, group in enumerate(groups) if group.flat]
        if not any(processes.gather([len(flat)])):
            break
        again = replace(trainer, config=replace(config, seed=config.seed + turn * ROUND_SEEDS))
        fresh = [group for group in checked_groups(collect, setup, again, step) if not group.flat]
        for g, group in zip(flat, fresh, strict=False):
            groups[g] = replace(group, first_drawn=groups[g].first_drawn or groups[g])
    groups = processes.gather(groups)  # every process needs all of them, for the weights of the loss
    scores = [score for group in groups for score in group.scores]
    if all(score.reward is None for score in scores):
        raise RewardError(f"no completion of step {step} could be scored: {scores[0].reason or 'each reward is None'}")
    return groups


def checked_groups(collect: Collect | None, setup: Setup, trainer: Trainer, step: int) -> list[Group]:
    """A failure in one process is raised in all, so that the leader saves."""
    groups, failures = [], []
    setup.task.steps_taken = step - 1
    try:
        if collect:
            groups = [checked_group(g, trainer.config.rollouts_per_prompt) for g in collect(setup, trainer, step)]
        else:
            groups = sample_and_score(trainer, step)
    except RewardError as error:
        failures.append(error)
    finally:
        setup.task.steps_taken = None
    for failure in processes.gather(failures):
        raise failure
    if not any(processes.gather([len(groups)])):
        raise RewardError(f"`collect` returned no group at step {step}")
    return groups


def checked_group(group: Group, rollouts: int) -> Group:
    lengths = [len(completion) for completion in group.completions]
    if not len(lengths) == len(group.scores) == rollouts:
        fault = f"{len(lengths)} completions and {len(group.scores)} scores, but --rollouts-per-prompt is {rollouts}"
    elif not group.prompt or 0 in lengths:
        fault = "a prompt or a completion with no tokens"
    elif misshapen := [name for name in ("trained", "advantages", "old") if not fits(group, name, lengths)]:
        fault = f"`{misshapen[0]}` that is not lists with one entry for each token of each completion"
    elif not all(math.isfinite(x) for row in (*(group.advantages or ()), *(group.old or ())) for x in row or ()):
        fault = "`advantages` or `old` that is not a finite number"
    elif not set(group.supplied) <= set(range(rollouts)) or any(isinstance(r, bool) for r in group.supplied):
        fault = f"`supplied` that is not a list of indices of its completions: {group.supplied}"
    else:
        return replace(group, scores=[checked(score, "`collect`", group.example) for score in group.scores])
    raise RewardError(f"`collect` returned a group with {fault} (at {group.example.source})")


def fits(group: Group, name: str, lengths: list[int]) -> bool:
    """Whether this field is None, or is a list with a row of the right length for each completion."""
    if (rows := getattr(group, name)) is None:
        return True
    if not isinstance(rows, list | tuple) or len(rows) != len(lengths):
        return False
    given = (pair for pair in zip(rows, lengths, strict=True) if pair[0] is not None or name != "old")
    return all(isinstance(row, list | tuple) and len(row) == length for row, length in given)
