"""The parts that a user's script brings to a run, and the checks on what they return. docs/hacking.md shows each."""

import math
import pickle
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backend.setup import Setup
from ..config import Config, Values, convert, flag, unknown
from ..errors import RewardError, UserError, read_text
from ..evidence.source import CORE, described
from ..grpo import Advantages, PolicyLoss, Tokens
from ..optimizer import MakeOptimizer
from ..task.scoring import checked
from ..trainer import Group, Trainer

Collect = Callable[[Setup, Trainer, int], list[Group]]  # given the step's number, this process's groups


@dataclass
class Script:
    collect: Collect | None
    advantages: Advantages | None
    loss: PolicyLoss | None
    optimizer: MakeOptimizer | None
    state: dict[Any, Any] | None  # what it remembers between steps: saved, and on a resume filled in place
    options: dict[str, Any]  # the defaults of its own settings; while the run lasts, their values
    loop: Path  # the train.py that runs, whose text is recorded

    def __post_init__(self) -> None:
        self.defaults = dict(self.options)
        self.parts = [name for name in ("advantages", "loss", "collect", "optimizer") if getattr(self, name)]
        functions = {name: described(getattr(self, name)) for name in self.parts}
        self.code = {"functions": functions, "core": CORE | {"train.py": read_text(self.loop)}}
        if self.state is not None:
            self.parts.append("state")
            self.pickled_state()

    def settings(self) -> Values:
        """These override the task's and the recipe's."""
        settings: Values = {"options": dict(self.options)}
        if self.loss:  # it may have a gradient where there is no advantage
            settings["skip_flat_groups"] = False
        if self.optimizer:
            settings["update_rule"] = "script"
        return settings

    def convert_options(self, config: Config) -> None:
        """Give the run's value of each option the type of its default."""
        if name := min(config.options.keys() - self.options.keys(), default=None):
            if not self.options:
                raise UserError(f"the option {name!r} belongs to a script; run that script in place of train.py")
            raise unknown("option", name, self.options)
        for name, default in self.options.items():
            if type(default) not in (bool, int, float, str):
                raise UserError(f"the option {name!r} needs a default that is a number, text, True or False")
            config.options[name] = convert(config.options[name], type(default), flag(name))

    def restore_options(self) -> None:
        """The next run in this process then has the same defaults."""
        self.options.update(self.defaults)

    def pickled_state(self) -> bytes:
        try:
            return pickle.dumps(self.state)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UserError(f"`state` holds something that pickle cannot save: {error}") from error

    def seed_generators(self, seed: Sequence[int]) -> None:
        """A script may use the global generators. Seeded at each step, they give a resumed run the same numbers."""
        if self.parts:
            number = int(np.random.SeedSequence(seed, spawn_key=[1]).generate_state(1)[0])
            for seed_with in (random.seed, np.random.seed, torch.manual_seed):
                seed_with(number)

    def checked_advantages(self, rewards: Tensor) -> Tensor:
        result = self.advantages and self.advantages(rewards)
        if not isinstance(result, Tensor) or result.shape != rewards.shape:
            raise UserError(f"`advantages` must return a tensor of the rewards' shape, {[*rewards.shape]}")
        return result

    def checked_loss(self, tokens: Tokens, low: float, high: float) -> Any:
        """A lone tensor would be unpacked by its rows, and one of [completions] would be taken for [tokens]."""
        result = self.loss and self.loss(tokens, low, high)
        if not isinstance(result, tuple | list) or len(result) not in (2, 3) or result[0].ndim == 1:
            raise UserError(
                "`loss` must return each token's loss, as [completions, tokens], and whether it was clipped"
            )
        return result

    def checked_groups(self, setup: Setup, trainer: Trainer, step: int) -> list[Group]:
        assert self.collect
        return [
            checked_group(group, trainer.config.rollouts_per_prompt) for group in self.collect(setup, trainer, step)
        ]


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
