"""Resolves a run's settings. It is a plain merge, in which later layers win:

    defaults  <  task  <  --recipe  <  file  <  flags

A stored run that is resumed, evaluated or asked is a layer just below the file. `derived` fills in what nobody gave.
"""

from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path

from ..config import DEFAULTS, MAPPINGS, Config, Values, checked_settings, given, unknown, with_defaults
from ..errors import UserError, say
from ..evidence.record import Record, read_file
from ..task import Task
from ..task.loader import task_class, task_file
from .paths import absolute, relocated, with_paths
from .trust import allow_code, require_allowed

PAPER = {"algorithm": "grpo", "kl": "sampled", "beta": 0.04, "skip_flat_groups": False}
PAPER |= {"update_rule": "adamw", "warmup_steps": 0, "schedule": "constant"}


@dataclass(frozen=True)
class Choices:
    """Where the user's layers come from."""

    config: Config  # the flags, or what a program gave
    file: Path | None = None
    record: Record | None = None  # of the run that is resumed, evaluated or asked

    def layers(self) -> list[Values]:
        """The layers in order. Code that the user has named in one of them is allowed to run from now on."""
        layers = [flags := given(self.config)]
        allow_code(flags, is_own=self.record is None)
        if self.file:
            file = read_file(self.file)
            if file.derived:  # a run wrote it, and so it may have come from anyone
                refuse_other_use(file, flags)
            else:
                allow_code(file.settings, is_own=self.record is None)
            layers.insert(0, as_layer(file, flags, derive_again=set(file.derived)))
            overridden = ", ".join(key for key, value in PAPER.items() if layers[0].get(key, value) != value)
            if "recipe" in flags and overridden:
                say(f"warning: --recipe paper does not change what {self.file} sets: {overridden}.")
        if self.record:
            layers.insert(0, relocated(self.record, as_layer(self.record, merged(layers), derive_again={"revision"})))
        return layers


def refuse_other_use(stored: Record, flags: Values) -> None:
    """A run's config.yaml holds its task's defaults too, and they would silently override those of another task."""
    then, now = stored.settings, stored.settings | flags
    if Path(now.get("task") or "").stem != Path(then.get("task") or "").stem:
        raise UserError("that config.yaml is of a run of another task; copy the lines that you want into a new file")
    is_rate_kept = "learning_rate" in stored.without_derived(stored.derived) and "learning_rate" not in flags
    if is_rate_kept and bool(now.get("lora_rank")) != bool(then.get("lora_rank")):
        raise UserError(
            f"that run's learning rate was for --lora-rank {then.get('lora_rank')}; give --learning-rate too"
        )


def as_layer(stored: Record, later: Values, derive_again: set[str]) -> Values:
    """A revision is kept for as long as the model is the same, so that a repeated run has the very same weights."""
    is_same_model = later.get("model") in (None, stored.settings.get("model"))
    return stored.without_derived(derive_again - {"revision"} if is_same_model else derive_again)


def merged(layers: list[Values]) -> Values:
    """Later layers win. A mapping, such as the reward's options, is merged key by key."""
    values: Values = {}
    for layer in layers:
        values |= layer | {key: values.get(key, {}) | layer[key] for key in MAPPINGS if key in layer}
    return values


def load_task(config: Config) -> Task:
    """The task that the config names. Its settings have their defaults, and get the machine's once it trains."""
    return configured(Choices(config).layers())[0]


def configured(
    layers: list[Values], task: Task | None = None, from_script: Values | None = None, for_model: bool = False
) -> tuple[Task, Values]:
    """The task, with the resolved settings as its `config`; and those of the settings that were derived.

    Only settings that are `for_model` follow the machine and the algorithm, since that takes torch.
    """
    chosen = merged(layers)
    if task is None:
        located = with_paths(chosen, absolute)  # as `resolve` will, so that the files checked are the files imported
        require_allowed(located)
        kind = task_class(Config(**located))
        task = kind(resolve(chosen, kind, from_script or {}, for_model)[0])
    elif built_with := getattr(task, "config", None):  # the user's own task brings its rows, and has read its options
        rows = {key: getattr(built_with, key) for key in ("task", "data", "eval_data", "db", "holdout", "columns")}
        rows = {key: value for key, value in rows.items() if value not in (None, DEFAULTS.get(key))}
        chosen = merged([rows, chosen, {"reward": built_with.reward}])
    task.config, filled_in = resolve(chosen, task, from_script or {}, for_model)  # its `__init__` may have set defaults
    return task, filled_in


