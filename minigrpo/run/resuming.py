"""Writes a run's record, and refuses to go on from one whose settings or inputs have changed."""

import hashlib
import json
import os
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from .. import distributed
from ..backend.files import digest, write_atomically, write_lines
from ..backend.setup import Setup
from ..config import Config, Values, flag, option_defaults, rows_folder
from ..errors import UserError, say
from ..evidence.record import FORMAT, WATCHING, Record, fingerprint
from ..evidence.source import reward_source
from ..grpo import ALGORITHMS
from .card import card_facts
from .checkpoint import last_step
from .paths import with_paths
from .script import Script

FREE = WATCHING | {"steps", "max_sampled_tokens", "precision"}  # a resumed run may change these
PROMPTS = "the task's set of training prompts"


def write_record(run: Path, setup: Setup, script: Script, earlier: Record | None) -> Record:
    settings: Values = recorded(setup) | {"out": None}  # so that repeating the run writes a new folder
    for key in ("data", "eval_data"):  # rows that were given from Python stay with the run
        if settings[key] and Path(settings[key]).is_relative_to(rows_folder().name):
            settings[key] = str(shutil.copyfile(settings[key], run.resolve() / Path(settings[key]).name))
    derived = (earlier.derived if earlier else {}) | {key: settings[key] for key in setup.derived}
    write_atomically(run / "config.yaml", yaml.safe_dump(settings | {"derived": derived}, sort_keys=False))

    saved = last_step(run)  # model/ is never ahead of the checkpoint
    inputs: dict[str, Any] = {
        "folder": str(run.resolve()),
        "sha256": digests(setup, settings) | {PROMPTS: prompts_digest(setup)},
        "functions": script.parts,
        "prompts": sorted({fingerprint(example.text) for example in setup.splits["train"]}),
        "unseen": unseen(setup),
        "processes": distributed.count(),
        "exported": min(earlier.exported, saved) if earlier and earlier.exported is not None else saved,
        "card": card_facts(setup),
    }
    (run / "checkpoint").mkdir(exist_ok=True)
    write_atomically(run / "checkpoint" / "inputs.json", json.dumps({"format": FORMAT} | inputs, indent=2))

    # source.json has each version of the code that took a saved step, and the one that takes the next.
    versions = [version for version in (earlier and earlier.sources) or [{"step": 1}] if version["step"] <= saved]
    if not versions or versions[-1] | code(setup, script) != versions[-1]:
        versions.append({"step": saved + 1} | code(setup, script))
    write_atomically(run / "source.json", json.dumps(versions, indent=2))
    left_out = ((name, example) for name, examples in setup.left_out.items() for example in examples)
    write_lines(run / "left_out.jsonl", ({"split": n, "source": e.source, "why": e.left_out} for n, e in left_out))
    return replace(earlier or Record(run, {}), settings=settings, **inputs)


def recorded(setup: Setup) -> Values:
    """Every setting and every option of the reward, so that a later default cannot change a stored run."""
    return vars(setup.config) | {"reward": option_defaults(setup.task.option_fields) | setup.config.reward}


def code(setup: Setup, script: Script) -> dict[str, Any]:
    return script.code | {"reward": reward_source(setup.task), "libraries": dict(setup.task.libraries)}


def digests(setup: Setup, settings: Values) -> dict[str, str]:
    """Of the user's data, databases and local model, by file."""
    files = list(setup.base.glob("*.safetensors")) if Path(settings["model"]).is_dir() else []
    for path in (Path(settings[key]) for key in ("data", "eval_data", "db") if settings[key]):
        databases = (p for p in path.rglob("*") if p.suffix.lower() in (".sqlite", ".sqlite3", ".db"))
        files += databases if path.is_dir() else [path]
    return {str(path): digest(path) for path in sorted(filter(Path.is_file, files))}


def prompts_digest(setup: Setup) -> str:
    return hashlib.sha256("".join(repr(example.messages) for example in setup.splits["train"]).encode()).hexdigest()


def unseen(setup: Setup) -> dict[str, str]:
    """Of the chat template, and of rows that are only in a database's write-ahead log as yet."""
    result = {}
    if any(not isinstance(example.messages, str) for example in setup.splits["train"]):
        result["the chat template"] = hashlib.sha256(setup.tokenizer.template_source.encode()).hexdigest()
    if db := setup.config.db:
        logs = Path(db).rglob("*-wal") if Path(db).is_dir() else [Path(f"{Path(db).resolve()}-wal")]
        for log in (log for log in logs if log.exists() and log.stat().st_size):
            result[f"the WAL file {log.relative_to(db) if Path(db).is_dir() else 'of --db'}"] = digest(log)
    return result


