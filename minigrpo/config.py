"""Every setting of a run, with its default, its help and its bounds. This gives the flags and the YAML keys.

The trainer's own settings are in settings.py. run/settings.py merges all these with the task's and the user's values.
"""

import difflib
import json
import math
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import Field, dataclass, fields
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml

from .errors import UserError
from .settings import Settings
from .settings import setting as setting  # tasks declare their options with it

T = TypeVar("T")
Values = dict[str, Any]  # some settings, by name


@dataclass(init=False)
class Config(Settings):
    """A setting that was not given is None, until a run resolves it. So a task's own defaults can fill it in."""

    task: str | None = setting(None, "sql, json, or your own Python file", form="NAME", heading="common settings")
    model: str = setting("ibm-granite/granite-4.0-350m", "a Hugging Face folder or hub name", form="NAME")
    data: str | None = setting(None, "rows as JSONL, JSON, CSV or Parquet, in place of the task's own", form="FILE")
    db: str | None = setting(None, "a SQLite file, a .sql script, or a Spider- or BIRD-style folder", form="PATH")
    reward: dict[str, Any] = setting({}, "an option of the task; or a function, as FILE.py:NAME or MODULE:NAME")
    recipe: str | None = setting(None, "the paper's objective and AdamW, in place of ours", choices=("paper",))
    steps: int = setting(100, "how many batches to sample and learn from; 0 stops after the warm start", least=0)
    lora_rank: int = setting(32, "of the LoRA adapters; 0 trains all weights", least=0)
    learning_rate: float = setting(1.2e-4, "at its peak; the default follows the optimizer and --lora-rank", least=0)
    out: str | None = setting(None, "the folder to write in, in place of runs/TASK-TIME", form="DIR")

    holdout: float = setting(0.1, "the share of --data that is held out", least=0, most=0.9, heading="rows and prompts")
    eval_data: str | None = setting(None, "held-out rows, in place of that share", form="FILE")
    columns: dict[str, Any] = setting({}, "the data's name for a column that the task reads: prompt=question")
    max_prompt_tokens: int = setting(2048, "rows with a longer prompt are left out and counted", least=1)
    system: str | None = setting(None, "a system message for every prompt, which makes plain prompts into chats")
    template_arguments: dict[str, Any] = setting({}, "for the chat template: enable_thinking=false")
    raw_prompts: bool = setting(False, "plain prompts already hold the chat template's tokens; take them as they are")
    last_message: str = setting("auto", "what an assistant's last message is", choices=("auto", "answer", "prompt"))
    date: str | None = setting(None, "for a chat template that shows it, in place of the run's first day", form="Y-M-D")

    answer_opening: str = setting("", "text that begins every answer, and is not sampled", heading="sampling")
    stop_text: str = setting("", "a completion ends once it holds this text")
    prompts_per_topic: int = setting(1, "take this many prompts in a row from one topic, such as a database", least=1)
    resample: int = setting(0, "further rounds of prompts, to replace groups whose rewards are all equal", least=0)
    max_sampled_tokens: int = setting(0, "end the run early once it has sampled this many; 0 is never", least=0)

    algorithm: str = setting("grpo", "grpo, tail, dr_grpo, dapo, gspo or cispo", form="NAME", heading="learning")
    clip_low: float = setting(0.2, "the ratio is clipped at 1 - this; the default follows --algorithm", least=0)
    clip_high: float = setting(0.2, "and at 1 + this, or for cispo at this", least=0)
    update_rule: str = setting("whitened", "the optimizer", choices=("whitened", "adamw", "script"))
    warmup_steps: int = setting(2, "steps over which the learning rate rises", least=0)
    schedule: str = setting(
        "linear", "of the learning rate after that; linear ends at 0", choices=("linear", "constant")
    )
    weight_decay: float = setting(0.0, "a decay, which pulls toward 0 and not toward the reference", least=0)
    max_grad_norm: float = setting(1.0, "a longer gradient is scaled down to this", above=0)
    options: dict[str, Any] = setting({}, "those of a script of your own, which also has a flag for each")

    warm_start: int = setting(0, "supervised steps on the rows' right answers", least=0, heading="a warm start")
    warm_prompts_per_step: int = setting(16, "right answers in each of those steps", least=1)
    warm_learning_rate: float = setting(
        2e-4, "their peak learning rate; the default follows as --learning-rate's", least=0
    )

    eval_examples: int = setting(256, "held-out rows of each split; 0 is no evaluation", least=0, heading="evidence")
    eval_every: int = setting(0, "steps between evaluations on the test split; 0 is only at the end", least=0)
    label: str | None = setting(None, "names the run in comparisons", form="NAME")
    samples: int = setting(0, "also sample this many answers a row in evaluation, for pass@K", least=0)
    retry: bool = setting(False, "in evaluation, also measure answering as --ask does, with retries")
    general: str | None = setting(None, "general-ability items in place of the built-in ones, or 'none'", form="FILE")
    save_every: int = setting(0, "steps between checkpoints, beside those every 10 minutes and at the end", least=0)
    validation: list[str] = setting((), "metrics to show beside the progress bar", form="METRIC")
    trackers: list[str] = setting((), "also send the metrics to these", choices=("tensorboard", "wandb"))

    device: str = setting("cpu", "the default is cuda if there is one", form="cpu|cuda[:N]|mps", heading="the machine")
    precision: str = setting("fp32", "the default is the fastest that the device has", choices=("bf16", "fp32"))
    compile: bool = setting(False, "fuse the decode step with torch.compile, on a CUDA GPU")
    revision: str | None = setting(None, "of --model on the hub, in place of main or our pinned one", form="COMMIT")

    def __init__(self, **settings: Any) -> None:
        rows = {key: as_file(settings.get(key), key) for key in ("data", "eval_data")}
        vars(self).update(dict.fromkeys(SETTINGS) | {key: {} for key in MAPPINGS} | checked_settings(settings | rows))


