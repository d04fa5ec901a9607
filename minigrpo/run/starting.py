"""All that comes before a training run loads its weights: resolving the settings, and refusing what cannot work."""

import shutil
import time
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path

from .. import distributed
from ..backend.files import LOCK, digest, locked
from ..backend.memory import parameters
from ..backend.setup import Setup
from ..config import Config
from ..errors import UserError
from ..evidence.record import Record, read_record
from ..task import Task
from . import checkpoint, trust
from .log import tracker_library
from .prepare import prepare
from .resuming import check_resume
from .script import Script
from .settings import Choices


def prepare_training(
    config: Config, file: Path | None, task: Task | None, script: Script, resume: bool, trust_state: bool
) -> tuple[Setup, Record | None]:
    """The run's setup, and the record of the earlier run if it is resumed."""
    if resume and not config.out:
        raise UserError("resuming needs `out`, the folder of the run")
    earlier = read_record(Path(str(config.out))) if resume else None
    with locked(earlier.run) if earlier and distributed.rank() == 0 else nullcontext():
        setup = prepare(Choices(config, file, earlier), "train", task, script.settings())
        script.convert_options(setup.config)
        if earlier:
            check_resume(earlier, setup, script)
            check_checkpoints(earlier.run, setup.config, script, trust_state)
        check_settings(setup, script, earlier)
    script.options.update(setup.config.options)
    return setup, earlier


def check_settings(setup: Setup, script: Script, earlier: Record | None) -> None:
    config = setup.config
    if not config.steps and not config.warm_start:
        raise UserError("--steps must be at least 1, unless there is a --warm-start")
    if config.update_rule == "whitened" and not config.lora_rank:
        raise UserError("--update-rule whitened is for adapters; add --lora-rank 32")
    if not earlier and (config.update_rule == "script") != bool(script.optimizer):
        raise UserError(
            "leave `update_rule` (--update-rule) out: it is `script` exactly when a script has an optimizer"
        )
    if config.minibatches > config.prompts_per_step and not script.collect:
        raise UserError(f"--minibatches {config.minibatches} needs as many groups; raise --prompts-per-step")
    if config.prompts_per_step < distributed.count():
        raise UserError(f"--prompts-per-step must be at least {distributed.count()}, one for each process")
    if config.warm_start and not setup.answered:
        opened = f" that can begin with {config.answer_opening!r} (--answer-opening)," if config.answer_opening else ""
        raise UserError(
            "--warm-start needs rows with a right answer (a reference query, every label, or a `completion` column),"
            f"{opened} of at most {config.max_new_tokens} tokens (--max-new-tokens), and no training row has one"
        )
    for name in config.trackers:
        tracker_library(name)
    if distributed.rank() == 0:
        if config.out and not earlier:
            refuse_used(Path(config.out))
        check_space(Path(config.out or "runs"), setup)


def check_checkpoints(run: Path, config: Config, script: Script, trust_state: bool) -> None:
    checkpoint.check_whole(run / "warm")
    checkpoint.check_whole(run)
    if (step := checkpoint.last_step(run)) > config.steps:
        raise UserError(f"--steps {config.steps} is fewer than the {step} that {run} has taken")
    if step and (script.optimizer or script.state is not None):
        if trust_state:
            trust.remember(digest(checkpoint.own_file(run, step)))
        checkpoint.read_own(run, step)  # refuses a pickle that is not trusted


def check_space(folder: Path, setup: Setup) -> None:
    """A checkpoint is up to three fp32 copies of what is trained, and the next one is written before it is deleted."""
    in_model, trained = parameters(setup.architecture, setup.config.lora_rank)
    to_write = [stage for stage in (folder / "warm", folder) if not (stage / checkpoint.STATE).exists()]
    stages = len(to_write) if setup.config.warm_start else to_write.count(folder)
    needed = (stages + 1) * 12 * trained + max(stages, 1) * 4 * in_model
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise UserError(f"{folder} has {free / 1e9:.1f} GB free, and saving needs {needed / 1e9:.1f} GB; see --out")


def claim(config: Config) -> Path:
    """Create the run's folder."""
    if config.out:
        Path(config.out).mkdir(parents=True, exist_ok=True)
        return Path(config.out)
    stem = f"runs/{Path(config.task or 'reward').stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in count(1):
        folder = Path(stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):  # of two runs that start in one second, only one makes it
            folder.mkdir(parents=True)
            break
    return folder


def refuse_used(folder: Path) -> None:
    if folder.is_file() or any(path.suffix != ".partial" and path.name != LOCK for path in folder.glob("*")):
        raise UserError(f"--out {folder} is not empty; choose another, or continue a run with --resume {folder}")
