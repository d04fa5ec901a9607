"""model/ and adapter/. Their figures belong to the weights that were saved last, which a killed run did not export."""

import json
from pathlib import Path

from torch import Tensor

from ..backend.adapters import in_fp16_if_safe, merged, save_adapters
from ..backend.allocator import trim_heap
from ..backend.files import write_atomically
from ..backend.huggingface import save_model
from ..backend.serving import SERVING_FILES
from ..backend.setup import Setup
from ..errors import read_json, read_text, say
from ..evidence.evaluate import set_aside
from ..evidence.record import Record
from . import checkpoint
from .card import update_figures


def export(setup: Setup, weights: dict[str, Tensor], folder: Path, step: int, files: dict[str, str]) -> None:
    config, inputs = setup.config, folder / "checkpoint" / "inputs.json"
    if config.lora_rank:
        save_adapters(weights, setup.base, folder / "adapter", config.model, config.revision)
        trim_heap()
        weights = in_fp16_if_safe(merged(weights, setup.base), weights)
    save_model(weights, setup.base, folder / "model", files)
    del weights
    trim_heap()
    if inputs.exists():  # the warm start's folder has none
        write_atomically(inputs, json.dumps(read_json(inputs) | {"exported": step}, indent=2))


def is_stale(record: Record) -> bool:
    """Whether later weights were saved than model/ holds."""
    if record.exported is None or not (record.run / checkpoint.STATE).exists():
        return False
    return record.exported < checkpoint.last_step(record.run)


def export_saved(setup: Setup, record: Record) -> None:
    run, step = record.run, checkpoint.last_step(record.run)
    say(f"model/ is older than the checkpoint, so step {step} is exported first")
    checkpoint.check_whole(run)
    retire_figures(run)
    # These stay as training wrote them: evaluation may have other settings and rows.
    kept = {name: read_text(record.model / name) for name in SERVING_FILES if (record.model / name).exists()}
    export(setup, dict(checkpoint.stored(run, "weight/")), run, step, kept)


def retire_figures(folder: Path) -> None:
    """They are for earlier weights."""
    set_aside(folder)
    (folder / "report.html").unlink(missing_ok=True)
    update_figures(folder)
