"""RUN_DIR/checkpoint: what a run needs to continue exactly.

    inputs.json          the format version, digests of the inputs and prompts, where the run was, and which
                         functions the caller gave `train`
    state.safetensors    fp32 weights and AdamW's moments, with the step in its header

Random draws and the order of the data follow from (seed, step), so there is no other state.
"""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..backend.files import commit, digest, flush, read_lines, write_atomically
from ..backend.huggingface import save_file
from ..backend.optimizer import Optimizer
from ..backend.setup import Setup
from ..config import Config, read_settings
from ..errors import UserError, read_json, say
from ..evidence.overlap import fingerprint
from ..task import Example
from .folder import LOGS
from .paths import with_paths
from .prepare import defaults

FORMAT = 1
# Settings that a resumed run may change: they leave alone what is being optimised.
FREE = {"steps", "out", "device", "precision", "token_budget", "compile", "save_every", "trackers", "validation"}
FREE |= {"eval_examples", "eval_every", "samples", "general", "retry"}


def digests(setup: Setup) -> dict[str, str]:
    """Of the user's data, databases and local model, by file; and of the prompts, wherever they came from."""
    config = setup.config
    files: list[Path] = []
    for path in map(Path, filter(None, (config.data, config.eval_data, config.db))):
        databases = (p for p in path.rglob("*") if p.suffix.lower() in (".sqlite", ".sqlite3", ".db"))
        files += databases if path.is_dir() else [path]
    if Path(config.model).is_dir():
        files += setup.base.glob("*.safetensors")
    result = {str(path): digest(path) for path in sorted(filter(Path.is_file, files))}
    prompts = hashlib.sha256()
    for example in setup.splits["train"]:
        prompts.update(repr(example.messages).encode())
    return result | {"the task's set of training prompts": prompts.hexdigest()}


def record_inputs(folder: Path, setup: Setup, functions: Sequence[str] = ()) -> None:
    path = folder / "checkpoint" / "inputs.json"
    path.parent.mkdir(exist_ok=True)
    inputs = read_json(path) if path.exists() else {"format": FORMAT, "sha256": digests(setup), "functions": functions}
    inputs["folder"] = str(folder.resolve())
    inputs["prompts"] = sorted({fingerprint(example.text) for example in setup.splits["train"]})
    write_atomically(path, json.dumps(inputs, indent=2))


def recorded_digests(folder: Path) -> dict[str, str]:
    inputs = folder / "checkpoint" / "inputs.json"
    return read_json(inputs)["sha256"] if inputs.exists() else {}


def first_changed(then: dict[str, str], now: dict[str, str]) -> str | None:
    """The name of an input that is new or gone. An input is known by its content, wherever it is."""
    then, now = ({k: v for k, v in side.items() if not Path(k).name.startswith(".")} for side in (then, now))
    for one, other in ((now, then), (then, now)):
        if surplus := Counter(one.values()) - Counter(other.values()):
            return next(name for name, content in one.items() if content in surplus)
    return None


def placeless(config: Config) -> dict[str, object]:
    """The settings, less where their files are. Digests stand for the files that have one."""
    named = with_paths(config, lambda path: os.path.basename(path) if os.path.isabs(path) else path)
    inputs = {key: bool(getattr(config, key)) for key in ("data", "eval_data", "db")}
    return asdict(named) | inputs | ({"model": "a folder", "revision": None} if os.path.isabs(config.model) else {})


def saved_step(folder: Path, setup: Setup, functions: Sequence[str] = ()) -> int:
    """The step to continue after, 0 if none was saved. Refuses a run whose settings or inputs have changed."""
    config = setup.config
    began = replace(Config(**read_settings(folder / "config.yaml")), device=config.device)
    began = began.filled(defaults(began, setup.task))
    recorded, fixed = asdict(began), placeless(began)
    for key, value in placeless(config).items():
        if key not in FREE and value != fixed[key]:
            change = f"--{key.replace('_', '-')} from {recorded[key]} to {getattr(config, key)}"
            raise UserError(f"a resumed run cannot change {change}")
    if config.precision != recorded["precision"] and not config.lora_rank:
        say(f"warning: the learning rate was set for {recorded['precision']}, and acts more strongly in fp32")
    if config.steps != recorded["steps"] and config.schedule == "linear":
        say(f"warning: the learning rate now follows a line that ends at step {config.steps}, not {recorded['steps']}")
    inputs = folder / "checkpoint" / "inputs.json"
    if inputs.exists():
        then, now = read_json(inputs), digests(setup)
        if then["format"] != FORMAT:
            raise UserError(f"{inputs} has format {then['format']}, and this minigrpo reads format {FORMAT}")
        if missing := [f"`{name}=`" for name in then.get("functions", ()) if name not in functions]:
            raise UserError(
                f"{folder} began with its own {' and '.join(missing)}; resume it from Python, with the same"
            )
        if name := first_changed(then["sha256"], now):
            raise UserError(f"{name} has changed since {folder} began; restore it, or start a new run")
    if (step := last_step(folder)) > config.steps:
        raise UserError(f"--steps {config.steps} is fewer than the {step} that {folder} has taken")
    return step


