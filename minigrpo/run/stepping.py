"""Takes a trainer's steps, and saves them: on the way, at the end, and whatever else ends the run."""

import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from ..backend import processes
from ..backend.adapters import save_adapters, save_merged
from ..backend.allocator import own_heap
from ..backend.huggingface import save_model
from ..backend.optimizer import Optimizer
from ..backend.setup import Setup
from ..errors import RewardError, UserError, is_out_of_memory, say
from ..evidence.evaluate import Evaluation, set_aside
from ..trainer import Step, Trainer
from . import checkpoint
from .card import write_card
from .log import Log
from .stopping import Abandoned, Stop, how_to_resume, stop_requests

SAVE_SECONDS = 600


@dataclass
class Progress:
    """How far a run has got, and how much of that is on the disk."""

    folder: Path
    optimizer: Optimizer
    done: int
    saved: int
    updates: int  # the optimiser's count when step `done` ended
    saved_at: float = field(default_factory=time.monotonic)
    warned: bool = False

    def is_whole(self) -> bool:
        """Whether the weights are those of step `done`, and not part way to the next."""
        return self.optimizer.updates == self.updates

    def save(self) -> None:
        set_aside(self.folder)  # its figures are for earlier weights
        checkpoint.save(self.folder, self.optimizer, self.done)
        self.saved, self.saved_at = self.done, time.monotonic()

    def save_if_due(self, step_seconds: float) -> None:
        """Save if one more step would leave too long a gap, and the disk would still have room for the last save."""
        if time.monotonic() + step_seconds < self.saved_at + SAVE_SECONDS:
            return
        try:
            checkpoint.check_space(self.folder, self.optimizer, self.optimizer.config, on_the_way=True)
            self.save()
        except UserError as error:
            if not self.warned:
                say(f"warning: the run goes on, but cannot be saved on the way: {error}.")
            self.warned = True


def run_steps(
    trainer: Trainer, setup: Setup, folder: Path, done: int, evaluation: Evaluation | None, run: Path | None = None
) -> bool:
    """Take the steps after `done`, then save. False if a signal ended the run early. Only the leader writes."""
    config, leader = setup.config, processes.rank() == 0
    progress = Progress(folder, trainer.optimizer, done, done, trainer.optimizer.updates)
    failure: BaseException | None = None
    with stop_requests() as stop:
        try:
            with ExitStack() as stack:
                take_steps(trainer, progress, Log(folder, setup, done, stack) if leader else None, evaluation, stop)
        except BaseException as error:
            failure = error
            traceback.clear_frames(error.__traceback__)  # they hold the failed step's tensors
        if leader and progress.is_whole():
            if progress.done > progress.saved or not (config.steps or (folder / "model").exists()):
                progress.save()
            if progress.done or not config.steps:
                export(trainer.optimizer, setup, folder)
        stopped = stop.is_set()
        # Nobody leaves before the leader has saved: torchrun would end it. Any other failure may be one process's.
        if failure is None or isinstance(failure, UserError):
            with suppress(RuntimeError):  # the others have abandoned a step, and left
                stopped = any(processes.gather([stopped]))
    again, step = how_to_resume(setup.command, run or folder), f"{'warm-start ' * bool(run)}step {progress.saved}"
    others_left = stopped and processes.count() > 1 and isinstance(failure, RuntimeError)
    if failure and not (isinstance(failure, Abandoned) or others_left):
        fail(failure, f"The run is saved after {step}." if progress.saved else "No step was saved.", again)
    finished = not failure and progress.done == config.steps and not (run and stopped)  # GRPO follows a warm start
    if leader and not finished:
        say(f"stopped and saved after {step}. To continue: {again}")
    return finished


def take_steps(
    trainer: Trainer, progress: Progress, log: Log | None, evaluation: Evaluation | None, stop: Stop
) -> None:
    config, failure = trainer.config, None
    steps = trainer.steps(first=progress.done + 1)
    while True:
        started = time.monotonic()
        with stop.abandonable(progress.is_whole):
            step: Step | None = next(steps, None)
        if step is None:
            return
        held_out = {}
        if log and evaluation and config.eval_every and step.number % config.eval_every == 0:
            try:
                with stop.abandonable(lambda: True):
                    held_out = evaluation.glance(trainer.policy)
            except (Exception, Abandoned) as error:  # the step itself is whole, and the others wait for the leader
                failure = error
        try:
            if log:
                log.record(step, held_out)
        finally:
            progress.done, progress.updates = step.number, progress.optimizer.updates
        if log and config.save_every and step.number % config.save_every == 0:
            progress.save()
        elif log:
            progress.save_if_due(time.monotonic() - started)
        if any(processes.gather([stop.is_set() or failure is not None])):
            break
    if failure:
        raise failure


def fail(failure: BaseException, saved: str, again: str) -> NoReturn:
    """Raise what ended the run, with what is saved and how to go on."""
    if isinstance(failure, RewardError):
        raise RewardError(f"{failure}\n{saved} Fix the reward, then: {again}") from failure
    if is_out_of_memory(failure):
        raise UserError(f"out of memory. {saved} Lower --token-budget, and: {again}") from failure
    if isinstance(failure, UserError):
        raise UserError(f"{failure}. {saved} To continue: {again}") from failure
    say(f"{saved} To continue: {again}")
    raise failure


def export(optimizer: Optimizer, setup: Setup, folder: Path) -> None:
    config = setup.config
    if config.lora_rank:
        save_adapters(optimizer.weights, setup.base, folder / "adapter", config.model, config.revision)
    with own_heap(optimizer.model.device):
        (save_merged if config.lora_rank else save_model)(optimizer.weights, setup.base, folder / "model")
    write_card(setup, folder)
