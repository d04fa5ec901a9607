"""Turns a config into what training and evaluation both start from. Mistakes surface here, before any weight loads."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from ..backend.device import best_precision, choose_device
from ..backend.huggingface import locate, read_architecture
from ..backend.memory import plan
from ..backend.setup import Setup
from ..backend.tokenizer import Tokenizer
from ..config import Config, read_settings
from ..errors import UserError, say, unknown
from ..grpo import ALGORITHMS
from ..task import Example, Task, load_task, task_file
from ..task.loader import showing, with_system
from .paths import absolute, with_paths


def task_and_splits(config: Config, task: Task | None = None) -> tuple[Task, dict[str, list[Example]]]:
    """Load the task, unless it is given, and read its rows. It sees the same settings as it will on a resume."""
    task = task or load_task(config, lambda kind: defaults(ranked(config, kind), kind))
    with showing(task, resolve(ranked(config, task), task)):
        return task, {name: with_system(examples, config) for name, examples in task.splits().items()}


def prepare(config: Config, task: Task, splits: dict[str, list[Example]]) -> Setup:
    config = resolve(config, task)
    base = locate(config.model, config.revision)
    if not Path(config.model).is_dir():
        config.revision = base.name
    read_architecture(base)  # a model that is not supported is named before its tokenizer can fail
    tokenizer = Tokenizer(base, config.template_arguments, config.raw_prompts)
    tokenizer.continues = config.prompt_version != 1
    plain = (e for examples in splits.values() for e in examples if isinstance(e.messages, str))
    if not config.raw_prompts and (
        marked := next((e for e in plain if tokenizer.special_pattern.search(e.text)), None)
    ):
        say(f"warning: {marked.source} holds special tokens, which are read as ordinary text; see --raw-prompts.")
    return Setup(config, task, base, tokenizer, {}, {}).with_splits(splits)


def planned(setup: Setup, may_lower: bool, training: bool) -> str:
    """Fit the token budget to the free memory, if it `may_lower`. Returns the estimate, or refuses the job."""
    setup.config.token_budget, estimate = plan(setup.footprint(), training, may_lower)
    return estimate


def defaults(config: Config, task: Task | type[Task]) -> dict[str, Any]:
    """What the task, the algorithm and the device give for the settings that may be left at None."""
    if config.algorithm not in ALGORITHMS:
        raise unknown("--algorithm", config.algorithm, ALGORITHMS)
    algorithm, device = ALGORITHMS[config.algorithm], choose_device(config.device)
    precision = config.precision or best_precision(device)
    usual = {
        "task": config.reward.get("parser"),
        "learning_rate": (precision == "fp32" and task.fp32_learning_rate) or task.learning_rate,
        "max_new_tokens": task.max_new_tokens,
        "clip_low": algorithm.clip_low,
        "clip_high": algorithm.clip_high,
        "device": str(device),
        "precision": precision,
        "prompts_per_step": task.cpu_prompts_per_step if device == torch.device("cpu") else 16,
        "token_budget": {"cuda": 8192, "mps": 2048, "cpu": 640}[device.type],
        **dict.fromkeys(("lora_rank", "resample"), 0),
        "skip_flat_groups": False,
        "schedule": "constant",
        "prompt_version": 2,
        "prompts_per_topic": 1,
        "answer_opening": task.answer_opening,
        "stop_text": task.stop_text,
        "warm_learning_rate": 2e-5,
    }
    if not config.lora_rank:
        return usual
    recipe = {"learning_rate": 2e-5, "warm_learning_rate": 4e-4, **task.recipe}
    for key in recipe.keys() - (open_settings := [f.name for f in fields(Config) if f.default is None]):
        raise unknown("setting for a task's recipe", key, open_settings)
    if config.answer_opening is not None:  # the recipe's stop text closes the recipe's opening
        recipe.pop("stop_text", None)
    sizes = () if device.type == "cpu" else ("prompts_per_step", "token_budget")  # a recipe's are for a CPU
    return usual | recipe | {key: usual[key] for key in sizes}


def ranked(config: Config, task: Task | type[Task]) -> Config:
    """The config with its rank filled in. A rate that comes with no rank is for all weights, and so is a subclass."""
    named = vars(task if isinstance(task, type) else type(task)).get("recipe", {})
    own_rate = config.learning_rate is not None or (isinstance(task, Task) and "learning_rate" in vars(task))
    return config.filled({"lora_rank": 0 if own_rate else named.get("lora_rank", 0)})


def resolve(config: Config, task: Task) -> Config:
    """The config with its defaults filled in, and its paths absolute."""
    config = with_paths(config.filled(defaults(config, task)), absolute)
    if config.task and (path := task_file(config.task)):
        config.task = str(path.absolute())
    return config


def on_this_machine(config: Config, run: Path) -> Config:
    """Without the run's device, the settings that the run chose for it are chosen again."""
    recorded = read_settings(run / "config.yaml")
    if config.device is None or config.device == recorded.get("device"):
        try:
            choose_device(config.device)
            return config
        except UserError:
            say(f"the run was on {config.device}, which this machine lacks")
    elif config.device.partition(":")[0] == recorded.get("device", "").partition(":")[0]:
        return config
    chosen = [key for key in ("device", "precision", "token_budget") if getattr(config, key) == recorded.get(key)]
    return replace(config, **dict.fromkeys(chosen))  # type: ignore[arg-type]
