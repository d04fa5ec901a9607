"""Every setting, with its default, its help and its check. This gives the flags, the YAML keys and a run's record.

run/settings.py lays the machine's, the algorithm's, the task's and the user's values over these defaults.
"""

import json
import math
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from .errors import UserError, unknown

T = TypeVar("T")
Settings = dict[str, Any]  # some settings, by name


def setting(default: Any, help: str, **rules: Any) -> Any:
    """A field whose `least`, `above`, `most` and `choices` are enforced. --help shows its `form`, under a `heading`.

    A value that is none of the choices is answered with the field's `advice`, or else with the nearest choice.
    """
    metadata = {"help": help, **rules}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(init=False)
class Config:
    """`vars(config)` holds only the settings that were given, so a task's recipe can fill in the others."""

    task: str | None = setting(None, "sql, json, or your own Python file", form="NAME", heading="common settings")
    model: str = setting("ibm-granite/granite-4.0-350m", "a Hugging Face folder or hub name", form="NAME")
    data: str | None = setting(None, "rows as JSONL, JSON, CSV or Parquet (default: the task's own)", form="FILE")
    db: str | None = setting(None, "a SQLite file, a .sql script, or a Spider- or BIRD-style folder", form="PATH")
    reward: dict[str, Any] = setting({}, "an option of the task; or a function, as FILE.py:NAME or MODULE:NAME")
    steps: int = setting(100, "how many batches to sample and learn from; 0 stops after the warm start", least=0)
    lora_rank: int = setting(0, "of the adapters; 0 trains all weights (default: the task's, else 0)", least=0)
    learning_rate: float = setting(3e-6, "at its peak (default: the task's; adapters 2e-5, else 3e-6)", least=0)
    rollouts_per_prompt: int = setting(8, "the size of a group", least=2)
    out: str | None = setting(None, "a folder to write in (default: runs/TASK-TIME, or the run's own)", form="DIR")

    holdout: float = setting(0.1, "the share of --data that is held out", least=0, most=0.9, heading="rows and prompts")
    holdout_alike: bool = setting(True, "rows with nearly the same text, or the same reference, are held out together")
    eval_data: str | None = setting(None, "held-out rows, in place of that share", form="FILE")
    columns: dict[str, Any] = setting({}, "the data's name for a column that the task reads: prompt=question")
    max_prompt_tokens: int = setting(2048, "rows with a longer prompt are left out and counted", least=1)
    system: str | None = setting(None, "a system message for every prompt, which makes plain prompts into chats")
    template_arguments: dict[str, Any] = setting({}, "for the chat template: enable_thinking=false")
    raw_prompts: bool = setting(False, "plain prompts already hold the chat template's tokens; take them as they are")
    last_message: str = setting("auto", "what an assistant's last message is", choices=("auto", "answer", "prompt"))
    continue_chats: bool = setting(True, "go on with a prompt's last message, if that is the assistant's")
    tidy_chats: bool = setting(True, "read chats in any form, with their tools; close <think> before an opening")
    show_checks: bool = setting(True, "a prompt that shows the tables of --db shows their CHECK constraints too")
    tidy_schema: bool = setting(True, "and a key of several columns as one key, and no table that is SQLite's own")
    date: str | None = setting(None, "for a chat template that shows it (default: the run's first day)", form="Y-M-D")

    prompts_per_step: int = setting(4, "(default: GPU 16; CPU the task's, else 4)", least=1, heading="sampling")
    prompts_per_topic: int = setting(1, "draw this many prompts in a row from one topic: a database, say", least=1)
    max_new_tokens: int = setting(128, "where a completion is cut off (default: the task's, else 128)", least=1)
    temperature: float = setting(1.0, "for sampling and for the loss alike", above=0)
    answer_opening: str = setting("", "text that begins every answer, and is not sampled (default: the task's)")
    stop_text: str = setting("", "a completion ends once it has written this (default: the task's)")
    resample: int = setting(0, "more rounds of prompts a step, at most, to replace flat groups", least=0)
    max_sampled_tokens: int = setting(0, "end the run before --steps, once it has drawn so many; 0 is never", least=0)
    seed: int = setting(0, "decides the order of the data, the held-out share and every random draw", least=0)

    algorithm: str = setting("grpo", "grpo, tail, dr_grpo, dapo, gspo or cispo", form="NAME", heading="learning")
    beta: float = setting(0.04, "the weight of the KL penalty; 0 loads no reference model", least=0)
    kl: str = setting("sampled", "the paper's k3, or the sum over the vocabulary", choices=("sampled", "summed"))
    clip_low: float = setting(0.2, "the ratio is clipped at 1 - this (default: the algorithm's; grpo 0.2)", least=0)
    clip_high: float = setting(0.2, "and at 1 + this, or for cispo at this (default: the algorithm's)", least=0)
    minibatches: int = setting(1, "updates a batch, each on its own groups; clipping acts from the second", least=1)
    updates_per_batch: int = setting(1, "how many times to go through a batch, or its minibatches", least=1)
    update_rule: str = setting("adamw", "whitened is for adapters (default: the task's)", choices=("adamw", "whitened"))
    warmup_steps: int = setting(5, "steps over which the learning rate rises", least=0)
    schedule: str = setting("constant", "of the rate after that: linear falls to 0", choices=("constant", "linear"))
    weight_decay: float = setting(0.0, "a decay, which pulls toward 0 and not toward the reference", least=0)
    max_grad_norm: float = setting(1.0, "a longer gradient is scaled down to this", above=0)
    skip_flat_groups: bool = setting(False, "leave out groups whose rewards are all equal, and so their KL term too")
    options: dict[str, Any] = setting({}, "those of a script of your own, which also has a flag for each")

    warm_start: int = setting(0, "supervised steps on the rows' right answers", least=0, heading="a warm start")
    warm_prompts_per_step: int = setting(16, "right answers in each of those steps", least=1)
    warm_learning_rate: float = setting(
        2e-5, "their peak rate (default: the task's, else 4e-4 on adapters and 2e-5 on all weights)", least=0
    )

    eval_examples: int = setting(256, "held-out rows of each split; 0 is no evaluation", least=0, heading="evidence")
    eval_every: int = setting(0, "steps between evaluations on the test split; 0 is only at the end", least=0)
    label: str | None = setting(None, "names the run in comparisons", form="NAME")
    samples: int = setting(0, "also draw this many answers a row in evaluation, for pass@K", least=0)
    retry: bool = setting(False, "in evaluation, also measure answering as --ask does, with retries")
    general: str | None = setting(None, "general-ability items, or 'none' (default: the built-in set)", form="FILE")
    save_every: int = setting(0, "steps between checkpoints, beside those every 10 minutes and at the end", least=0)
    validation: list[str] = setting((), "metrics to show beside the progress bar", form="METRIC")
    trackers: list[str] = setting((), "also send the metrics to these", choices=("tensorboard", "wandb"))

    device: str = setting("cpu", "(default: cuda if there is one)", form="cpu|cuda[:N]|mps", heading="the machine")
    precision: str = setting(
        "fp32",
        "of the passes (default: bf16 if the device has it)",
        choices=("bf16", "fp32"),
        advice="Leave it out to get the fastest precision that the device has, or give fp32",
    )
    token_budget: int = setting(640, "tokens in a micro-batch (default: GPU 8192, CPU 640, or as fits)", least=1)
    compile: bool = setting(False, "fuse the decode step with torch.compile, on a CUDA GPU")
    revision: str | None = setting(None, "of --model on the hub (default: main; ours is pinned)", form="COMMIT")

    def __init__(self, **settings: Any) -> None:
        rows = {key: as_file(settings.get(key), key) for key in ("data", "eval_data")}
        vars(self).update({key: {} for key in MAPPINGS} | checked_settings(settings | rows))


