"""What a run leaves behind: model/ and adapter/, and the figures that belong to those weights."""

import gc
import json
from pathlib import Path

from torch import Tensor

from ..backend.export import SERVING_FILES, in_fp16_if_safe, merged, save_adapters, save_model, serving_files
from ..backend.files import locked, read_lines, write_atomically
from ..backend.setup import Setup
from ..cpu import trim_heap
from ..errors import read_json, read_text, say
from ..evidence.evaluate import Evaluation, set_aside
from ..evidence.record import Record
from ..evidence.report import write_report
from ..evidence.tables import as_text
from . import checkpoint
from .alerts import NOT_GENERALISING, reward_rose
from .card import write_card


def export(setup: Setup, record: Record, weights: dict[str, Tensor], folder: Path, step: int) -> None:
    config, inputs = setup.config, folder / "checkpoint" / "inputs.json"
    if "train" in setup.splits:
        files = serving_files(setup)
    else:  # an evaluation may have other settings and rows, so these stay as training wrote them
        files = {name: read_text(record.model / name) for name in SERVING_FILES if (record.model / name).exists()}
    if config.lora_rank:
        save_adapters(weights, setup.base, folder / "adapter", config.model, config.revision)
        trim_heap()
        weights = in_fp16_if_safe(merged(weights, setup.base), weights)
    save_model(weights, setup.base, folder / "model", files)
    del weights
    trim_heap()
    if inputs.exists():  # the warm start's folder has none
        write_atomically(inputs, json.dumps(read_json(inputs) | {"exported": step}, indent=2))
    write_card(record, folder)


def is_stale(record: Record) -> bool:
    """Whether later weights were saved than model/ holds, as after a run was killed."""
    if record.exported is None or not (record.run / checkpoint.STATE).exists():
        return False
    return record.exported < checkpoint.last_step(record.run)


def export_saved(setup: Setup, record: Record) -> None:
    step = checkpoint.last_step(record.run)
    say(f"model/ is older than the checkpoint, so step {step} is exported first")
    checkpoint.check_whole(record.run)
    retire_figures(record, record.run)
    export(setup, record, checkpoint.weights(record.run), record.run, step)


def retire_figures(record: Record, folder: Path) -> None:
    """Set the figures aside, since they are for earlier weights."""
    set_aside(folder)
    (folder / "report.html").unlink(missing_ok=True)
    write_card(record, folder)


def evaluate_and_report(setup: Setup, record: Record, finished: bool) -> None:
    """The end of a training run. One that was stopped early gets only the report's curves."""
    gc.collect()
    run, evaluates = record.run, finished and setup.config.eval_examples
    with locked(run):
        if evaluates and (run / "eval.json").exists():  # new steps would have set it aside
            say(f"the run had already finished, and keeps its figures; eval.py {run} evaluates it again")
            print(as_text(read_json(run / "eval.json")))
        elif evaluates:
            results = Evaluation(setup, setup.config.eval_examples).run(run, record)
            print(as_text(results))
            write_card(record, run)
            change = results["splits"].get("test", {}).get("change")
            if change and change["difference"] <= 0 and reward_rose(list(read_lines(run / "metrics.jsonl"))):
                say(f"warning: {NOT_GENERALISING}.")
        say(f"model: {run / 'model'}\nreport: {write_report([run], run / 'report.html')}")
