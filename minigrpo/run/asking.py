"""Ask a model a question, with the prompt that its task builds."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backend.device import prepacked
from ..backend.fast_sampler import RememberingSampler
from ..config import Config, read_settings
from ..errors import UserError
from ..evidence.retry import RETRIES, checked_answers, vote
from ..task import Answer, Example, load_task
from ..task.loader import showing, with_system
from .checkpoint import check_base
from .paths import relocated
from .prepare import defaults, on_this_machine, prepare, ranked


def load(run: str | Path, **settings: Any) -> "Assistant":
    """A run's trained model, ready to `ask`. `settings`, such as `db` or `device`, replace the run's."""
    run = Path(run)
    if not (run / "config.yaml").is_file():
        raise UserError(f"{run} is not a run folder: it has no config.yaml")
    return Assistant(replace(relocated(Config(**read_settings(run / "config.yaml")), run), **settings), run)


class Assistant:
    """The `run`'s model; or with no run, `config.model`."""

    def __init__(self, config: Config, run: Path | None = None) -> None:
        if run and not (run / "model").is_dir():
            raise UserError(f"{run} has no model/ yet; finish it with --resume {run}")
        config = on_this_machine(config, run) if run else config
        if run and not config.lora_rank:  # only adapters need the base model
            config = replace(config, model=str(run / "model"))
        task = load_task(config, lambda kind: defaults(ranked(config, kind), kind))
        self.setup = setup = prepare(ranked(config, task), task, {})
        blank = self.example("?")  # a mistake in the task's settings shows before the model loads
        if run and config.lora_rank:
            check_base(run, setup.base)
        model = setup.load_trained(run / "model") if run else setup.load(setup.base)
        self.packed = ExitStack()  # never closed: these weights do not change
        self.packed.enter_context(prepacked(model))
        self.sampler = RememberingSampler.like(setup.sampler(model, 0.0, setup.config.max_prompt_tokens))
        if not self.too_long(blank):  # computes what every prompt begins with, such as the schema
            self.sampler.remember(setup.encode(blank))

    def example(self, question: str) -> Example:
        with showing(self.setup.task, self.setup.config):
            return with_system([self.setup.task.asked(question)], self.setup.config)[0]

    def too_long(self, example: Example) -> str:
        return "".join(e.left_out for e in self.setup.with_splits({"": [example]}).left_out[""])

    def ask(self, question: str) -> Answer:
        """The greedy answer if it is usable; else the commonest usable one of eight; else one that is not `ok`."""
        if not question.strip():
            return Answer(None, "the question is empty")
        setup, example = self.setup, self.example(question.encode(errors="replace").decode())
        if problem := self.too_long(example):
            return Answer(None, problem)
        with showing(setup.task, setup.config):
            (greedy,) = checked_answers(setup, [example], self.draw(example, 0.0, 1))
            if greedy.ok:
                return greedy
            if voted := vote(setup, example, self.draw(example, setup.config.temperature, RETRIES)):
                return replace(voted[1], reason=f"chosen from {RETRIES} more tries, after the first: {greedy.reason}")
        return greedy.refused(f"none of {1 + RETRIES} tries was usable. The first: {greedy.reason}")

    def draw(self, example: Example, temperature: float, count: int) -> list[list[int]]:
        self.sampler.temperature = temperature
        return self.sampler([self.setup.encode(example)], count, [self.setup.config.seed])[0]
