"""The settings that the trainer reads. config.py adds those of a whole run, and each field becomes a flag."""

from dataclasses import dataclass, field
from typing import Any


def setting(default: Any, help: str, **rules: Any) -> Any:
    """A field with a help text. `least`, `above`, `most` and `choices` bound the values that a user may give.

    In --help, `form` stands for its value, and a `heading` begins a section.
    """
    metadata = {"help": help, **rules}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(kw_only=True)
class Settings:
    prompts_per_step: int = setting(4, "each prompt gives one group", least=1, heading="sampling")
    rollouts_per_prompt: int = setting(8, "the number of completions in a group", least=2)
    max_new_tokens: int = setting(128, "where a completion is cut off", least=1)
    temperature: float = setting(1.0, "for sampling and for the loss alike", above=0)
    seed: int = setting(0, "decides the order of the data, the held-out share and every random number", least=0)

    beta: float = setting(0.06, "the weight of the KL penalty", least=0, heading="learning")
    kl: str = setting("summed", "over the vocabulary, or the paper's sampled estimate", choices=("summed", "sampled"))
    skip_flat_groups: bool = setting(True, "leave out groups whose rewards are all equal, and so their KL term too")
    minibatches: int = setting(1, "updates in a step, each on its own groups; clipping acts from the second", least=1)
    updates_per_batch: int = setting(1, "how many times a step goes through its minibatches", least=1)

    token_budget: int = setting(640, "tokens in a micro-batch, which bounds memory", least=1, heading="the machine")
