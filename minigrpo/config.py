"""Every setting, with its default, its help and its check. This gives the flags, the YAML file and a run's record."""

import json
import math
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml

from .errors import UserError, read_text, unknown

T = TypeVar("T")


def setting(default: Any, help: str, **checks: Any) -> Any:
    """A dataclass field that `check` enforces, with any of `least`, `above`, `most` and `choices`."""
    metadata = {"help": help, **checks}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class Config:
    """A setting left at None is either unused, or filled in from the task, algorithm or device when a run starts."""

    # What to train, on what
    task: str = setting(None, "a module in rewards/ (sql, json), or the path of your own")
    reward: dict[str, Any] = setting(
        {}, "an option of the task as KEY=VALUE, or a function as FILE.py:NAME or MODULE:NAME"
    )
    model: str = setting("ibm-granite/granite-4.0-350m", "a Hugging Face folder or hub name")
    revision: str | None = setting(None, "a commit or branch on the hub (default: main; the default model is pinned)")
    template_arguments: dict[str, Any] = setting({}, "for the chat template, as KEY=VALUE: enable_thinking=false")
    data: str | None = setting(None, "training rows as JSONL, JSON, CSV or Parquet (default: the task's own)")
    eval_data: str | None = setting(None, "held-out rows (default: a share of --data)")
    db: str | None = setting(None, "a SQLite file, a .sql script, or a Spider- or BIRD-style folder")
    holdout: float = setting(0.1, "the share of --data held out when there is no --eval-data", least=0, most=0.9)
    max_prompt_tokens: int = setting(2048, "rows with a longer prompt are left out and counted", least=1)

    # Sampling
    steps: int = setting(100, "how many batches to sample and learn from; 0 stops after the warm start", least=0)
    prompts_per_step: int = setting(None, "over all processes (default: GPU 16; CPU the task's, else 4)", least=1)
    rollouts_per_prompt: int = setting(8, "the size of a group", least=2)
    max_new_tokens: int = setting(None, "where a completion is cut off (default: the task's, else 128)", least=1)
    temperature: float = setting(1.0, "for sampling and for the loss alike", above=0)
    seed: int = setting(0, "decides the order of the data, the held-out share and every random draw", least=0)

    # Learning
    algorithm: str = setting("grpo", "grpo, dr_grpo, dapo, gspo or cispo")
    beta: float = setting(0.04, "the weight of the KL penalty; 0 loads no reference model", least=0)
    clip_low: float = setting(None, "the ratio is clipped at 1 - this (default: the algorithm's; grpo 0.2)", least=0)
    clip_high: float = setting(None, "and at 1 + this, or for cispo at this (default: the algorithm's)", least=0)
    updates_per_batch: int = setting(1, "optimiser steps on each batch; clipping acts from the second", least=1)
    learning_rate: float = setting(None, "at its peak (default: the task's; adapters 2e-5, else 3e-6)", least=0)
    warmup_steps: int = setting(5, "steps over which the learning rate rises", least=0)
    weight_decay: float = setting(0.0, "AdamW's decay, which pulls toward 0 and not toward the reference", least=0)
    max_grad_norm: float = setting(1.0, "a longer gradient is scaled down to this", above=0)
    skip_flat_groups: bool = setting(None, "leave out groups whose advantages are all 0, and so their KL term too")

    # Hardware
    device: str = setting(None, "cpu, cuda, cuda:N or mps (default: the best there is)")
    precision: str = setting(None, "of the passes (default: bf16 where the hardware has it)", choices=("bf16", "fp32"))
    token_budget: int = setting(None, "tokens a micro-batch; default: GPU 8192, CPU 640, or as fits", least=1)
    compile: bool = setting(False, "fuse the decode step with torch.compile, on a CUDA GPU")

    # Evidence
    out: str | None = setting(None, "the run folder, which must be new or empty (default: runs/TASK-TIME)")
    save_every: int = setting(0, "steps between checkpoints, beside those every 10 minutes and at the end", least=0)
    eval_examples: int = setting(256, "held-out rows of each split to evaluate on; 0 turns evaluation off", least=0)
    eval_every: int = setting(0, "steps between evaluations on the test split; 0 is only at the end", least=0)
    samples: int = setting(0, "also draw this many answers a row in evaluation, for pass@K", least=0)
    general: str | None = setting(None, "your own general-ability items, or 'none' (default: the built-in set)")
    validation: list[str] = setting([], "metrics to show beside the progress bar")
    trackers: list[str] = setting([], "also send the metrics to these", choices=("tensorboard", "wandb"))

    # The recipe. A task may give its own for training with adapters.
    lora_rank: int = setting(None, "0 trains all weights (default: the task's; 0 if a learning rate is given)", least=0)
    schedule: str = setting(None, "of the rate: linear falls to 0 by the last step", choices=("constant", "linear"))
    resample: int = setting(None, "more rounds of prompts a step, at most, to replace flat groups", least=0)
    prompts_per_topic: int = setting(None, "draw this many prompts in a row from one topic: a database, say", least=1)
    answer_opening: str = setting(None, "text that begins every answer, and is not sampled (default: the task's)")
    stop_text: str = setting(None, "a completion ends once it has written this (default: the task's)")
    warm_start: int = setting(0, "supervised steps on the rows' right answers, before GRPO", least=0)
    warm_prompts_per_step: int = setting(16, "right answers in each of those steps", least=1)
    warm_learning_rate: float = setting(None, "and their peak rate (default: adapters 4e-4, else 2e-5)", least=0)

    # Prompts and answers
    columns: dict[str, Any] = setting({}, "the data's name for a column that the task reads: prompt=question")
    system: str | None = setting(None, "a system message for every prompt, which makes plain prompts into chats")
    raw_prompts: bool = setting(False, "plain prompts already hold the chat template's tokens; take them as they are")
    prompt_version: int = setting(None, "1 is for stored runs; see docs/runs.md (default: 2)", least=1, most=2)
    retry: bool = setting(False, "in evaluation, also measure answering as --ask does, with retries")

    def __post_init__(self) -> None:
        self.data, self.eval_data = as_file(self.data, "data"), as_file(self.eval_data, "eval_data")
        self.reward = reward_options(self.reward)
        check(self, "--{flag}")
        if not self.steps and not self.warm_start:
            raise UserError("--steps must be at least 1, unless there is a --warm-start")

    def rate_at(self, step: int) -> float:
        """The learning rate: it rises over the warm-up, and then follows the schedule."""
        peak = max(1, self.warmup_steps)
        if step > peak and self.schedule == "linear":
            return self.learning_rate * max(0, self.steps + 1 - step) / (self.steps + 1 - peak)
        return self.learning_rate * min(1, step / peak)

    def filled(self, defaults: Mapping[str, Any]) -> "Config":
        """A copy in which these values stand for the settings that were left at None."""
        return replace(self, **{key: value for key, value in defaults.items() if getattr(self, key) is None})

    def to_yaml(self) -> str:
        """The run's record. It names no `out`, so that repeating the run writes a new folder."""
        return yaml.safe_dump(asdict(self) | {"out": None}, sort_keys=False)