def as_begun(folder: Path, splits: dict[str, list[Example]]) -> dict[str, list[Example]]:
    """The splits with the training rows that the run began with, whichever the task would leave out today."""
    if not (folder / "left_out.jsonl").exists():
        return splits
    lines = (line for line in read_lines(folder / "left_out.jsonl") if line["split"] == "train")
    why = {line["source"].rpartition(", ")[2]: line["why"] for line in lines}  # by "line 7", wherever the file is
    rows = splits.get("train", [])
    if len({e.source.rpartition(", ")[2] for e in rows}) == len(rows):  # or the record cannot tell them apart
        rows = [replace(e, left_out=why.get(e.source.rpartition(", ")[2], "")) for e in rows]
    return splits | {"train": rows}


def last_step(folder: Path) -> int:
    state = folder / "checkpoint" / "state.safetensors"
    if not state.exists():
        if (folder / "model").exists():
            raise UserError(f"{state} is gone, and starting over would overwrite {folder / 'model'}")
        return 0
    try:
        with safe_open(state, "pt") as file:
            return int(file.metadata()["step"])
    except SafetensorError as error:
        raise UserError(f"cannot read {state}: {error}") from error


def check_holdout(folder: Path, config: Config) -> None:
    """Refuse to hold other rows out of --data than the run did: its model has trained on them."""
    if config.eval_data or not config.data:
        return
    recorded, then = Config(**read_settings(folder / "config.yaml")), recorded_digests(folder)
    changed = [f"--{key}" for key in ("seed", "holdout") if getattr(config, key) != getattr(recorded, key)]
    if digest(Path(config.data)) not in then.values() if then else config.data != recorded.data:
        changed.append(config.data)
    if changed:
        raise UserError(
            f"{changed[0]} has changed since {folder} began, so rows that it trained on would count as held out;"
            " restore it, or give --data a file of other rows"
        )


def check_base(folder: Path, base: Path) -> None:
    """Refuse other weights than the run began from. A hub model has no digests here: its revision pins it."""
    then = {name: content for name, content in recorded_digests(folder).items() if name.endswith(".safetensors")}
    if then and first_changed(then, {str(path): digest(path) for path in base.glob("*.safetensors")}):
        raise UserError(f"the weights in {base} have changed since {folder} began; give --model the original ones")


def check_space(folder: Path, optimizer: Optimizer, config: Config, on_the_way: bool = False) -> None:
    """A checkpoint is three copies of what is trained, and its successor is whole before it goes. Then model/."""
    saves_twice = on_the_way or 0 < config.save_every < config.steps
    overlap = saves_twice and not (folder / "checkpoint" / "state.safetensors").exists()
    trained, model = (4 * sum(map(Tensor.numel, w)) for w in (optimizer.weights.values(), optimizer.model.parameters()))
    stages = 2 if config.warm_start and not (on_the_way or (folder / "warm").exists()) else 1
    needed = (3 * trained + model) * stages + 3 * trained * overlap
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise UserError(f"{folder} has {free / 1e9:.1f} GB free, and saving needs {needed / 1e9:.1f} GB; see --out")


def save(folder: Path, optimizer: Optimizer, step: int) -> None:
    for name in LOGS:
        flush(folder / name)  # the logs must never end before the checkpoint
    drafts = folder / "checkpoint" / "partial"
    try:
        drafts.mkdir(parents=True, exist_ok=True)
        save_file(optimizer.state(), drafts / "state", metadata={"format": str(FORMAT), "step": str(step)})
        commit(drafts / "state", folder / "checkpoint" / "state.safetensors")
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot save step {step} in {folder}, whose last checkpoint is unharmed: {error}") from error
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def restore(folder: Path, optimizer: Optimizer) -> None:
    for key, tensor in optimizer.state().items():
        # Opened anew for each tensor: what has been read stays in memory while the file is open.
        with safe_open(folder / "checkpoint" / "state.safetensors", "pt") as file:
            # A run that began with its head tied to the embedding stored the two as one.
            stored = key if key in file.keys() else key.replace("/head.", "/embedding.")  # noqa: SIM118
            tensor.copy_(file.get_tensor(stored))
    optimizer.publish()