SETTINGS = {f.name: f for f in fields(Config)}
MAPPINGS = [key for key, f in SETTINGS.items() if get_origin(f.type) is dict]
DEFAULTS = {key: f.default for key, f in SETTINGS.items() if key not in MAPPINGS}
# These switches restored what earlier releases did.
REMOVED = {"holdout_alike", "continue_chats", "tidy_chats", "show_checks", "tidy_schema", "prompt_version"}
REMOVED_OPTIONS = {"siblings", "slow_kinds"}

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


def given(config: Config) -> Values:
    """The settings that were given. They are checked again, since one may have been assigned later."""
    return {key: value for key, value in vars(Config(**vars(config))).items() if value is not None}


def with_defaults(values: Values) -> Config:
    return Config(**DEFAULTS | {key: value for key, value in values.items() if value is not None})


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


def checked_settings(settings: Mapping[str, Any]) -> Values:
    """The settings in their declared types. One that is None counts as left out."""
    if isinstance(functions := settings.get("reward"), str | list):  # short for `reward: {functions: ...}`
        settings = {**settings, "reward": {"functions": functions}}
    if key := min(settings.keys() - SETTINGS, default=None):
        raise removed(key) if key in REMOVED else unknown("setting", key, SETTINGS, OURS.get(key))
    return {key: valid(value, SETTINGS[key], flag(key)) for key, value in settings.items() if value is not None}


def unknown(what: str, name: object, known: Iterable[str], meant: str | None = None) -> UserError:
    """An error that suggests what was `meant`, or the nearest known name, or lists them all."""
    known = list(known)
    nearest = [meant] if meant else difflib.get_close_matches(str(name), known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(known) or '(there are none)'}"
    return UserError(f"unknown {what} {name!r}; {hint}")


def removed(name: str) -> UserError:
    return UserError(f"`{name}` only restored an earlier release's behaviour, and is gone; delete that line or flag")


def read_options(kind: type[T], config: Config) -> T:
    """What `config.reward` holds, as a dataclass of `setting`s."""
    known = {f.name: f for f in fields(kind)}  # type: ignore[arg-type]
    if key := min(config.reward.keys() - known, default=None, key=str):
        raise removed(key) if key in REMOVED_OPTIONS else unknown("reward option", key, known)
    chosen = {key: value for key, value in config.reward.items() if value is not None}
    return kind(**{key: valid(value, known[key], f"reward.{key}") for key, value in chosen.items()})


def option_defaults(kind: type | None) -> Values:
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
            raise UserError(f"{name} cannot be {item!r}. Leave it out, or choose from: {', '.join(rules['choices'])}")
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
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(value)) and kind(number) == number:
                return value if type(value) is kind else kind(number)
    elif kind is str and isinstance(value, Path | date):  # YAML reads a bare 2025-12-31 as a date
        return str(value)
    elif type(value) is kind:
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}[kind]
    raise UserError(f"{name} must be {wanted}, not {value!r}")


class StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.add(key.value)
        return node


def parse_yaml(text: str, source: object) -> Any:
    try:
        return yaml.load(text, StrictLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error
