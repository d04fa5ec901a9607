"""Makes the `Setup` that training, evaluating and asking start from. Mistakes surface here, before any weight loads."""

from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Literal

import torch

from .. import distributed
from ..backend import device
from ..backend.export import refuse_adapters
from ..backend.memory import check_memory
from ..backend.prompts import RunTokenizer
from ..backend.setup import Setup
from ..config import Values
from ..errors import UserError, say
from ..evidence.record import Record
from ..huggingface import locate, read_architecture
from ..task import Task
from ..task.loader import with_system
from .settings import Choices, configured, merged, refuse_doubtful_rate
from .stored_rows import as_left_out, as_stored


def prepare(
    choices: Choices,
    use: Literal["train", "evaluate", "ask"] = "train",
    task: Task | None = None,
    from_script: Values | None = None,
) -> Setup:
    """Resolve the settings, read the rows that the `use` needs, find the model, and check that the job fits."""
    layers, record = choices.layers(), choices.record
    later = merged(layers[1:] if record else layers)
    if record:
        layers[0] = on_this_machine(record, layers[0], later.get("device"))
        if record.had_other_rules:
            say(f"warning: an earlier release stored {record.run}. Where prompts or rewards differ, today's are used.")
    task, derived = configured(layers, task, from_script, for_model=True)
    config = task.config
    if use == "train":
        refuse_doubtful_rate(config, derived)
    if config.precision == "bf16" and config.device.startswith("cuda") and not torch.cuda.is_bf16_supported(False):
        say("warning: this card has no bf16 arithmetic, so its attention needs far more memory. Use --precision fp32.")

    splits = {} if use == "ask" else {name: with_system(rows, config) for name, rows in task.splits().items()}
    if record:
        splits = as_stored(record, task, splits)
    if use != "train":
        splits.pop("train", None)
    elif record:
        splits["train"] = as_left_out(record, splits.get("train", []))

    base = locate(config.model, config.revision)
    if not record or "model" in later:  # a stored run goes on from the weights that it began with
        refuse_adapters(base)
    if not Path(config.model).is_dir():
        config = replace(config, revision=base.name)
    architecture = read_architecture(base)  # a model that is not supported is named before its tokenizer can fail
    dated = replace(config, date=config.date or str(date.today()))
    tokenizer = RunTokenizer(base, dated)
    config = dated if "strftime_now" in tokenizer.template_source else config
    setup = Setup(config, task, base, architecture, tokenizer, derived).with_splits(splits)
    if use != "ask":
        check_rows(setup, use)
    if use == "train" and config.device == "cpu" and distributed.rank() == 0:
        check_memory(architecture, config, setup.longest_prompt)
    return setup


def on_this_machine(record: Record, stored: Values, wanted: str | None) -> Values:
    """A stored run's settings. On another kind of device, those that came from its machine are derived again."""
    then = stored.get("device", "cpu")
    try:
        now = wanted or str(device.choose_device(then))
    except UserError:
        say(f"the run was on {then}, which this machine lacks")
        now = str(device.choose_device(None))
    kept = record.without_derived({"precision", "token_budget"} if now.split(":")[0] != then.split(":")[0] else ())
    return {key: value for key, value in stored.items() if key in kept} | {"device": now}


def check_rows(setup: Setup, use: str) -> None:
    names = ["train"] if use == "train" else list(setup.splits)
    if not any(setup.splits.get(name) for name in names):
        if example := next((example for name in names for example in setup.left_out.get(name, [])), None):
            raise UserError(f"no row is left to {use} on ({example.source}: {example.left_out})")
        raise UserError(f"there are no rows to {use} on; give --data")
    examples, tokenizer = [example for split in setup.splits.values() for example in split], setup.tokenizer
    marked = (e for e in examples if isinstance(e.messages, str) and tokenizer.special_pattern.search(e.text))
    if not setup.config.raw_prompts and (example := next(marked, None)):
        say(f"warning: {example.source} holds special tokens, which are read as ordinary text; see --raw-prompts.")
    shows_tools = "tools" in tokenizer.template_source
    if example := next((e for e in examples if e.tools and (isinstance(e.messages, str) or not shows_tools)), None):
        say(f"warning: {example.source} has tools, which only a chat shows, and only if its template reads them.")
