"""Writes a run's record, and refuses to go on from one whose settings or inputs have changed."""

import hashlib
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ..backend import processes
from ..backend.files import digest, write_atomically, write_lines
from ..backend.setup import Setup
from ..config import Config, Settings, every_setting, flag, option_defaults, rows_folder
from ..errors import UserError, say
from ..evidence.record import FORMAT, WATCHING, Record, fingerprint, stored_options
from ..evidence.source import CORE, reward_source
from ..grpo import ALGORITHMS
from .checkpoint import last_step
from .paths import with_paths
from .script import Script

# A resumed run may change these: they leave alone what is being optimised.
FREE = WATCHING | {"steps", "max_sampled_tokens", "precision"}


def write_record(run: Path, setup: Setup, script: Script, earlier: Record | None) -> Record:
    settings: Settings = recorded(setup) | {"out": None}  # so that repeating the run writes a new folder
    for key in ("data", "eval_data"):  # rows that were given from Python stay with the run
        if settings[key] and Path(settings[key]).is_relative_to(rows_folder().name):
            settings[key] = str(shutil.copyfile(settings[key], run.resolve() / Path(settings[key]).name))
    # A clip bound that is the algorithm's own is null, and so follows an edit of `algorithm`.
    usual = own_bounds(setup.config).items()
    nulls = {key: None for key, bound in usual if settings[key] == bound and key not in setup.task.recipe}
    write_atomically(run / "config.yaml", yaml.safe_dump(settings | nulls, sort_keys=False))

    prompts = sorted({fingerprint(example.text) for example in setup.splits["train"]})
    inputs: dict[str, Any] = {"sha256": digests(setup, settings), "functions": script.parts()}
    inputs |= {"folder": str(run.resolve()), "prompts": prompts, "unseen": unseen(setup)}
    saved = last_step(run)  # model/ is never ahead of it, whatever is known of an earlier run
    exported = min(earlier.exported, saved) if earlier and earlier.exported is not None else saved
    inputs |= {"processes": processes.count(), "exported": exported}
    (run / "checkpoint").mkdir(exist_ok=True)
    write_atomically(run / "checkpoint" / "inputs.json", json.dumps({"format": FORMAT} | inputs, indent=2))
    write_sources(run, code(setup, script), earlier.sources if earlier else [], saved)
    left_out = ((name, example) for name, examples in setup.left_out.items() for example in examples)
    write_lines(run / "left_out.jsonl", ({"split": n, "source": e.source, "why": e.left_out} for n, e in left_out))
    return replace(earlier, settings=settings, **inputs) if earlier else Record(run, settings, **inputs)


def recorded(setup: Setup) -> Settings:
    """Every setting and every option of the reward, so that a later default cannot change a stored run."""
    options = option_defaults(setup.task.option_fields) | setup.config.reward
    return every_setting(setup.config) | {"reward": options}


def code(setup: Setup, script: Script) -> dict[str, Any]:
    task = setup.task
    return {"functions": script.sources, "reward": reward_source(task), "libraries": dict(task.libraries), "core": CORE}


def write_sources(run: Path, now: dict[str, Any], earlier: list[dict[str, Any]], saved: int) -> None:
    """Each version of the code that took a saved step, and the one that takes the next."""
    versions = [version for version in earlier or [{"step": 1}] if version["step"] <= saved]
    if not versions or versions[-1] | now != versions[-1]:
        versions.append({"step": saved + 1} | now)
    write_atomically(run / "source.json", json.dumps(versions, indent=2))


