"""What a user's script brings to a run. docs/hacking.md shows each part in use."""

import pickle
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..backend.optimizer import Rule
from ..config import Config, Settings, convert, flag
from ..errors import UserError, unknown
from ..evidence.source import described, is_constant, is_container, reached
from ..grpo import Advantages, PolicyLoss
from .collecting import Collect

FUNCTIONS = ("advantages", "loss", "collect", "optimizer")
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@dataclass(frozen=True)
class Script:
    advantages: Advantages | None = None  # these two replace the algorithm's, and grpo.py has their forms
    loss: PolicyLoss | None = None
    collect: Collect | None = None  # replaces `sample_and_score` of trainer.py
    optimizer: Rule | None = None  # replaces AdamW, after any warm start
    state: dict[Any, Any] | None = None  # what it remembers between steps: saved, and on a resume filled in place
    options: dict[str, Any] = field(default_factory=dict)  # its own settings: defaults, which the run's values replace

    def parts(self) -> list[str]:
        """Those that it gives, and that a resume must give too."""
        return [name for name in (*FUNCTIONS, "state") if getattr(self, name) is not None]

    def sources(self) -> dict[str, dict[str, str]]:
        return {name: described(getattr(self, name)) for name in FUNCTIONS if name in self.parts()}

    def defaults(self) -> Settings:
        """A loss may have a gradient where there is no advantage, so no recipe takes the flat groups from it."""
        return {"options": dict(self.options)} | ({"skip_flat_groups": False} if self.loss else {})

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
        saved = {id(self.state), *map(id, (self.state or {}).values())}
        hashes = {}
        for part in (part for part in FUNCTIONS if part in self.parts()):
            for name, value in reached(part, getattr(self, part)):
                is_data = is_constant(value) or is_container(value) or isinstance(value, GENERATORS)
                if is_data and (is_constant(value) or id(value) not in saved):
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
