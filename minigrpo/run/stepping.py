"""The one loop of both stages, the warm start and GRPO: take a step, log it, and save, whatever ends the run."""

import pickle
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from ..backend import processes
from ..backend.files import append_lines, flush, read_lines
from ..backend.optimizer import Optimizer
from ..backend.serving import serving_files
from ..backend.setup import Setup
from ..errors import Diverged, RewardError, UserError, is_out_of_memory, say
from ..evidence.record import Record
from . import checkpoint, log
from .card import write_card
from .exporting import export, is_stale, retire_figures
from .log import Entry, Line
from .script import Script
from .stopping import Abandoned, Stop, how_to_restart, how_to_resume, stop_requests

SAVE_SECONDS = 600


@dataclass(frozen=True)
class Stage:
    unit: str  # what a message calls one of its steps
    folder: Path  # of its logs, its checkpoint and its model
    length: int
    steps: Callable[[int], Iterator[Entry]]  # takes them, from this one on. It may end before `length`
    rate_setting: str
    shown: Sequence[str]  # the metrics beside its progress bar
    trackers: Sequence[str] = ()
    script: Script = field(default_factory=Script)
    held_out: Callable[[int], Line] = lambda step: {}  # measures to add to this step's metrics
    alerts: Callable[[list[Line]], Iterable[str]] = lambda history: ()


