"""A whole run, from top to bottom: prepare, open the folder, warm start, GRPO, evaluate."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from ..backend import processes
from ..backend.files import digest, read_lines
from ..backend.optimizer import Rule
from ..backend.setup import Setup
from ..config import Config
from ..errors import UserError, read_json, say
from ..evidence.evaluate import Evaluation
from ..evidence.record import Record, read_record
from ..evidence.report import write_report
from ..evidence.tables import as_text
from ..grpo import Advantages, PolicyLoss
from ..task import Task
from .alerts import NOT_GENERALISING, briefing, reward_rose
from .card import update_figures
from .checkpoint import check_space, check_whole, last_step, own_file, read_own
from .collecting import Collect
from .folder import claim, locked, refuse_used
from .grpo_stage import build_trainer, grpo_stage, usual_rule, warm_reference
from .log import METRICS, tracker_library
from .prepare import prepare
from .resuming import check_resume, write_record
from .script import Script
from .settings import Choices
from .stepping import Loop
from .trust import remember
from .warm import answered, warm_stage


def train(
    config: Config,
    task: Task | None = None,
    *,
    advantages: Advantages | None = None,
    loss: PolicyLoss | None = None,
    collect: Collect | None = None,
    optimizer: Rule | None = None,
    state: dict[Any, Any] | None = None,
    options: dict[str, Any] | None = None,
    resume: bool = False,
    trust_state: bool = False,
    file: Path | None = None,
    command: Sequence[str] = (),
) -> Path:
    """Train, evaluate, and return the run's folder.

    `task` stands in for `config.task`. The next six are the fields of `Script`, which says what each replaces.
    With `resume`, continue the run in `config.out`; `trust_state` lets it unpickle a `state` that someone else saved.
    `file` is a YAML file of settings, which `config` beats. `command` is what the user is told to resume with.
    """
    if resume and not config.out:
        raise UserError("resuming needs `out`, the folder of the run")
    script = Script(advantages, loss, collect, optimizer, state, options or {})
    script.check()
    earlier = read_record(Path(str(config.out))) if resume else None
    with ExitStack() as stack:
        stack.callback(script.options.update, dict(script.options))  # the next run has the same defaults
        if earlier and processes.leads():
            stack.enter_context(locked(earlier.run))
        setup = prepare(Choices(config, file, earlier), "train", task, script.defaults())
        config = setup.config
        script.take_options(config)
        check_start(setup, earlier, script, trust_state)
        evaluation = Evaluation(setup, config.eval_examples) if config.eval_examples else None
        warm_examples = answered(setup) if config.warm_start else []

        with processes.joined(torch.device(config.device)):
            if config.prompts_per_step < processes.count():
                raise UserError(f"--prompts-per-step must be at least {processes.count()}, one for each process")
            trainer = build_trainer(setup, script)
            opened = [open_folder(setup, earlier, script, stack)] if processes.leads() else []
            (record,) = processes.gather(opened)  # the leader tells the others
            finished = True
            if config.warm_start:
                trainer.optimizer.begin(usual_rule(setup), config.warm_learning_rate)
                stage = warm_stage(setup, trainer.optimizer, warm_examples, record.run)
                finished = Loop(stage, setup, trainer.optimizer, record).run(command)
                trainer.optimizer.begin(script.optimizer or usual_rule(setup), config.learning_rate)
                trainer.load_reference = cache(partial(warm_reference, trainer.load_reference, setup, record))
            if finished:
                stage = grpo_stage(setup, trainer, script, evaluation, record.run)
                finished = Loop(stage, setup, trainer.optimizer, record).run(command)
        del trainer, stage  # evaluation reads model/ back, and can use their memory
        gc.collect()
        if processes.leads():
            conclude(setup, record, evaluation if finished else None)
    return record.run


def check_start(setup: Setup, earlier: Record | None, script: Script, trust_state: bool) -> None:
    """All that can be refused before the model loads."""
    config = setup.config
    if not config.steps and not config.warm_start:
        raise UserError("--steps must be at least 1, unless there is a --warm-start")
    if config.update_rule == "whitened" and not config.lora_rank:
        raise UserError("--update-rule whitened is for adapters; add --lora-rank 32")
    if config.minibatches > config.prompts_per_step and not script.collect:
        raise UserError(f"--minibatches {config.minibatches} needs as many groups; raise --prompts-per-step")
    for name in config.trackers:
        tracker_library(name)
    if earlier:
        check_resume(earlier, setup, script)
        for folder in (earlier.run / "warm", earlier.run):
            check_whole(folder)
        if (step := last_step(earlier.run)) > config.steps:
            raise UserError(f"--steps {config.steps} is fewer than the {step} that {earlier.run} has taken")
        if step and (script.optimizer or script.state is not None):
            if trust_state:
                remember(digest(own_file(earlier.run, step)))
            read_own(earlier.run, step)  # refuses a pickle that is not trusted
    elif config.out:
        refuse_used(Path(config.out))
    if processes.leads():
        check_space(Path(config.out or "runs"), setup, on_the_way=False)


def open_folder(setup: Setup, earlier: Record | None, script: Script, stack: ExitStack) -> Record:
    """Write the run's record, and say what is about to happen. `stack` holds a new folder's lock."""
    run = earlier.run if earlier else claim(setup.config)
    if not earlier:
        stack.enter_context(locked(run))
        refuse_used(run)  # another process may have claimed it too, and finished
    elif not last_step(run) and not last_step(run / "warm"):
        say(f"warning: {run} has no saved step, so the run starts over.")
    elif earlier.processes not in (0, processes.count()):
        say(
            f"warning: the number of processes was {earlier.processes}, and is now {processes.count()}. The prompts and"
            " the loss stay the same, but other completions are drawn than an unbroken run would have had."
        )
    record = write_record(run, setup, script, earlier)
    for message in briefing(setup, run):
        say(message)
    return record


def conclude(setup: Setup, record: Record, evaluation: Evaluation | None) -> None:
    run = record.run
    if evaluation and (run / "eval.json").exists():  # new steps would have set it aside
        say(f"the run had already finished, and keeps its figures; eval.py {run} evaluates it again")
        print(as_text(read_json(run / "eval.json")))
    elif evaluation:
        results = evaluation.run(run, record)
        print(as_text(results))
        update_figures(run)
        change = results["splits"].get("test", {}).get("change")
        if change and change["difference"] <= 0 and reward_rose(list(read_lines(run / METRICS))):
            say(f"warning: {NOT_GENERALISING}.")
    say(f"model: {run / 'model'}\nreport: {write_report([run], run / 'report.html')}")
