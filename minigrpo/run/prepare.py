"""Makes the `Setup` that training, evaluating and asking start from. Mistakes surface here, before any weight loads."""

from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Literal

import torch

from ..backend.adapters import refuse_adapters
from ..backend.device import best_precision, choose_device
from ..backend.huggingface import locate, read_architecture
from ..backend.memory import plan
from ..backend.setup import Setup
from ..backend.tokenizer import Tokenizer
from ..config import Config, Settings
from ..errors import UserError, say, unknown
from ..grpo import ALGORITHMS
from ..task import Task
from ..task.loader import with_system
from .settings import Choices, configured, merged
from .stored_rows import as_left_out, as_split


def prepare(
    choices: Choices,
    use: Literal["train", "evaluate", "ask"] = "train",
    task: Task | None = None,
    from_script: Settings | None = None,
) -> Setup:
    """Resolve the settings, read the rows that the `use` needs, find the model, and fit the job to the memory."""
    layers, record = choices.layers(), choices.record
    if from_script:  # these beat the task's, and nobody else's
        layers.append(merged([from_script, {k: v for k, v in merged(layers).items() if k in from_script}]))
    given = merged(layers[1:] if record else layers)
    if record and "device" not in given:
        layers.append({"device": device_for(layers[0].get("device"))})
    task = configured(layers, task, machine_layers, trains=use == "train")
    config = task.config
    device = torch.device(config.device)
    if device.type == "cuda" and config.precision == "bf16" and best_precision(device) != "bf16":
        say(
            "warning: this card has no bf16 arithmetic. Emulated, the weights take less memory, but the products are no"
            " faster than in fp32, and attention falls back to a slow kernel that needs far more. Use --precision fp32."
        )

    splits = {} if use == "ask" else task.splits()
    splits = {name: with_system(rows, config) for name, rows in splits.items()}
    if record:
        splits = as_split(record, task, splits)
    if use != "train":
        splits.pop("train", None)
    elif record:
        splits["train"] = as_left_out(record, splits.get("train", []))

    base = locate(config.model, config.revision)
    if not record or "model" in given:  # a stored run goes on from the weights that it began with
        refuse_adapters(base)
    if not Path(config.model).is_dir():
        config = replace(config, revision=base.name)
    architecture = read_architecture(base)  # a model that is not supported is named before its tokenizer can fail
    dated = replace(config, date=config.date or str(date.today()))
    tokenizer = Tokenizer(base, dated)
    config = dated if "strftime_now" in tokenizer.template_source else config
    setup = Setup(config, task, base, architecture, tokenizer).with_splits(splits)
    if use == "ask":
        return setup

    plain = (example for examples in splits.values() for example in examples if isinstance(example.messages, str))
    marked = (example for example in plain if setup.tokenizer.special_pattern.search(example.text))
    if not config.raw_prompts and (example := next(marked, None)):
        say(f"warning: {example.source} holds special tokens, which are read as ordinary text; see --raw-prompts.")
    with_tools = (example for examples in splits.values() for example in examples if example.tools)
    unshown = (e for e in with_tools if isinstance(e.messages, str) or "tools" not in tokenizer.template_source)
    if example := next(unshown, None):
        say(f"warning: {example.source} has tools, which only a chat shows, and only if its template reads them.")
    require_rows(setup, ["train"] if use == "train" else list(splits), use)
    budget = plan(setup.footprint(), training=use == "train", may_lower=use != "train" or "token_budget" not in given)
    return replace(setup, config=replace(config, token_budget=budget))


def machine_layers(later: Settings) -> Settings:
    """What the machine and the algorithm give, for those that the later layers choose."""
    name = later.get("algorithm", Config.algorithm)
    if name not in ALGORITHMS:
        raise unknown("--algorithm", name, ALGORITHMS)
    device = choose_device(later.get("device"))
    machine: Settings = {"device": str(device), "precision": later.get("precision") or best_precision(device)}
    if device.type != "cpu":
        machine |= {"prompts_per_step": 16, "token_budget": 8192 if device.type == "cuda" else 2048}
    return machine | {"clip_low": ALGORITHMS[name].clip_low, "clip_high": ALGORITHMS[name].clip_high}


def device_for(recorded: str | None) -> str:
    try:
        return str(choose_device(recorded))
    except UserError:
        say(f"the run was on {recorded}, which this machine lacks")
        return str(choose_device(None))


def require_rows(setup: Setup, names: list[str], use: str) -> None:
    if any(setup.splits.get(name) for name in names):
        return
    for example in (example for name in names for example in setup.left_out.get(name, [])):
        raise UserError(f"no row is left to {use} on ({example.source}: {example.left_out})")
    raise UserError(f"there are no rows to {use} on; give --data")