class GivenFields:
    """An instance lists only the fields that it was given, or `dataclasses.replace` would make defaults choices."""

    def __get__(self, config: Config | None, _: type) -> dict[str, Field[Any]]:
        return SETTINGS if config is None else {key: SETTINGS[key] for key in vars(config)}


SETTINGS = {f.name: f for f in fields(Config)}
MAPPINGS = [key for key, f in SETTINGS.items() if get_origin(f.type) is dict]
Config.__dataclass_fields__ = GivenFields()  # type: ignore[assignment]

# Our name for a setting -> what other trainers call it
PEERS = {
    "rollouts_per_prompt": ["group_size", "num_generations", "num_samples", "n_samples_per_prompt"],
    "prompts_per_step": ["batch_size", "train_batch_size", "per_device_train_batch_size"],
    "token_budget": ["micro_batch_size", "gradient_accumulation_steps"],
    "max_new_tokens": ["max_completion_length", "max_response_length", "max_tokens"],
    "max_prompt_tokens": ["max_prompt_length"],
    "steps": ["max_steps", "num_steps", "epochs", "num_train_epochs"],
    "learning_rate": ["lr"],
    "schedule": ["lr_scheduler_type"],
    "beta": ["kl_coef", "kl_loss_coef"],
    "clip_low": ["epsilon", "clip_ratio", "clip_range"],
    "clip_high": ["epsilon_high"],
    "minibatches": ["num_minibatches", "ppo_mini_batch_size", "steps_per_generation"],
    "updates_per_batch": ["num_iterations", "ppo_epochs"],
    "algorithm": ["loss_type"],
    "lora_rank": ["lora_r", "use_peft"],
    "model": ["model_name", "model_name_or_path"],
    "data": ["dataset", "dataset_name"],
    "out": ["output_dir"],
    "precision": ["dtype", "bf16"],
    "label": ["run_name"],
    "save_every": ["save_steps"],
    "eval_every": ["eval_steps"],
    "trackers": ["report_to"],
}
OURS = {theirs: ours for ours, names in PEERS.items() for theirs in names}


