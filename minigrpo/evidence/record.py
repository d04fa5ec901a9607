"""The record of a run: what made its figures. This is its one reader, and alone knows earlier formats.

config.yaml               every setting
checkpoint/inputs.json    the format, and the fields of `Record` from `folder` to `exported`
source.json               the code, as evidence/source.py gives it: once at the start, and again if it changed
"""

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..backend.files import read_lines
from ..config import SETTINGS, Settings, checked_settings
from ..errors import UserError, parse_yaml, read_json, read_text

FORMAT = 1
# These say where and how a run is watched, and not what it does.
WATCHING = {"out", "device", "token_budget", "compile", "save_every", "trackers", "validation"}
WATCHING |= {"eval_examples", "eval_every", "samples", "general", "retry", "label"}


@dataclass(frozen=True)
class Record:
    run: Path  # where it is now
    settings: Settings
    folder: str = ""  # where it was when it last trained
    sha256: dict[str, str] = field(default_factory=dict)  # of each input, by name
    functions: list[str] = field(default_factory=list)  # which parts a script gave: `loss`, `state` and so on
    prompts: list[str] = field(default_factory=list)  # a fingerprint of each training prompt
    unseen: dict[str, str] | None = None  # digests of what those files and prompts do not show; None if not recorded
    processes: int = 0  # 0 if not recorded
    exported: int | None = None  # model/ holds the weights of this step, or earlier ones; None if not recorded
    stand_ins: dict[str, str] = field(default_factory=dict)  # a weight that its checkpoint may lack -> one to read
    sources: list[dict[str, Any]] = field(default_factory=list)  # each has the "step" from which it ran

    @property
    def model(self) -> Path:
        if not (self.run / "model").is_dir():
            raise UserError(f"{self.run} has no model/ yet; finish it with --resume {self.run}")
        return self.run / "model"

    def changed_input(self, now: dict[str, str], suffix: str = "") -> str | None:
        """The name of an input that is new or gone. An input is known by its content, wherever it is."""
        then = {name: content for name, content in self.sha256.items() if name.endswith(suffix)}
        then, now = ({k: v for k, v in side.items() if not Path(k).name.startswith(".")} for side in (then, now))
        for one, other in ((now, then), (then, now)) if then else ():
            if surplus := Counter(one.values()) - Counter(other.values()):
                return next(name for name, content in one.items() if content in surplus)
        return None


def fingerprint(prompt: str) -> str:
    """The same whatever the letter case and spacing."""
    return hashlib.sha256(" ".join(prompt.casefold().split()).encode(errors="replace")).hexdigest()[:16]


def is_stored(settings: Settings) -> bool:
    """A run stores every setting, which was never fewer than 38. Nobody types so many."""
    return len(settings) >= 35


def is_in_a_run(file: Path) -> bool:
    others = ("metrics.jsonl", "checkpoint/inputs.json", "model/model.safetensors")
    return file.name == "config.yaml" and any((file.parent / name).exists() for name in others)


def read_record(run: Path, strict: bool = True) -> Record:
    """Unless `strict`, a setting or a value that this code does not know is kept as it was written."""
    if not (run / "config.yaml").is_file():
        raise UserError(f"{run} is not a run folder: it has no config.yaml")
    path = run / "checkpoint" / "inputs.json"
    inputs = read_json(path) if path.exists() else {}  # it is written second, and users delete checkpoints
    if (stored_format := inputs.pop("format", FORMAT)) != FORMAT:
        raise UserError(f"{path} has format {stored_format}, and this minigrpo reads format {FORMAT}")
    sources = read_json(run / "source.json") if (run / "source.json").exists() else []
    return read_file(run / "config.yaml", inputs | {"sources": sources}, strict)


def read_file(path: Path, inputs: dict[str, Any] | None = None, strict: bool = True) -> Record:
    """A YAML file of settings, which may be typed or be a copy of a run's."""
    written = parse_yaml(read_text(path), path) or {}
    if not isinstance(written, dict):
        raise UserError(f"{path} must hold `key: value` lines")
    settings: Settings = {}
    for spelling, value in written.items():
        if (key := str(spelling).lower().replace("-", "_")) in settings:
            raise UserError(f"{path} sets {key} twice, the second time as {spelling!r}")
        settings[key] = value
    record = migrated(Record(path.parent, settings, **inputs or {}), is_run=inputs is not None)
    # In a run's settings null says "unused", whatever its task's recipe says today.
    unused = {
        key: None for key in settings if is_stored(settings) and key in SETTINGS and SETTINGS[key].default is None
    }
    checked: Settings = {}
    for key, value in record.settings.items():
        try:
            checked |= checked_settings({key: value})
        except UserError as error:
            if strict:
                raise UserError(f"{path}: {error}") from error
            checked[key] = value
    return replace(record, settings=unused | checked)


def stored_options(stored: Settings, known: Collection[str]) -> Settings:
    """A stored config's `reward`, for a task with these options. One that it lacks gets the value that applied then."""
    unrecorded = {"cost": "steps", "siblings": False, "slow_kinds": False}  # frozen, as the tables of `migrated` are
    return {key: value for key, value in unrecorded.items() if key in known} | stored.get("reward", {})


def migrated(record: Record, is_run: bool) -> Record:
    """The record as it would be written today. These tables are frozen: they say what applied then."""
    first_prompts = {"continue_chats": False, "show_checks": False, "last_message": "prompt"}
    before_adapters = {
        "lora_rank": 0,
        "schedule": "constant",
        "resample": 0,
        "prompts_per_topic": 1,
        "answer_opening": "",
        "stop_text": "",
        "warm_start": 0,
        "raw_prompts": False,
    }
    at_second_release = {"holdout_alike": False, "tidy_schema": False, "tidy_chats": False, "last_message": "prompt"}
    at_second_release |= {"minibatches": 1, "max_sampled_tokens": 0, "kl": "sampled", "update_rule": "adamw"}
    settings = dict(record.settings)
    if settings.pop("prompt_version", None) == 1:
        settings = first_prompts | settings
    if is_stored(settings) and settings.keys().isdisjoint(before_adapters):
        settings = first_prompts | before_adapters | settings
    if is_stored(settings):
        settings = at_second_release | settings
    if is_run and not record.prompts:  # the log has those that were sampled
        samples = (line for stage in (record.run, record.run / "warm") for line in read_lines(stage / "samples.jsonl"))
        record = replace(record, prompts=sorted({fingerprint(line["prompt"]) for line in samples}))
    card = record.run / "model" / "README.md"
    if is_run and record.exported is None and card.exists():  # it said how long the run was to be
        length = re.search(r"set to (\d+) steps", card.read_text(encoding="utf-8", errors="replace"))
        record = replace(record, exported=int(length[1]) if length else None)
    # A head that config.json tied to the embedding was once always taken from it, and so was not saved.
    return replace(record, settings=settings, stand_ins={"head.weight": "embedding.weight"})
