"""Resolves a run's settings. Later layers win:

    field's default  <  machine  <  algorithm  <  task  <  a run's record  <  file  <  flags

Just below the task's recipe lie the usual learning rates, for adapters or for all weights. `resolve` joins them all.
Nothing here needs torch. The two layers that do, the machine's and the algorithm's, come from prepare.py.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config import MAPPINGS, Config, Settings, checked_settings, every_setting, option_defaults
from ..errors import UserError
from ..evidence.record import Record, is_in_a_run, is_stored, read_file, stored_options
from ..task import Task
from ..task.loader import task_class, task_file
from .paths import absolute, relocated, with_paths
from .trust import allow_code, require_allowed

Machine = Callable[[Settings], Settings]  # the later layers -> the machine's and the algorithm's

ADAPTER_RATES = {"learning_rate": 2e-5, "warm_learning_rate": 4e-4}
RATES = tuple(ADAPTER_RATES)
DOUBTFUL_RATE = 4e-6  # from here up, a rate is never taken for one of all weights

# A layer that changes a setting on the left drops what earlier layers gave for those on the right.
DEPENDANTS = {
    "algorithm": ("clip_low", "clip_high"),
    "model": ("revision",),
    "lora_rank": RATES,
    "update_rule": RATES,
    "answer_opening": ("stop_text",),
    "task": ("reward", "answer_opening", "stop_text", "update_rule", *RATES),
    "device": ("precision", "token_budget"),
}
ALWAYS_DROP = ("algorithm", "model", "lora_rank")  # the others drop only what a task or a stored config gave
# What counts as a change, where not every difference does
COMPARED_BY: dict[str, Callable[[Any], object]] = {
    "lora_rank": bool,
    "task": lambda name: Path(name or "").stem,
    "device": lambda name: name.partition(":")[0],
}


@dataclass(frozen=True)
class Choices:
    """Where the user's layers come from."""

    config: Config  # the flags, or what a program gave
    file: Path | None = None
    record: Record | None = None  # of the run that is resumed, evaluated or asked

    def layers(self) -> list[Settings]:
        """The layers in order. Code that the user has named in one of them is allowed to run from now on."""
        stored = [relocated(self.record)] if self.record else []
        typed = [vars(replace(self.config))]  # `replace` checks a value that was assigned later
        if self.file:
            settings = read_file(self.file).settings
            if is_stored(settings) or is_in_a_run(self.file):
                stored.append(settings)
            else:
                typed.insert(0, settings)
        for layer in typed:
            allow_code(layer, is_own=self.record is None)
        return stored + typed


def load_task(config: Config) -> Task:
    """The task that the config names. It sees its own defaults filled in, and the machine's once it trains."""
    return configured(Choices(config).layers())


def configured(
    layers: list[Settings], task: Task | None = None, machine: Machine = lambda _: {}, trains: bool = False
) -> Task:
    """The task that the layers name, or the given one, with the resolved settings as its `config`."""
    layers = [carried_over(layer, merged(layers[n + 1 :]), machine) for n, layer in enumerate(layers)]
    kind = type(task) if task is not None else allowed_task_class(merged(layers))
    layers = [with_options(layer, kind) for layer in layers]
    if task is None:
        task = kind(resolve(layers, kind, machine))
    elif built_with := getattr(task, "config", None):  # the user's own task brings its rows, and has read its options
        rows = vars(built_with).keys() & {"task", "data", "eval_data", "db", "holdout", "columns"}
        layers = [{key: getattr(built_with, key) for key in rows}, *layers, {"reward": built_with.reward}]
    if trains and has_doubtful_rate(merged(layers), task):
        rate, rank = merged(layers)["learning_rate"], task.recipe["lora_rank"]
        raise UserError(
            f"a learning rate of {rate:g} is under a tenth of the usual one for this task's adapters. To train all"
            f" weights, add `lora_rank: 0` (--lora-rank 0). To train adapters, `lora_rank: {rank}` (--lora-rank {rank})"
        )
    task.config = resolve(layers, task, machine)  # the same, unless it set defaults of its own while it was built
    return task


def allowed_task_class(settings: Settings) -> type[Task]:
    settings = with_paths(settings, absolute)  # as `resolve` will, so that the files checked are the files imported
    require_allowed(settings)
    return task_class(Config(**settings))