def changed_file(record: Record, now: dict[str, str], suffix: str = "") -> str | None:
    """The name of an input file that is new or gone. A file is known by its content, wherever it is."""
    then = {name: content for name, content in record.sha256.items() if name.endswith(suffix) and name != PROMPTS}
    then, now = ({k: v for k, v in side.items() if not Path(k).name.startswith(".")} for side in (then, now))
    for one, other in ((now, then), (then, now)) if then else ():
        if surplus := Counter(one.values()) - Counter(other.values()):
            return next(name for name, content in one.items() if content in surplus)
    return None


def check_resume(record: Record, setup: Setup, script: Script) -> None:
    """Refuse other settings, inputs or parts of a script. Code may be mended or upgraded, and the user is told."""
    run, saved, now = record.run, last_step(record.run), recorded(setup)
    if names := " and ".join(f"`{name}=`" for name in record.functions if name not in script.parts):
        raise UserError(f"{run} began with its own {names}; resume it from Python, with the same")
    if saved and (names := " and ".join(f"`{name}=`" for name in script.parts if name not in record.functions)):
        raise UserError(f"{run} began with no {names} of its own; resume it without, or start a new run")
    if saved and script.state is not None and record.processes != distributed.count():
        raise UserError(f"each process has its own `state`, so resume {run} with {record.processes} of them, as before")
    usual = {key: getattr(ALGORITHMS[now["algorithm"]], key) for key in ("clip_low", "clip_high")}
    then: Values = now | {"recipe": None} | usual | record.settings  # earlier releases left those three out
    then["reward"] = option_defaults(setup.task.option_fields) | then["reward"]
    fixed = placeless(then)
    for key, value in placeless(now).items():
        if key not in FREE and value != fixed[key]:
            raise UserError(f"a resumed run cannot change {flag(key)} from {then[key]} to {now[key]}")

    ran: Values = next((version for version in reversed(record.sources) if version["step"] <= max(saved, 1)), {})
    kinds = {"core": "minigrpo", "reward": "the reward", "functions": "the script"}
    kinds["libraries"] = f"{' or '.join(setup.task.libraries)}'s version"
    new_code = [kinds[key] for key, value in code(setup, script).items() if value != ran.get(key)]
    if "train.py" not in ran.get("core", ()):  # earlier releases recorded the code in another form, or not at all
        new_code = ["minigrpo"]
    others = dict(unseen(setup).items() ^ record.unseen.items()) if record.unseen is not None else {}
    new_prompts = [PROMPTS] if record.sha256.get(PROMPTS) not in (None, prompts_digest(setup)) else []
    refused = [*others] if "minigrpo" in new_code else [*others, *new_prompts]  # a release may word prompts anew
    if name := changed_file(record, digests(setup, now)) or min(refused, default=""):
        raise UserError(f"{name} has changed since {run} began; restore it, or start a new run")
    if not saved and not last_step(run / "warm"):
        say(f"warning: {run} has no saved step, so the run starts over.")
    elif new_code and not record.had_other_rules:
        say(f"warning: {', '.join(new_code + new_prompts)} changed after step {saved}. The run goes on with today's.")
    if record.processes not in (0, distributed.count()):
        say(f"warning: the number of processes was {record.processes}, so other completions will be sampled.")
    if now["precision"] != then["precision"] and not now["lora_rank"]:
        say(f"warning: the learning rate was set for {then['precision']}, and acts more strongly in fp32")
    if now["steps"] != then["steps"] and now["schedule"] == "linear":
        say(f"warning: the learning rate now follows a line that ends at step {now['steps']}, not {then['steps']}")


def placeless(settings: Values) -> Values:
    """The settings, less where their files are. Digests stand for the files that have one."""
    named = with_paths(settings, lambda path: os.path.basename(path) if os.path.isabs(path) else path)
    inputs = {key: bool(settings[key]) for key in ("data", "eval_data", "db")}
    return named | inputs | ({"model": "a folder", "revision": None} if os.path.isabs(settings["model"]) else {})


def check_holdout(record: Record, config: Config) -> None:
    """Refuse to hold other rows out of --data than the run did: its model has trained on them."""
    if config.eval_data or not config.data:
        return
    changed = [flag(key) for key in ("seed", "holdout") if getattr(config, key) != record.settings[key]]
    same_rows = digest(Path(config.data)) in record.sha256.values()
    if not (same_rows if record.sha256 else config.data == record.settings["data"]):
        changed.append(config.data)
    if changed:
        raise UserError(
            f"{changed[0]} has changed since {record.run} began, so rows that it trained on would count as held out;"
            " restore it, or give --data a file of other rows"
        )


def check_base(record: Record, base: Path) -> None:
    """Refuse other weights than the run began from. A hub model has no digests here: its revision pins it."""
    now = {str(path): digest(path) for path in base.glob("*.safetensors") if os.path.isabs(record.settings["model"])}
    if changed_file(record, now, ".safetensors"):
        raise UserError(f"the weights in {base} have changed since {record.run} began; give --model the original ones")
