"""The bookkeeping around the training loop: which step comes next, logging, saving, and whatever ends the run."""

import pickle
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

from torch import Tensor

from .. import distributed
from ..backend.device import joined
from ..backend.files import flush, locked, read_lines
from ..backend.setup import Setup
from ..errors import Diverged, RewardError, UserError, say
from ..evidence.evaluate import Evaluation
from ..evidence.record import Record
from ..optimizer import Optimizer
from ..trainer import Group
from . import checkpoint
from .alerts import briefing
from .log import METRICS, SAMPLES, Line, Log
from .results import export, is_stale, retire_figures
from .resuming import write_record
from .script import Script
from .starting import claim, refuse_used
from .step_lines import metrics_line, sample_lines
from .stopping import Abandoned, Stop, how_to_restart, how_to_resume, is_out_of_memory

SAVE_SECONDS = 600


class Run:
    """A warm start's steps are logged and saved in warm/, and GRPO's in the run's folder. Only rank 0 writes."""

    record: Record

    def __init__(
        self, setup: Setup, optimizer: Optimizer, script: Script, earlier: Record | None, command: Sequence[str]
    ) -> None:
        self.setup, self.optimizer, self.script, self.earlier, self.command = setup, optimizer, script, earlier, command
        self.writes = distributed.rank() == 0
        self.evaluation = Evaluation(setup, setup.config.eval_examples) if setup.config.eval_examples else None
        self.done = self.saved = 0  # the last step that ended, and the last that was saved
        self.updates: int | None = None  # the optimizer's count of updates when step `done` ended
        self.states: list[bytes] = []  # the script's state in each process when step `done` ended
        self.saved_at = time.monotonic()
        self.warm = self.stopped = self.finished = False

    def __enter__(self) -> "Run":
        with ExitStack() as stack:
            stack.enter_context(joined(self.setup.config.device))
            records = []
            if self.writes:
                folder = self.earlier.run if self.earlier else claim(self.setup.config)
                stack.enter_context(locked(folder))
                if not self.earlier:
                    refuse_used(folder)  # another process may have claimed it too, and finished
                records.append(write_record(folder, self.setup, self.script, self.earlier))
                say("\n".join(briefing(self.setup, folder, self.script.optimizer)))
            (self.record,) = distributed.gather(records)
            self.stop = stack.enter_context(Stop())
            self.stack = stack.pop_all()
        return self

    def steps(self, warm: bool = False) -> Iterator[int]:
        """The steps that are left, of GRPO or of the warm start. The caller ends each in `log` or `write`."""
        if self.stopped:
            return
        config, self.warm = self.setup.config, warm
        self.folder, last = (self.record.run / "warm", config.warm_start) if warm else (self.record.run, config.steps)
        self.resume()
        self.tokens = sum(
            line.get("sampled_tokens", 0) for line in islice(read_lines(self.folder / METRICS), self.done)
        )

        def has_steps_left() -> bool:
            return self.done < last and not 0 < config.max_sampled_tokens <= self.tokens

        with ExitStack() as stack:
            self.logs = Log(self.setup, self.folder, self.done, last, warm, stack) if self.writes else None
            while has_steps_left() and not self.stopped:
                self.script.seed_generators((config.seed, self.done + 1, distributed.rank()))
                self.setup.counts.clear()
                self.started, self.setup.task.steps_taken = time.monotonic(), self.done
                self.stop.can_abandon = self.is_between_steps
                yield self.done + 1
                self.stopped = any(distributed.gather([self.stop.requested]))
        self.finished = not warm and not has_steps_left()

    def log(self, step: int, groups: list[Group], advantages: Tensor, metrics: Line) -> None:
        """End a step of GRPO."""
        counts = self.setup.counts
        self.tokens += (tokens := sum(distributed.gather([counts["sampled_tokens"]])))
        metrics |= {"sampled_tokens": tokens, "score_seconds": counts["score_seconds"]}
        metrics["sample_seconds"] = time.monotonic() - self.started - counts["score_seconds"] - metrics["learn_seconds"]
        samples = sample_lines(step, groups, advantages, self.setup)
        self.write(metrics_line(step, groups, metrics | self.step_metrics(), self.setup), samples)

    def step_metrics(self) -> Line:
        learning_rate = float(self.optimizer.inner.param_groups[0]["lr"])
        return {"seconds": time.monotonic() - self.started, "learning_rate": learning_rate}

    def write(self, line: Line, samples: list[Line]) -> None:
        """End a step, with its lines for the logs. Evaluate and save, if either is due."""
        config, self.setup.task.steps_taken = self.setup.config, None
        if self.script.state is not None and not self.warm:  # a copy, since a step that fails will have changed it
            self.states = distributed.gather([self.script.pickled_state()])
        try:
            is_due = not self.warm and config.eval_every and (self.done + 1) % config.eval_every == 0
            if self.writes and self.evaluation and is_due:
                self.stop.can_abandon = lambda: True
                line |= self.evaluation.test_metrics(self.optimizer.model)
        finally:  # the step itself is complete, even if the evaluation is not
            self.stop.can_abandon = None
            self.done, self.updates = self.done + 1, self.optimizer.updates
            if self.logs:
                self.logs.write(line, samples)
        now = time.monotonic()
        if self.writes and config.save_every and self.done % config.save_every == 0:
            self.save()
        elif self.writes and now + (now - self.started) >= self.saved_at + SAVE_SECONDS:  # too late after another step
            try:
                self.save()
            except UserError as error:  # the disk may have room again by the end
                say(f"warning: {error}. The run goes on.")
                self.saved_at = now

    def is_between_steps(self) -> bool:
        """Whether the weights are those of step `done`, and not part of the way to the next."""
        return self.optimizer.updates == self.updates

    def resume(self) -> None:
        self.updates = None  # nothing may be saved until the weights have been read
        self.done = self.saved = checkpoint.last_step(self.folder)
        has_own_optimizer = self.script.optimizer and not self.warm
        if self.done:
            checkpoint.restore(self.folder, self.optimizer.state(moments=not has_own_optimizer))
            self.optimizer.copy_to_model()
            if has_own_optimizer:
                self.optimizer.inner.load_state_dict(checkpoint.read_own(self.folder, self.done)["optimizer"])
            if self.script.state is not None and not self.warm:
                self.states = checkpoint.read_own(self.folder, self.done)["states"]
                self.script.state.clear()
                self.script.state.update(pickle.loads(self.states[distributed.rank()]))
        self.updates, self.saved_at = self.optimizer.updates, time.monotonic()

    def save(self) -> None:
        retire_figures(self.record, self.folder)
        for name in (SAMPLES, METRICS):  # the logs must never end before the checkpoint, even after a power cut
            flush(self.folder / name)
        own: dict[str, Any] = {"states": self.states} if self.states else {}
        if self.script.optimizer and not self.warm:
            own["optimizer"] = self.optimizer.inner.state_dict()
        checkpoint.save(self.folder, self.optimizer.state(moments="optimizer" not in own), self.done, own)
        self.saved, self.saved_at = self.done, time.monotonic()

    def save_and_export(self) -> None:
        """With `--steps 0` the warm model is the run's own, so it is exported there, and not a second time in warm/."""
        if not (self.writes and self.is_between_steps() and (self.done or self.finished)):
            return
        if self.done > self.saved or not (self.folder / checkpoint.STATE).exists():
            self.save()
        elif not self.warm and is_stale(self.record):
            retire_figures(self.record, self.folder)
        if not self.warm or self.setup.config.steps or (self.folder / "model").exists():
            export(self.setup, self.record, self.optimizer.weights, self.folder, self.done)

    def __exit__(self, kind: object, failure: BaseException | None, trace: Any) -> bool:
        self.stop.can_abandon = self.setup.task.steps_taken = None
        traceback.clear_frames(trace)  # they hold the failed step's tensors
        with self.stack:
            if isinstance(failure, UserError) and not isinstance(failure, distributed.FailedElsewhere):
                with suppress(distributed.FailedElsewhere):
                    distributed.gather([distributed.FailedElsewhere(str(failure))])
            self.save_and_export()
            if failure is None or isinstance(failure, UserError):
                with suppress(RuntimeError):  # all wait for the save, since torchrun ends them all once one has left
                    distributed.gather([])
        del self.optimizer
        others_left = self.stop.requested and distributed.count() > 1 and isinstance(failure, RuntimeError)
        if failure and not (isinstance(failure, Abandoned) or others_left):
            self.script.restore_options()
            if self.writes:
                self.explain(failure)
            return False
        if self.writes and not self.finished:
            say(f"stopped. {self.what_is_saved()} To continue: {how_to_resume(self.command, self.record.run)}")
        return True

    def what_is_saved(self) -> str:
        unit = "warm-start step" if self.warm else "step"
        if self.saved:
            return f"The run is saved after {unit} {self.saved}."
        return "The warm start is saved." if checkpoint.last_step(self.record.run / "warm") else f"No {unit} was saved."

    def explain(self, failure: BaseException) -> None:
        """Tell the user what is saved, and how to go on."""
        saved, again = self.what_is_saved(), how_to_resume(self.command, self.record.run)
        if isinstance(failure, Diverged):
            unit, setting = ("warm-start step", "warm_learning_rate") if self.warm else ("step", "learning_rate")
            again = how_to_restart(self.command, self.record.run, setting, getattr(self.setup.config, setting) / 2)
            raise UserError(f"{failure} at {unit} {self.done + 1}. {saved} Start anew: {again}") from failure
        if isinstance(failure, RewardError):
            raise RewardError(f"{failure}\n{saved} Fix the reward, then: {again}") from failure
        if is_out_of_memory(failure):
            raise UserError(f"out of memory. {saved} Lower --token-budget, and: {again}") from failure
        if isinstance(failure, UserError):
            raise UserError(f"{failure}. {saved} To continue: {again}") from failure
        say(f"{saved} To continue: {again}")