def resolve(layers: list[Settings], task: Task | type[Task], machine: Machine) -> Config:
    # A layer that names no rank was written for the task's own, unless its rate puts that in doubt.
    layers = [{"lora_rank": task.recipe.get("lora_rank", 0)}, *layers]
    rank = merged(layers)["lora_rank"]
    from_user = merged([{"lora_rank": rank} | layer if has_doubtful_rate(layer, task) else layer for layer in layers])

    from_task = task_layer(task, rank)
    from_machine = machine(from_task | from_user)
    if from_machine.get("device", "cpu") != "cpu":  # a task's sizes are for a CPU
        from_task = without(from_task, ("prompts_per_step", "token_budget"))
    in_fp32 = from_machine.get("precision", "fp32") == "fp32"
    rates = ADAPTER_RATES if rank else {"learning_rate": (in_fp32 and task.fp32_learning_rate) or task.learning_rate}

    watched = (*ALWAYS_DROP, "answer_opening", "update_rule")
    settings: Settings = from_machine | rates | merged([from_task, from_user], watched)
    # On a task's class, a default that is a property has no value yet.
    settings = {key: value for key, value in settings.items() if not isinstance(value, property)}
    if name := settings.get("task") or settings.get("reward", {}).get("parser"):
        settings["task"] = str(task_file(name) or name)
    return Config(**with_paths(settings, absolute))


def task_layer(task: Task | type[Task], rank: int) -> Settings:
    """A recipe with a rank is for that way of training alone. With none it is for both, and its rates for adapters."""
    recipe = checked_settings(task.recipe)
    if bool(recipe.get("lora_rank", rank)) != bool(rank):
        recipe = {}
    elif "lora_rank" not in recipe and not rank:
        recipe = without(recipe, RATES)
    own = {key: getattr(task, key) for key in ("max_new_tokens", "answer_opening", "stop_text")}
    return own | {"prompts_per_step": task.cpu_prompts_per_step} | recipe | {"lora_rank": rank}


def has_doubtful_rate(settings: Settings, task: Task | type[Task]) -> bool:
    """Whether the task would train adapters, but the rate comes with no rank and looks like one for all weights."""
    recipe = ADAPTER_RATES | checked_settings(task.recipe)
    is_low = settings.get("learning_rate", 1) < min(round(recipe["learning_rate"] / 10, 12), DOUBTFUL_RATE)
    return bool(recipe.get("lora_rank")) and "lora_rank" not in settings and is_low


def carried_over(layer: Settings, later: Settings, machine: Machine) -> Settings:
    """What is left of a stored config. With another task or way of training, only what its user chose is."""
    dropped = dependants(layer, later, DEPENDANTS) if is_stored(layer) else set()
    if "learning_rate" in dropped:  # so the task or the way of training has changed
        try:
            kind = allowed_task_class(layer)
        except UserError:  # its file is gone or may not run, or it was built in Python
            kind = Task
        way = {"lora_rank": layer.get("lora_rank", 0), "device": (layer | later).get("device", "cpu")}
        usual = every_setting(resolve([way], kind, machine)) | {"lora_rank": kind.recipe.get("lora_rank", 0)}
        dropped |= {key for key in layer if layer[key] == usual[key]} - {"device", "precision"}
    return without(layer, dropped)


def with_options(layer: Settings, kind: type[Task]) -> Settings:
    """A stored config keeps the reward that it had, unless it was another task's."""
    if not is_stored(layer) or "reward" not in layer:
        return layer
    return layer | {"reward": stored_options(layer, option_defaults(kind.option_fields))}


def merged(layers: list[Settings], watched: Collection[str] = ALWAYS_DROP) -> Settings:
    """Later layers win. A mapping, such as the reward's options, is merged key by key."""
    settings: Settings = {}
    for layer in layers:
        mappings = {key: settings.get(key, {}) | layer[key] for key in MAPPINGS if key in layer}
        settings = without(settings, dependants(settings, layer, watched)) | layer | mappings
    return settings


def dependants(earlier: Settings, later: Settings, watched: Collection[str]) -> set[str]:
    """The settings that depend on a `watched` one which `later` changes."""
    dropped: set[str] = set()
    for key in later.keys() & watched:
        compared = COMPARED_BY.get(key, str)
        if compared(later[key]) != compared(earlier.get(key, getattr(Config, key))):
            dropped |= set(DEPENDANTS[key])
    return dropped


def without(settings: Settings, keys: Collection[str]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}