@cache
def rows_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="minigrpo-")


def as_file(rows: Any, name: str) -> Any:
    """Rows given from Python, as a list of dicts or a `Dataset`, become a file, which a run copies into its folder."""
    if isinstance(rows, str) or not isinstance(rows, Iterable):
        return rows
    rows = list(rows)
    if not all(isinstance(row, Mapping) for row in rows):
        raise UserError(f"{name} must be a path, a list of dicts, or one split of a Dataset")

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's numbers stay numbers

    path = Path(tempfile.mkdtemp(dir=rows_folder().name), f"{name}.jsonl")
    path.write_text("".join(json.dumps(dict(row), default=plain) + "\n" for row in rows))
    return path


def reward_options(value: Any) -> Any:
    """`reward: my.py:fn`, or a list of such, is short for `reward: {functions: [...]}`."""
    return {"functions": value} if isinstance(value, str | list) else value


def parse_yaml(text: str, source: object) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error


def read_settings(path: Path) -> dict[str, Any]:
    """The settings that a YAML file gives, checked."""
    settings = parse_yaml(read_text(path), path) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold `key: value` lines")
    settings = {str(key).lower().replace("-", "_"): value for key, value in settings.items() if value is not None}
    if {"template_arguments", "token_budget", "trackers"} <= settings.keys() and "raw_prompts" not in settings:
        settings.setdefault("prompt_version", 1)  # a run's record lists every setting, so this one is an early run's
    try:
        config = build(Config, settings, "setting")
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return {key: getattr(config, key) for key in settings}


def build(cls: type[T], values: Mapping[str, Any], what: str) -> T:
    """A dataclass from a mapping in which an unknown key is an error."""
    names = [f.name for f in fields(cls)]  # type: ignore[arg-type]
    for key in values:
        if key not in names:
            raise unknown(what, key, names)
    return cls(**values)


def check(settings: Any, label: str) -> None:
    """Convert each field of a dataclass of `setting`s to its declared type, and enforce its bounds."""
    for f in fields(settings):
        value, rules = getattr(settings, f.name), f.metadata
        if value is None and f.default is None:
            continue
        name = label.format(key=f.name, flag=f.name.replace("_", "-"))
        value = convert(value, f.type, name)
        if "least" in rules and value < rules["least"]:
            raise UserError(f"{name} must be at least {rules['least']}, not {value}")
        if "above" in rules and value <= rules["above"]:
            raise UserError(f"{name} must be above {rules['above']}, not {value}")
        if "most" in rules and value > rules["most"]:
            raise UserError(f"{name} must be at most {rules['most']}, not {value}")
        for item in value if isinstance(value, list) else [value]:
            if "choices" in rules and item not in rules["choices"]:
                raise unknown(name, item, rules["choices"])
        setattr(settings, f.name, value)


def convert(value: Any, kind: Any, name: str) -> Any:
    """Flags arrive as text, and YAML reads `1e-6` as text too."""
    if get_origin(kind) is list:
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
        return [convert(item.strip() if isinstance(item, str) else item, get_args(kind)[0], name) for item in items]
    if get_origin(kind) is dict:
        kind = dict
    elif get_args(kind):  # X | None
        kind = get_args(kind)[0]
    if kind in (int, float) and not isinstance(value, bool):
        try:
            if math.isfinite(number := float(value)) and kind(number) == number:
                return value if type(value) is kind else kind(number)
        except (TypeError, ValueError, OverflowError):
            pass
    elif kind is str and isinstance(value, Path):
        return str(value)
    elif type(value) is kind:
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}[kind]
    raise UserError(f"{name} must be {wanted}, not {value!r}")
