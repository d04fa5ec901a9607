"""Ask a model a question, with the prompt that its task builds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config import Config
from ..cpu import prepacked, with_layers
from ..errors import say
from ..evidence.record import read_record
from ..evidence.retry import RETRIES, checked_answers, vote
from ..task import Answer, Example
from .prepare import prepare
from .results import is_stale
from .resuming import check_base
from .settings import Choices


def load(run: str | Path, **settings: Any) -> "Assistant":
    """A run's trained model, ready to `ask`. `settings`, such as `db` or `device`, replace the run's."""
    return Assistant(Choices(Config(**settings), record=read_record(Path(run))))


class Assistant:
    """The run's model; or with no run, the one that the settings name."""

    def __init__(self, choices: Choices) -> None:
        record = choices.record
        if record and is_stale(record):
            say(f"warning: {record.model} is older than the run's checkpoint; eval.py {record.run} exports that.")
        if record and not record.settings["lora_rank"]:  # only adapters need the base model
            choices = replace(choices, config=replace(choices.config, model=str(record.model)))
        self.setup = setup = prepare(choices, "ask")
        setup.asked("?")  # a mistake in the task's settings shows before the model loads
        if record and record.settings["lora_rank"]:
            check_base(record, setup.base)
            model = setup.load_trained(record.model)
        else:
            model = setup.load(setup.base)
        model = with_layers(model, prepacked)  # once for all questions, since these weights do not change
        self.sampler = setup.sampler(model, 0.0, longest_prompt=setup.config.max_prompt_tokens)

    def ask(self, question: str) -> Answer:
        """The greedy answer if it is usable; else the commonest usable one of eight; else one that is not `ok`."""
        if not question.strip():
            return Answer(None, "the question is empty")
        setup, example = self.setup, self.setup.asked(question.encode(errors="replace").decode())
        if too_long := setup.with_splits({"": [example]}).left_out[""]:
            return Answer(None, too_long[0].left_out)
        (greedy,) = checked_answers(setup, [example], self.draw(example, 0.0, 1))
        if greedy.ok:
            return greedy
        if voted := vote(setup, example, self.draw(example, setup.config.temperature, RETRIES)):
            reasons = [voted[1].reason, f"chosen from {RETRIES} more tries, after the first: {greedy.reason}"]
            return replace(voted[1], reason="; ".join(filter(None, reasons)))
        return greedy.refused(f"none of {1 + RETRIES} tries was usable. The first: {greedy.reason}")

    def draw(self, example: Example, temperature: float, count: int) -> list[list[int]]:
        self.sampler.temperature = temperature
        return self.sampler([self.setup.encode(example)], count, [self.setup.config.seed])[0]
