"""RUN_DIR/checkpoint: what a run needs to continue exactly.

    inputs.json          the format version, and a digest of each input that must not change
    state.safetensors    fp32 weights and AdamW's moments, with the step in its header

Random draws and the order of the data follow from (seed, step), so there is no other state.
"""

import hashlib
import json
import shutil
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from .config import Config, read_settings
from .data import read_json
from .errors import UserError
from .folder import LOGS, commit, flush, write_atomically
from .optimizer import Optimizer
from .setup import Setup

FORMAT = 1
# Settings that a resumed run may change: they leave alone what is being optimised.
FREE = {"steps", "out", "device", "precision", "token_budget", "compile", "save_every", "trackers", "validation"}
FREE |= {"eval_examples", "eval_every", "samples", "general"}


def digests(setup: Setup) -> dict[str, str]:
    """Of the user's data, databases and local model, by file; and of the prompts, wherever they came from."""
    config, files = setup.config, []
    for path in map(Path, filter(None, (config.data, config.eval_data, config.db))):
        files += [p for p in path.rglob("*") if p.suffix in (".sqlite", ".sqlite3", ".db")] if path.is_dir() else [path]
    if Path(config.model).is_dir():
        files += setup.base.glob("*.safetensors")
    result = {}
    for path in sorted(filter(Path.is_file, files)):
        with path.open("rb") as file:
            result[str(path)] = hashlib.file_digest(file, "sha256").hexdigest()
    prompts = hashlib.sha256()
    for example in setup.splits["train"]:
        prompts.update(repr(example.messages).encode())
    return result | {"the task's set of training prompts": prompts.hexdigest()}


def record_inputs(folder: Path, setup: Setup) -> None:
    path = folder / "checkpoint" / "inputs.json"
    path.parent.mkdir(exist_ok=True)
    if not path.exists():
        write_atomically(path, json.dumps({"format": FORMAT, "sha256": digests(setup)}, indent=2))


def saved_step(folder: Path, setup: Setup) -> int:
    """The step to continue after, 0 if none was saved. Refuses a run whose settings or inputs have changed."""
    recorded, config = asdict(Config(**read_settings(folder / "config.yaml"))), setup.config
    for key, value in asdict(config).items():
        if key not in FREE and value != recorded[key]:
            raise UserError(f"a resumed run cannot change --{key.replace('_', '-')} from {recorded[key]} to {value}")
    inputs, state = folder / "checkpoint" / "inputs.json", folder / "checkpoint" / "state.safetensors"
    if inputs.exists():
        then, now = read_json(inputs), digests(setup)
        if then["format"] != FORMAT:
            raise UserError(f"{inputs} has format {then['format']}, and this minigrpo reads format {FORMAT}")
        for name in {**then["sha256"], **now}:
            if then["sha256"].get(name) != now.get(name):
                raise UserError(f"{name} has changed since {folder} began; restore it, or start a new run")
    if not state.exists():
        if (folder / "model").exists():
            raise UserError(f"{state} is gone, and starting over would overwrite {folder / 'model'}")
        return 0
    try:
        with safe_open(state, "pt") as file:
            step = int(file.metadata()["step"])
    except SafetensorError as error:
        raise UserError(f"cannot read {state}: {error}") from error
    if step > config.steps:
        raise UserError(f"--steps {config.steps} is fewer than the {step} that {folder} has taken")
    return step


def check_space(folder: Path, optimizer: Optimizer, config: Config) -> None:
    """A checkpoint is three copies of the weights, and its successor is whole before it goes. model/ is one more."""
    overlap = 0 < config.save_every < config.steps and not (folder / "checkpoint" / "state.safetensors").exists()
    needed = (4 + 3 * overlap) * sum(weight.nbytes for weight in optimizer.weights.values())
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise UserError(f"{folder} has {free / 1e9:.1f} GB free, and saving needs {needed / 1e9:.1f} GB; see --out")


def save(folder: Path, optimizer: Optimizer, step: int) -> None:
    for name in LOGS:
        flush(folder / name)  # the logs must never end before the checkpoint
    drafts = folder / "checkpoint" / "partial"
    try:
        drafts.mkdir(exist_ok=True)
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
            tensor.copy_(file.get_tensor(key))
    optimizer.publish()
