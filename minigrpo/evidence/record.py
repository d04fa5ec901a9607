"""Reads the record of a run. Only this file knows what earlier releases stored.

config.yaml               every setting, and under `derived` those that nobody gave
checkpoint/inputs.json    the format, and the fields of `Record` from `folder` to `card`
source.json               the code, as evidence/source.py gives it: once at the start, and again if it changed
"""

import hashlib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..backend.files import read_lines
from ..config import DEFAULTS, REMOVED, REMOVED_OPTIONS, Values, checked_settings, parse_yaml
from ..errors import UserError, read_json, read_text

FORMAT = 1
# These say where and how a run is watched, and not what it does.
WATCHING = {"out", "device", "token_budget", "compile", "save_every", "trackers", "validation"}
WATCHING |= {"eval_examples", "eval_every", "samples", "general", "retry", "label"}
# A run that lacks one of these settings was stored before it existed, and behaved as with this value.
EARLIER = {"lora_rank": 0, "update_rule": "adamw", "schedule": "constant", "kl": "sampled", "minibatches": 1}
EARLIER |= {"resample": 0, "prompts_per_topic": 1, "max_sampled_tokens": 0, "warm_start": 0, "raw_prompts": False}
EARLIER |= {"answer_opening": "", "stop_text": "", "last_message": "prompt"}


@dataclass(frozen=True)
class Record:
    run: Path  # where it is now
    settings: Values
    derived: Values = field(default_factory=dict)  # the settings that nobody gave, with the values that they got
    had_other_rules: bool = False  # whether its release built prompts, splits or rewards otherwise than this one
    folder: str = ""  # where it was when it last trained
    sha256: dict[str, str] = field(default_factory=dict)  # of each input, by name
    functions: list[str] = field(default_factory=list)  # which parts a script gave: `loss`, `state` and so on
    prompts: list[str] = field(default_factory=list)  # a fingerprint of each training prompt
    unseen: dict[str, str] | None = None  # digests of the chat template and of WAL files; None if not recorded
    processes: int = 0  # 0 if not recorded
    exported: int | None = None  # model/ holds the weights of this step, or earlier ones; None if not recorded
    card: dict[str, Any] = field(default_factory=dict)  # what the model card says, apart from the figures
    sources: list[dict[str, Any]] = field(default_factory=list)  # each has the "step" from which it ran

    @property
    def model(self) -> Path:
        if not (self.run / "model").is_dir():
            raise UserError(f"{self.run} has no model/ yet; finish it with --resume {self.run}")
        return self.run / "model"

    def samples(self) -> Iterator[dict[str, Any]]:
        """The log's line for each completion or answer that the run has trained on."""
        return (line for stage in (self.run, self.run / "warm") for line in read_lines(stage / "samples.jsonl"))

    def without_derived(self, keys: Collection[str]) -> Values:
        """The settings, less those of `keys` that were derived. One that was edited since then counts as given."""
        return {k: v for k, v in self.settings.items() if k not in keys or (k, v) not in self.derived.items()}


def fingerprint(prompt: str) -> str:
    """The same whatever the letter case and spacing."""
    return hashlib.sha256(" ".join(prompt.casefold().split()).encode(errors="replace")).hexdigest()[:16]


def read_record(run: Path, strict: bool = True) -> Record:
    """Unless `strict`, a setting or a value that this code does not know is kept as it was written."""
    if not (run / "config.yaml").is_file():
        raise UserError(f"{run} is not a run folder: it has no config.yaml")
    path = run / "checkpoint" / "inputs.json"
    inputs = read_json(path) if path.exists() else {}  # it is written second, and users delete checkpoints
    if (stored_format := inputs.pop("format", FORMAT)) != FORMAT:
        raise UserError(f"{path} has format {stored_format}, and this minigrpo reads format {FORMAT}")
    sources = read_json(run / "source.json") if (run / "source.json").exists() else []
    record = migrated(replace(read_yaml(run / "config.yaml"), sources=sources, **inputs))
    # In a run's settings null says "unused", whatever its task's recipe says today.
    unused = {key: None for key in record.settings if DEFAULTS.get(key, "") is None}
    settings = checked(record, run / "config.yaml") if strict else record.settings
    return replace(record, settings=unused | settings)


def read_file(path: Path) -> Record:
    """The file that --config names. It is a run's record if it lies in a run folder."""
    others = ("metrics.jsonl", "checkpoint/inputs.json", "model/model.safetensors")
    if path.name == "config.yaml" and any((path.parent / name).exists() for name in others):
        return read_record(path.parent)
    record = read_yaml(path)
    return replace(record, settings=checked(record, path))


def read_yaml(path: Path) -> Record:
    written, settings = parse_yaml(read_text(path), path) or {}, {}
    if not isinstance(written, dict) or not isinstance(derived := written.pop("derived", {}), dict):
        raise UserError(f"{path} must hold `key: value` lines")
    for spelling, value in written.items():
        if (key := str(spelling).lower().replace("-", "_")) in settings:
            raise UserError(f"{path} sets {key} twice, the second time as {spelling!r}")
        settings[key] = value
    return Record(path.parent, settings, derived)


def checked(record: Record, path: Path) -> Values:
    try:
        return checked_settings(record.settings)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def migrated(record: Record) -> Record:
    """The record of an earlier release, as this one would have written it."""
    if record.derived:
        return record
    settings, reward = EARLIER | record.settings, record.settings.get("reward")
    switches = [settings.pop(key, key == "prompt_version") for key in REMOVED]
    if isinstance(reward, dict) and reward.keys() >= REMOVED_OPTIONS:
        switches += [reward.pop(key) for key in REMOVED_OPTIONS]
    if "optimizer" in record.functions and settings["update_rule"] == "adamw":
        settings["update_rule"] = "script"
    derived = {key: settings.get(key) for key in ("device", "precision", "token_budget", "revision")}
    if derived["precision"] == "fp32":  # the user may have chosen fp32, and it runs on every machine
        del derived["precision"]
    record = replace(record, settings=settings, derived=derived, had_other_rules=not all(switches))
    if record.exported is None and (card := record.run / "model" / "README.md").exists():  # only it has the length
        length = re.search(r"set to (\d+) steps", card.read_text(encoding="utf-8", errors="replace"))
        record = replace(record, exported=int(length[1]) if length else None)
    return record