def every_setting(config: Config) -> Settings:
    return {key: getattr(config, key) for key in SETTINGS}


def flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


@cache
def rows_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="minigrpo-")


def as_file(rows: Any, name: str) -> Any:
    """Rows given from Python, as a list of dicts or a `Dataset`, become a file, which a run copies into its folder."""
    if isinstance(rows, str) or not isinstance(rows, Iterable):
        return rows
    is_dataset, rows = hasattr(rows, "features"), list(rows)
    if not all(isinstance(row, Mapping) for row in rows):
        raise UserError(f"{name} must be a path, a list of dicts, or one split of a Dataset")

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's numbers stay numbers

    text = "".join(json.dumps(dict(row), default=plain) + "\n" for row in rows)
    suffix = ".padded.jsonl" if is_dataset and ": null" in text else ".jsonl"  # a Dataset pads objects, as Parquet does
    path = Path(tempfile.mkdtemp(dir=rows_folder().name), name + suffix)
    path.write_text(text)
    return path


def checked_settings(settings: Mapping[str, Any]) -> Settings:
    """The settings in their declared types. One that is None counts as left out."""
    if isinstance(functions := settings.get("reward"), str | list):  # short for `reward: {functions: ...}`
        settings = {**settings, "reward": {"functions": functions}}
    for key in settings.keys() - SETTINGS:
        raise unknown("setting", key, SETTINGS, OURS.get(key))
    return {key: valid(value, SETTINGS[key], flag(key)) for key, value in settings.items() if value is not None}


def read_options(kind: type[T], config: Config) -> T:
    """What `config.reward` holds, as a dataclass of `setting`s."""
    known = {f.name: f for f in fields(kind)}  # type: ignore[arg-type]
    for key in config.reward.keys() - known:
        raise unknown("reward option", key, known)
    given = {key: value for key, value in config.reward.items() if value is not None}
    return kind(**{key: valid(value, known[key], f"reward.{key}") for key, value in given.items()})


def option_defaults(kind: type | None) -> Settings:
    """Of a task's `option_fields`, as a record holds them. `parser` only selects the task."""
    declared = [f for f in (fields(kind) if kind else ()) if f.name != "parser"]
    return {f.name: list(f.default) if isinstance(f.default, tuple) else f.default for f in declared}


def valid(value: Any, f: Field[Any], name: str) -> Any:
    """The value in the field's type, if it keeps the field's rules."""
    value, rules = convert(value, f.type, name), f.metadata
    if "least" in rules and value < rules["least"]:
        raise UserError(f"{name} must be at least {rules['least']}, not {value}")
    if "above" in rules and value <= rules["above"]:
        raise UserError(f"{name} must be above {rules['above']}, not {value}")
    if "most" in rules and value > rules["most"]:
        raise UserError(f"{name} must be at most {rules['most']}, not {value}")
    for item in value if isinstance(value, list) else [value]:
        if "choices" in rules and item not in rules["choices"]:
            if "advice" in rules:
                raise UserError(f"{name} {item} is not supported. {rules['advice']}")
            raise unknown(name, item, rules["choices"])
    return value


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
    elif kind is str and isinstance(value, Path | date):  # YAML reads a bare 2025-12-31 as a date
        return str(value)
    elif type(value) is kind:
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}[kind]
    raise UserError(f"{name} must be {wanted}, not {value!r}")