class Loop:
    """Takes the steps that a stage has left. Only the leading process writes."""

    def __init__(self, stage: Stage, setup: Setup, optimizer: Optimizer, record: Record) -> None:
        self.stage, self.setup, self.optimizer, self.record = stage, setup, optimizer, record
        self.done = self.saved = checkpoint.last_step(stage.folder)
        self.last = stage.length
        self.states: list[bytes] = []  # of the script, in each process, when step `done` ended
        if self.done:
            self.restore()
        self.unsaved = stage.script.unsaved()
        self.updates = optimizer.updates  # when step `done` ended
        self.saved_at = time.monotonic()
        self.warned: set[str] = set()

    def restore(self) -> None:
        folder, script = self.stage.folder, self.stage.script
        checkpoint.restore(folder, self.optimizer.state(moments=not script.optimizer), self.record.stand_ins)
        self.optimizer.publish()
        if script.optimizer:
            self.optimizer.rule.load_state_dict(checkpoint.read_own(folder, self.done)["optimizer"])
        if script.state is not None:
            self.states = checkpoint.read_own(folder, self.done)["states"]
            script.state.clear()
            script.state.update(pickle.loads(self.states[processes.rank()]))

    def run(self, command: Sequence[str]) -> bool:
        """False if a signal ended the run early. `command` is what the user is told to go on with."""
        failure: BaseException | None = None
        with stop_requests() as stop:
            try:
                with ExitStack() as stack:
                    self.take_steps(stop, self.open_logs(stack) if processes.leads() else None)
            except BaseException as error:
                failure = error
                traceback.clear_frames(error.__traceback__)  # they hold the failed step's tensors
            has_result = self.done or not self.stage.length  # `--steps 0` still exports the warm model
            if processes.leads() and has_result and self.is_whole():
                self.save_and_export()
            stopped = stopped_anywhere(stop, failure)
        others_left = stopped and processes.count() > 1 and isinstance(failure, RuntimeError)
        if failure and not (isinstance(failure, Abandoned) or others_left):
            self.fail(failure, command)
        # A signal in the last warm step must not begin GRPO. One in GRPO's last step has nothing left to stop.
        is_last_stage = self.stage.folder == self.record.run
        finished = not failure and self.done == self.last and (is_last_stage or not stopped)
        if processes.leads() and not finished:
            say(f"stopped. {self.what_is_saved()} To continue: {how_to_resume(command, self.record.run)}")
        return finished

    def take_steps(self, stop: Stop, write: Callable[[Entry], None] | None) -> None:
        steps = self.stage.steps(self.done + 1)
        failure: BaseException | None = None
        for step in range(self.done + 1, self.stage.length + 1):
            started = time.monotonic()
            with stop.abandonable(self.is_whole):
                entry = next(steps, None)
            if entry is None:
                self.last = self.done
                break
            if self.stage.script.state is not None:  # a copy, since a step that fails will have changed it
                self.states = processes.gather([self.stage.script.pickled_state()])
            try:
                with stop.abandonable(lambda: True):
                    entry.metrics.update(self.stage.held_out(step) if write else {})
            except (Exception, Abandoned) as error:  # the step itself is whole, and the others wait for the leader
                failure = error
            self.done, self.updates = step, self.optimizer.updates
            if write:
                write(entry)
                self.save_if_due(time.monotonic() - started)
            if any(processes.gather([stop.is_set() or failure is not None])):
                break
        if failure:
            raise failure

    def open_logs(self, stack: ExitStack) -> Callable[[Entry], None]:
        """A function that logs and shows a step. `stack` closes the bar and the trackers."""
        stage, folder = self.stage, self.stage.folder
        folder.mkdir(exist_ok=True)
        log.rewind(folder, self.done)
        history = list(read_lines(folder / log.METRICS))
        trackers = [log.open_tracker(name, folder, self.setup.config, self.done, stack) for name in stage.trackers]
        bar = stack.enter_context(tqdm(total=stage.length, initial=self.done, unit="step", smoothing=0.1))

        def write(entry: Entry) -> None:
            append_lines(folder / log.SAMPLES, entry.samples)
            append_lines(folder / log.METRICS, [entry.metrics])
            history.append(line := entry.metrics)
            for track in trackers:
                track(line)
            bar.set_postfix({name: line[name] for name in stage.shown if name in line}, refresh=False)
            bar.update()
            for message in stage.alerts(history):
                self.warn(message)

        return write

    def warn(self, message: str, detail: str = "") -> None:
        if message not in self.warned:
            self.warned.add(message)
            say(f"warning: {message}{detail}.")

    def is_whole(self) -> bool:
        """Whether the weights are those of step `done`, and not part way to the next."""
        return self.optimizer.updates == self.updates

    def save(self) -> None:
        retire_figures(self.stage.folder)
        for name in (log.SAMPLES, log.METRICS):  # they must never end before the checkpoint, whatever cuts the power
            flush(self.stage.folder / name)
        own: dict[str, Any] = {"states": self.states} if self.states else {}
        if self.stage.script.optimizer:
            own["optimizer"] = self.optimizer.rule.state_dict()
        checkpoint.save(self.stage.folder, self.optimizer.state(moments="optimizer" not in own), self.done, own)
        self.saved, self.saved_at = self.done, time.monotonic()
        for name, _ in sorted(self.stage.script.unsaved().items() - self.unsaved.items()):
            self.warn(f"`{name}` changes as the run goes, and a resume would lose that. Keep it in `state=`")

    def save_if_due(self, step_seconds: float) -> None:
        """Unasked, save if one more step would leave too long a gap, and there would still be room for the last."""
        every = self.setup.config.save_every
        if every and self.done % every == 0:
            self.save()
        elif time.monotonic() + step_seconds >= self.saved_at + SAVE_SECONDS:
            try:
                checkpoint.check_space(self.stage.folder, self.setup, on_the_way=True)
                self.save()
            except UserError as error:
                self.warn("the run goes on, but cannot be saved on the way", f": {error}")

    def save_and_export(self) -> None:
        folder = self.stage.folder
        if self.done > self.saved or not (folder / checkpoint.STATE).exists():
            self.save()
        elif folder == self.record.run and is_stale(self.record):
            retire_figures(folder)
        # With no steps to follow, the warm model is the run's own, and a second copy is not begun.
        if folder == self.record.run or self.setup.config.steps or (folder / "model").exists():
            export(self.setup, self.optimizer.weights, folder, self.done, serving_files(self.setup))
            write_card(self.setup, folder)

    def what_is_saved(self) -> str:
        unit = self.stage.unit
        if self.saved:
            return f"The run is saved after {unit} {self.saved}."
        return "The warm start is saved." if checkpoint.last_step(self.record.run / "warm") else f"No {unit} was saved."

    def fail(self, failure: BaseException, command: Sequence[str]) -> NoReturn:
        """Raise what ended the run, with what is saved and how to go on."""
        stage, saved, again = self.stage, self.what_is_saved(), how_to_resume(command, self.record.run)
        if isinstance(failure, Diverged):
            rate = getattr(self.setup.config, stage.rate_setting) / 2
            again = how_to_restart(command, self.record.run, stage.rate_setting, rate)
            raise UserError(f"{failure} at {stage.unit} {self.done + 1}. {saved} Start anew: {again}") from failure
        if isinstance(failure, RewardError):
            raise RewardError(f"{failure}\n{saved} Fix the reward, then: {again}") from failure
        if is_out_of_memory(failure):
            raise UserError(f"out of memory. {saved} Lower --token-budget, and: {again}") from failure
        if isinstance(failure, UserError):
            raise UserError(f"{failure}. {saved} To continue: {again}") from failure
        say(f"{saved} To continue: {again}")
        raise failure


def stopped_anywhere(stop: Stop, failure: BaseException | None) -> bool:
    """Whether any process had a signal. Asking keeps them all until the leader has saved, or torchrun would end it."""
    if failure is None or isinstance(failure, UserError):  # any other failure may be one process's alone
        with suppress(RuntimeError):  # the others have abandoned a step, and left
            return any(processes.gather([stop.is_set()]))
    return stop.is_set()
