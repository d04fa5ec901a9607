"""A whole run: everything around the loop of trainer.py."""

import gc
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..backend import processes
from ..backend.adapters import adapted
from ..backend.device import DTYPES
from ..backend.files import read_lines, write_atomically, write_lines
from ..backend.huggingface import load_model
from ..backend.optimizer import Optimizer
from ..backend.setup import Setup
from ..config import Config, read_settings, rows_folder
from ..errors import RewardError, UserError, read_json, say
from ..evidence.audit import audit
from ..evidence.evaluate import Evaluation
from ..evidence.report import write_report
from ..evidence.tables import as_text
from ..grpo import ALGORITHMS, Advantages, PolicyLoss
from ..task import Task
from ..task.loader import showing
from ..trainer import Trainer
from . import checkpoint
from .alerts import NOT_GENERALISING, clip_alerts, power, reward_rose
from .card import write_card
from .collecting import Collect, resampled_groups
from .folder import claim, locked, record, refuse_used
from .prepare import on_this_machine, planned, prepare, ranked, task_and_splits
from .stepping import run_steps
from .warm import answered, hand_over, warm_trainer

QUICK_AUDIT_ROWS, QUICK_AUDIT_SECONDS = 32, 10


def train(
    config: Config,
    task: Task | None = None,
    *,
    advantages: Advantages | None = None,
    loss: PolicyLoss | None = None,
    collect: Collect | None = None,
    resume: bool = False,
    command: Sequence[str] = (),
) -> Path:
    """Train, evaluate, and return the run's folder.

    `task` stands in for `config.task`. `advantages` and `loss` replace those of the algorithm: grpo.py has their forms.
    `collect` replaces `sample_and_score` of trainer.py. With `resume`, continue the run in `config.out`.
    `command` is the command line, less its flags, that the user is told to resume with.
    """
    began: dict[str, Any] = {}
    if config.out and not resume:
        refuse_used(Path(config.out))
    elif config.out:  # a run keeps the recipe that it began with
        began = {"lora_rank": 0} | read_settings(Path(config.out, "config.yaml"))
        config = config.filled({key: value for key, value in began.items() if key not in checkpoint.FREE})
        config = on_this_machine(config, Path(str(config.out)))
    elif resume:
        raise UserError("resuming needs `out`, the folder of the run")
    with ExitStack() as stack:
        if resume and os.environ.get("RANK", "0") == "0":
            stack.enter_context(locked(Path(str(config.out))))
        task, splits = task_and_splits(config, task)
        if resume:
            splits = checkpoint.as_begun(Path(str(config.out)), splits)
        setup = replace(prepare(ranked(config, task), task, splits), command=command)
        if not setup.splits.get("train"):
            causes = [f"{e.source}: {e.left_out}" for e in setup.left_out.get("train", [])]
            raise UserError(f"no row is left to train on ({causes[0]})" if causes else "there is no --data to train on")
        estimate = planned(setup, config.token_budget in (None, began.get("token_budget")), training=True)
        given = {"advantages": advantages, "loss": loss, "collect": collect}
        stack.enter_context(showing(setup.task, setup.config))
        return train_and_evaluate(setup, {name: f for name, f in given.items() if f}, resume, stack, estimate)


def train_and_evaluate(setup: Setup, functions: dict[str, Any], resume: bool, stack: ExitStack, estimate: str) -> Path:
    config = setup.config
    done = checkpoint.saved_step(Path(str(config.out)), setup, list(functions)) if resume else 0
    evaluation = Evaluation(setup, config.eval_examples) if config.eval_examples else None
    warm_examples = answered(setup) if config.warm_start else []

    with processes.joined(torch.device(config.device)):
        leader = processes.rank() == 0
        if config.prompts_per_step < processes.count():
            raise UserError(f"--prompts-per-step must be at least {processes.count()}, one for each process")
        if leader:
            say(f"{config.model} {estimate}")
        trainer = build_trainer(setup, **functions)
        opened = [open_folder(setup, trainer.optimizer, resume, list(functions), stack)] if leader else []
        (folder,) = processes.gather(opened)
        finished = not warm_examples or run_warm_start(warm_trainer(trainer, setup, warm_examples), setup, folder)
        if finished:
            if warm_examples:
                hand_over(trainer)
            if done:
                checkpoint.restore(folder, trainer.optimizer)
            finished = run_steps(trainer, setup, folder, done, evaluation)
    if not leader:
        return folder

    if finished and (folder / "eval.json").exists():  # new steps would have set it aside
        say(f"the run had already finished, and keeps its figures; eval.py {folder} evaluates it again")
        print(as_text({folder.name: read_json(folder / "eval.json")}))
    elif finished and evaluation:
        del trainer  # evaluation reads model/ back, and can use the optimiser's memory
        gc.collect()
        results = evaluation.run(folder, folder / "model")
        print(as_text({folder.name: results}))
        write_card(setup, folder)
        change = results["splits"].get("test", {}).get("change")
        if change and change["difference"] <= 0 and reward_rose(list(read_lines(folder / "metrics.jsonl"))):
            say(f"warning: {NOT_GENERALISING}.")
    say(f"model: {folder / 'model'}\nreport: {write_report([folder], folder / 'report.html')}")
    return folder