def check_code(record: Record, setup: Setup, script: Script) -> None:
    """Refuse another algorithm. A reward may be mended and minigrpo upgraded, and the user is told."""
    run, saved, now = record.run, last_step(record.run), code(setup, script)
    if missing := " and ".join(f"`{name}=`" for name in record.functions if name not in script.parts()):
        raise UserError(f"{run} began with its own {missing}; resume it from Python, with the same")
    if not saved:
        return
    if added := " and ".join(f"`{name}=`" for name in script.parts() if name not in record.functions):
        raise UserError(f"{run} began with no {added} of its own; resume it without, or start a new run")
    if script.state is not None and record.processes != int(os.environ.get("WORLD_SIZE", 1)):
        raise UserError(f"each process has its own `state`, so resume {run} with {record.processes} of them, as before")
    then: dict[str, Any] = next((version for version in reversed(record.sources) if version["step"] <= saved), {})
    if "core" not in then:
        say(f"warning: {run} recorded no source, so nothing shows whether its code has changed. It goes on.")
        return
    for name in (name for name, source in now["functions"].items() if source != then["functions"].get(name)):
        raise UserError(
            f"`{name}=` has changed since {run} began; restore it from {run / 'source.json'}, or start a new run"
        )
    changed = [name for name, text in now["core"].items() if text != then["core"].get(name)]
    changed += [f"{name}'s version" for name, v in then.get("libraries", {}).items() if v != now["libraries"].get(name)]
    if changed := ["the reward"] * (now["reward"] != then["reward"]) + changed:
        say(f"warning: {', '.join(changed)} changed after step {saved}. The run goes on, and source.json records both.")


def own_bounds(config: Config) -> Settings:
    return {key: getattr(ALGORITHMS[config.algorithm], key) for key in ("clip_low", "clip_high")}


def digests(setup: Setup, settings: Settings) -> dict[str, str]:
    """Of the user's data, databases and local model, by file; and of the prompts, wherever they came from."""
    files = list(setup.base.glob("*.safetensors")) if Path(settings["model"]).is_dir() else []
    for path in (Path(settings[key]) for key in ("data", "eval_data", "db") if settings[key]):
        databases = (p for p in path.rglob("*") if p.suffix.lower() in (".sqlite", ".sqlite3", ".db"))
        files += databases if path.is_dir() else [path]
    result = {str(path): digest(path) for path in sorted(filter(Path.is_file, files))}
    prompts = hashlib.sha256()
    for example in setup.splits["train"]:
        prompts.update(repr(example.messages).encode())
    return result | {"the task's set of training prompts": prompts.hexdigest()}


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


def check_resume(record: Record, setup: Setup, script: Script) -> None:
    config = setup.config
    now, defaults = recorded(setup), option_defaults(setup.task.option_fields)
    then = now | own_bounds(config) | record.settings  # a bound that the record leaves null is the algorithm's
    then["reward"] = defaults | stored_options(record.settings, defaults)
    fixed = placeless(then)
    for key, value in placeless(now).items():
        if key not in FREE and value != fixed[key]:
            raise UserError(f"a resumed run cannot change {flag(key)} from {then[key]} to {now[key]}")
    check_code(record, setup, script)
    differing = dict(unseen(setup).items() ^ record.unseen.items()) if record.unseen is not None else {}
    if name := record.changed_input(digests(setup, now)) or min(differing, default=None):
        raise UserError(f"{name} has changed since {record.run} began; restore it, or start a new run")
    if config.precision != then["precision"] and not config.lora_rank:
        say(f"warning: the learning rate was set for {then['precision']}, and acts more strongly in fp32")
    if config.steps != then["steps"] and config.schedule == "linear":
        say(f"warning: the learning rate now follows a line that ends at step {config.steps}, not {then['steps']}")


def placeless(settings: Settings) -> Settings:
    """The settings, less where their files are. Digests stand for the files that have one."""
    named = with_paths(settings, lambda path: os.path.basename(path) if os.path.isabs(path) else path)
    inputs = {key: bool(settings[key]) for key in ("data", "eval_data", "db")}
    return named | inputs | ({"model": "a folder", "revision": None} if os.path.isabs(settings["model"]) else {})


def check_holdout(record: Record, config: Config) -> None:
    """Refuse to hold other rows out of --data than the run did: its model has trained on them."""
    if config.eval_data or not config.data:
        return
    changed = [
        flag(key) for key in ("seed", "holdout", "holdout_alike") if getattr(config, key) != record.settings[key]
    ]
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
    if record.changed_input(now, ".safetensors"):
        raise UserError(f"the weights in {base} have changed since {record.run} began; give --model the original ones")