def resolve(chosen: Values, task: Task | type[Task], from_script: Values, for_model: bool) -> tuple[Config, Values]:
    def attributes(*names: str) -> Values:
        """On a task's class, an attribute that is a property has no value yet."""
        return {name: value for name in names if not isinstance(value := getattr(task, name), property)}

    own = attributes("max_new_tokens", "answer_opening", "stop_text") | {"prompts_per_step": task.cpu_prompts_per_step}
    own |= checked_settings(task.recipe)
    recipe = PAPER if merged([own, chosen]).get("recipe") == "paper" else {}
    chosen = merged([recipe, from_script, chosen])
    filled_in = derived(chosen, own, attributes("learning_rate", "fp32_learning_rate"), for_model)
    values = merged([own, filled_in, chosen])
    if name := values.get("task") or values.get("reward", {}).get("parser"):
        values["task"] = str(task_file(name) or name)
    return with_defaults(with_paths(values, absolute)), filled_in


def derived(chosen: Values, own: Values, full_rates: Values, for_model: bool) -> Values:
    """The settings that follow from others. `own` is the task's layer, and `full_rates` its rates for all weights."""
    result: Values = {"revision": own.get("revision")}  # None stands for our pin, or else the hub's main
    now = ChainMap(chosen, result, own, DEFAULTS)  # each setting as it stands so far

    if for_model:
        from ..backend.device import best_precision, choose_device
        from ..grpo import ALGORITHMS

        if now["algorithm"] not in ALGORITHMS:
            raise unknown("--algorithm", now["algorithm"], ALGORITHMS)
        result |= {key: own.get(key, getattr(ALGORITHMS[now["algorithm"]], key)) for key in ("clip_low", "clip_high")}
        device = choose_device((own | chosen).get("device"))
        result |= {"device": str(device), "precision": own.get("precision") or best_precision(device)}
        result |= {key: now[key] for key in ("prompts_per_step", "token_budget")}
        if device.type != "cpu":  # a task's sizes are for a CPU
            result |= {"prompts_per_step": 16, "token_budget": 8192 if device.type == "cuda" else 2048}

    # A task's stop text closes its own opening, and no other.
    result["stop_text"] = now["stop_text"] if now["answer_opening"] == own.get("answer_opening") else ""
    # A task that sets a learning rate for all weights, and names no rank, was written to train all weights.
    result["lora_rank"] = own.get("lora_rank", 0 if any(full_rates.values()) else DEFAULTS["lora_rank"])

    # A task's optimizer and learning rates hold only for the way of training that its recipe was written for.
    has_adapters, own_has_adapters = bool(now["lora_rank"]), bool(own.get("lora_rank", True))
    own_optimizer = own.get("update_rule", "whitened" if own_has_adapters and not own.get("recipe") else "adamw")
    usual_optimizer = "whitened" if has_adapters else "adamw"
    result["update_rule"] = own_optimizer if has_adapters == own_has_adapters else usual_optimizer
    if is_whitened := now["update_rule"] == "whitened":
        rates = {key: DEFAULTS[key] for key in ("learning_rate", "warm_learning_rate")}
    elif has_adapters:
        rates = {"learning_rate": 2e-5, "warm_learning_rate": 4e-4}
    else:
        in_fp32 = now["precision"] == "fp32" and full_rates.get("fp32_learning_rate")
        rates = {"learning_rate": in_fp32 or full_rates.get("learning_rate") or 3e-6, "warm_learning_rate": 2e-5}
    if (has_adapters, is_whitened) == (own_has_adapters, own_optimizer == "whitened"):
        rates = {key: own.get(key, rate) for key, rate in rates.items()}
    return {key: value for key, value in (result | rates).items() if key not in chosen}


def refuse_doubtful_rate(config: Config, filled_in: Values) -> None:
    """A learning rate for all weights would teach adapters almost nothing."""
    is_given_alone = "lora_rank" in filled_in and "learning_rate" not in filled_in
    if is_given_alone and config.lora_rank and 0 < config.learning_rate < 4e-6:
        raise UserError(
            f"a learning rate of {config.learning_rate:g} is far below the usual one for adapters. To train all"
            f" weights, add `lora_rank: 0` (--lora-rank 0). To train adapters, `lora_rank: {config.lora_rank}`"
            f" (--lora-rank {config.lora_rank})"
        )