def build_trainer(
    setup: Setup, advantages: Advantages | None = None, loss: PolicyLoss | None = None, collect: Collect | None = None
) -> Trainer:
    c, usual = setup.config, ALGORITHMS[setup.config.algorithm]
    algorithm = replace(usual, advantages=advantages or usual.advantages, policy_loss=loss or usual.policy_loss)
    algorithm = replace(algorithm, clip_low=c.clip_low, clip_high=c.clip_high)
    reference = setup.load_base() if c.beta or c.lora_rank else None
    policy = adapted(reference, c.lora_rank, c.seed) if reference and c.lora_rank else load_model(setup.base, c.device)
    optimizer = Optimizer(policy, c)
    policy.to(DTYPES[c.precision])
    if reference and c.lora_rank and c.warm_start:  # it will hold the warm adapters
        reference = adapted(reference, c.lora_rank).to(DTYPES[c.precision]).requires_grad_(False)
    reference = reference if c.beta else None
    sampler = setup.sampler(policy, c.temperature, setup.longest_prompt, c.compile)
    examples, groups = setup.splits["train"], partial(resampled_groups, collect, setup)
    return Trainer(c, algorithm, examples, setup.encode, setup.score, policy, reference, sampler, optimizer, groups)


def open_folder(
    setup: Setup, optimizer: Optimizer, resume: bool, functions: Sequence[str] = (), stack: ExitStack | None = None
) -> Path:
    """Make the run's folder ready, and say what is about to happen. `stack` holds a new folder's lock."""
    config = setup.config
    checkpoint.check_space(Path(config.out or "runs"), optimizer, config)
    folder = Path(str(config.out)) if resume else claim(config)
    if stack and not resume:
        stack.enter_context(locked(folder))
        refuse_used(folder)  # another process may have claimed it too, and finished
    if resume and not any(checkpoint.last_step(stage) for stage in (folder, folder / "warm")):
        say(f"warning: {folder} has no saved step, so the run starts over.")
    for key in ("data", "eval_data"):  # rows that were given from Python stay with the run
        if (path := getattr(config, key)) and Path(path).is_relative_to(rows_folder().name):
            setattr(config, key, str(shutil.copyfile(path, folder.resolve() / Path(path).name)))
    write_atomically(folder / "config.yaml", record(config))
    checkpoint.record_inputs(folder, setup, functions)
    left_out = [(name, example) for name, examples in setup.left_out.items() for example in examples]
    write_lines(folder / "left_out.jsonl", ({"split": n, "source": e.source, "why": e.left_out} for n, e in left_out))

    trained = f"adapters of rank {config.lora_rank}" if config.lora_rank else "all weights"
    shape = f"{config.steps} steps of {config.prompts_per_step} prompts x {config.rollouts_per_prompt} rollouts"
    say(f"on {config.device} in {config.precision}: {config.algorithm} on {trained}, {shape}")
    for name, examples in setup.splits.items():
        causes = "".join(f", {count} left out because {cause}" for cause, count in setup.causes(name).items())
        say(f"{name}: {len(examples)} rows{causes}")
    if long := next((example for _, example in left_out if "too long" in example.left_out), None):
        say(f"{long.source}: {long.left_out}.")
    if config.eval_examples:
        say(power(min(config.eval_examples, len(setup.splits.get("test", [])))))
    say(f"writing to {folder}")
    for message in clip_alerts(config):
        say(f"warning: {message}.")
    if setup.task.probes(setup.splits["train"][0]).right is not None:
        try:
            if (result := audit(setup.task, setup.splits["train"], QUICK_AUDIT_ROWS, QUICK_AUDIT_SECONDS)).failures:
                say(f"warning: the audit {result.verdict()}")
        except TimeoutError:
            say(f"the audit would take over {QUICK_AUDIT_SECONDS} s, so it is left out; eval.py --audit runs it")
        except RewardError as error:
            say(f"warning: in the audit, {error}")
    return folder


def run_warm_start(trainer: Trainer, setup: Setup, run: Path) -> bool:
    """Take whichever supervised steps are left. They have their own logs, checkpoint and model, in warm/."""
    folder, config = run / "warm", trainer.config
    if done := checkpoint.last_step(folder):
        checkpoint.restore(folder, trainer.optimizer)
    if processes.rank() == 0:
        folder.mkdir(exist_ok=True)
        say(f"warm start: {config.steps} steps of {config.prompts_per_step} of {len(trainer.examples)} right answers")
    return run_steps(trainer, replace(setup, config=replace(config, trackers=[])), folder, done, None, run)
