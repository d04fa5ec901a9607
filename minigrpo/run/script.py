"""What a user's script brings to a run. docs/hacking.md shows each part in use."""

import pickle
import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backend.optimizer import Rule
from ..config import Config, Settings, convert, flag
from ..errors import UserError, unknown
from ..evidence.source import Pairs, described, is_constant, reached
from ..grpo import Advantages, PolicyLoss, Tokens
from .collecting import Collect

FUNCTIONS = ("advantages", "loss", "collect", "optimizer")
CHANGEABLE = (Collection, Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@dataclass(frozen=True)
class Script:
    advantages: Advantages | None = None  # these two replace the algorithm's, and grpo.py has their forms
    loss: PolicyLoss | None = None
    collect: Collect | None = None  # replaces `sample_and_score` of trainer.py
    optimizer: Rule | None = None  # replaces the update rule, after any warm start
    state: dict[Any, Any] | None = None  # what it remembers between steps: saved, and on a resume filled in place
    options: dict[str, Any] = field(default_factory=dict)  # its own settings: defaults, which the run's values replace

    def parts(self) -> list[str]:
        """Those that it gives, and that a resume must give too."""
        return [name for name in (*FUNCTIONS, "state") if getattr(self, name) is not None]

    def functions(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FUNCTIONS if name in self.parts()}

    @cached_property
    def sources(self) -> dict[str, dict[str, str]]:
        return {name: described(function, [self.state, self.options]) for name, function in self.functions().items()}

    def used(self) -> Pairs:
        """What its functions use, other than through `state` and `options`."""
        functions = self.functions().items()
        return [pair for name, function in functions for pair in reached(name, function, [self.state, self.options])]

    def check(self) -> None:
        """Before anything loads, which also fixes `sources` while the files are still those that were imported."""
        self.sources  # noqa: B018
        self.pickled_state()
        keys = {id(value): key for key, value in (self.state or {}).items() if not is_constant(value)}
        for name, key in ((name, keys[id(value)]) for name, value in self.used() if id(value) in keys):
            raise UserError(f"a resume replaces what `state` holds, so use state[{key!r}] in place of `{name}`")

    def defaults(self) -> Settings:
        """Settings that no recipe takes from it."""
        settings: Settings = {"options": dict(self.options)}
        if self.loss:  # it may have a gradient where there is no advantage
            settings["skip_flat_groups"] = False
        if self.optimizer:  # it is given both matrices of an adapter
            settings["update_rule"] = "adamw"
        return settings

    def take_options(self, config: Config) -> None:
        """Give each option the run's value, in the type of its default."""
        for name in config.options.keys() - self.options.keys():
            if not self.options:
                raise UserError(f"the option {name!r} belongs to a script; run that script in place of train.py")
            raise unknown("option", name, self.options)
        for name, default in self.options.items():
            if type(default) not in (bool, int, float, str):
                raise UserError(f"the option {name!r} needs a default that is a number, text, True or False")
            self.options[name] = config.options[name] = convert(config.options[name], type(default), flag(name))

    def pickled_state(self) -> bytes:
        try:
            return pickle.dumps(self.state)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UserError(f"`state` holds something that pickle cannot save: {error}") from error

    def unsaved(self) -> dict[str, int]:
        """A hash of each value that its functions use, outside `state`. If one changes, a resume would lose that."""
        hashes = {}
        for name, value in self.used():
            if is_constant(value) or isinstance(value, CHANGEABLE):
                with suppress(Exception):  # pickle cannot read everything
                    hashes[name] = hash(pickle.dumps(value))
        return hashes

    def seed_generators(self, seed: Sequence[int]) -> None:
        """A script may draw from the global ones. Seeded at each step, they give a resumed run the same numbers."""
        if self.parts():
            number = int(np.random.SeedSequence(seed, spawn_key=[1]).generate_state(1)[0])
            random.seed(number)
            np.random.seed(number)
            torch.manual_seed(number)


def checked_advantages(advantages: Advantages, rewards: Tensor) -> Tensor:
    result = advantages(rewards)
    if not isinstance(result, Tensor) or result.shape != rewards.shape:
        raise UserError(f"`advantages` must return a tensor of the rewards' shape, {[*rewards.shape]}")
    return result


def checked_loss(loss: PolicyLoss, tokens: Tokens, low: float, high: float) -> Any:
    """A lone tensor would be unpacked by its rows, and one of [completions] would be taken for [tokens]."""
    result = loss(tokens, low, high)
    if not isinstance(result, tuple | list) or len(result) not in (2, 3) or result[0].ndim == 1:
        raise UserError("`loss` must return each token's loss, as [completions, tokens], and whether it was clipped")
    return result
