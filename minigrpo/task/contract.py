"""What a task is: it gives examples, and scores completions of them."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config import Config, with_defaults
from ..errors import UserError, say
from . import chats
from .data import Row, read_rows
from .holdout import hold_out, marks, warn_of_copies

Prompt = list[dict[str, str]] | str  # chat messages, or plain text that gets no template


@dataclass(frozen=True)
class Example:
    messages: Prompt
    row: Any = field(default_factory=dict)  # whatever `score` needs; from a data file, a `Row`
    left_out: str = ""  # why it cannot teach, as "cause" or "cause: detail"; such examples are counted and listed
    topic: str = ""  # examples of one topic, such as a database, have prompts that begin alike
    tools: list[dict[str, Any]] | None = None  # for the chat template

    @property
    def source(self) -> str:
        """How a message names this example."""
        return getattr(self.row, "source", "") or f"the row {str(self.row or self.messages)[:120]}"

    @property
    def text(self) -> str:
        if isinstance(self.messages, str):
            return self.messages
        return "\n\n".join(message.get("content") or "" for message in self.messages)


@dataclass(frozen=True)
class Score:
    reward: float | None  # None is "does not apply"
    verdict: str = ""  # accuracy is the share that is "correct"
    reason: str = ""
    metrics: dict[str, float] = field(default_factory=dict)  # each is averaged over the scores that have it
    answer: str = ""  # the completion in a standard form, for counting equal answers
    graded: bool = True  # False where the row has no right answer, so that accuracy leaves it out
    extra: dict[str, Any] = field(default_factory=dict)  # more for this completion's line of samples.jsonl

    @property
    def right(self) -> bool:
        return self.graded and self.verdict == "correct"


@dataclass(frozen=True)
class Probes:
    """Answers to one example, with which the audit tests the reward."""

    right: str | None = None
    near_misses: Sequence[str] = ()  # well formed, with one mistake of content
    cheats: Sequence[str] = ()  # answers that ignore the question


@dataclass(frozen=True)
class Answer:
    """What a question gets. With no usable `answer` it is not `ok`, and the `reason` says why."""

    answer: str | None
    reason: str = ""
    columns: list[str] | None = None  # where the answer is a query, its result
    rows: list[tuple[Any, ...]] | None = None
    value: Any = None  # where the answer is JSON, what it spells

    @property
    def ok(self) -> bool:
        return self.answer is not None

    def refused(self, reason: str) -> "Answer":
        return Answer(None, reason) if self.rows is None else Answer(None, reason, [], [])

    @property
    def result(self) -> object:
        """Equal for answers that say the same."""
        if self.value is not None:
            return json.dumps(self.value, sort_keys=True)
        return self.answer if self.rows is None else frozenset(Counter(self.rows).items())


class Completion(str):
    """A completion's text, which also carries the ids that were sampled."""

    ids: Sequence[int] = ()


class Task:
    """Write `score`, and either `splits` (to bring your own examples) or `examples` (to read them from --data)."""

    recipe: Mapping[str, Any] = {}  # its defaults for any settings
    option_fields: type | None = None  # the dataclass that it gives to `read_options`; a run records every field
    learning_rate: float | None = None  # for training all weights, which it then does unless `recipe` names a rank
    fp32_learning_rate: float | None = None  # if another suits fp32 passes, which feel small updates sooner
    cpu_prompts_per_step = 4
    max_new_tokens = 128
    answer_opening = ""  # every completion begins with this, and the model goes on from it
    stop_text = ""  # a completion ends once the model has written this
    text_columns: Sequence[str] = ("prompt",)  # a data file must have one of these
    other_columns: Sequence[str] = ()
    answer_columns: Sequence[str] = ()  # rows that share one of these, such as a reference query, are held out together
    holdout_column = ""  # rows that share this column's value are held out together
    batch_metrics: frozenset[str] = frozenset()  # those whose value is the whole batch's, and no single row's
    libraries: Mapping[str, str] = {}  # the version of each library that its rewards depend on, for the run's record
    shorter_prompts = ""  # advice for a user whose prompts are too long
    tolerated_shortcuts: Sequence[str] = ()  # names of `shortcuts` that may earn as much as a right answer, but no more
    steps_taken: int | None = None  # while a step is scored, how many came before it

    def __init__(self, config: Config | None = None) -> None:
        self.config = with_defaults(vars(config or Config()))

    def score(self, examples: list[Example], completions: list[str]) -> list[Score]:
        """One score for each pair. In training, an example comes once for every completion in its group."""
        raise NotImplementedError("a task needs a `score` method")

    def splits(self) -> dict[str, list[Example]]:
        """`train`, `test` and any further held-out splits."""
        config = self.config
        if config.data and config.eval_data:
            rows = {"train": self.read(config.data), "test": self.read(config.eval_data)}
            warn_of_copies(rows["train"], rows["test"], self.marks(rows["train"] + rows["test"]))
        elif config.data:
            given = self.read(config.data)
            rows = hold_out(given, self.holdout_column, self.marks(given), config.holdout, config.seed)
        elif config.eval_data:
            rows = {"train": self.built_in().get("train", []), "test": self.read(config.eval_data)}
        else:
            rows = self.built_in()
        if not rows:
            raise UserError("this task has no rows of its own here, so it needs --data")
        return {name: self.examples(split) for name, split in rows.items()}

    def marks(self, rows: list[Row]) -> list[list[object]]:
        return marks(rows, self.text_columns, self.answer_columns, self.holdout_column)

    def built_in(self) -> dict[str, list[Row]]:
        """The rows to use without --data, by split."""
        return {}

    def read(self, path: str | Path) -> list[Row]:
        names = {wanted: str(given) for wanted, given in self.config.columns.items()}
        main = [names[name] for name in self.text_columns if name in names] or self.text_columns
        takes_chats = tuple(self.text_columns) == Task.text_columns
        instead = chats.WHOLE_CHATS if takes_chats and "prompt" not in names else ()
        rows = read_rows(path, [*main, *instead], [*self.other_columns, "completion", *names.values()])
        if instead and not any("prompt" in row for row in rows):
            names["prompt"] = next(name for name in instead if any(name in row for row in rows))
        for given in names.values():
            if not any(given in row for row in rows):
                raise UserError(f"{path} has no column named {given} (--columns); it has {', '.join(rows[0])}")
        for row in rows if names else ():
            row.update({wanted: row.get(given) for wanted, given in names.items()})
            for name in set(self.text_columns) - names.keys() if main != self.text_columns else ():
                row.pop(name, None)  # the chosen column is the text, whichever others the task would take
        if takes_chats:
            chats.tidy_prompts(rows, names.get("prompt", "prompt"), self.config)
        chats.tidy_completions(rows, self.config)
        return rows

    def examples(self, rows: list[Row]) -> list[Example]:
        """One example for each row. By default a row's `prompt` is plain text or a list of chat messages."""
        examples = []
        for row in rows:
            prompt = row.get("prompt")
            if isinstance(prompt, str) and prompt.startswith("[{"):
                prompt = row.value("prompt")
            if not prompt or not is_prompt(prompt):
                raise row.error('prompt must be text, or a list of {"role": ..., "content": ...} messages')
            examples.append(Example(prompt, row, tools=chats.tools_in(row)))
        return examples

    def asked(self, question: str) -> Example:
        """The example for a user's question, built as training's are."""
        if type(self).examples is not Task.examples:
            return self.examples([Row({self.text_columns[0]: question}, "the question")])[0]
        return self.like_training(question)

    def like_training(self, question: str) -> Example:
        """The question as a user's message, amid only what every prompt has. Nothing of one row is lent to it."""
        turns, tools = self.in_all_prompts
        messages = [*turns[0], {"role": "user", "content": question}, *turns[1]] if turns else question
        return Example(messages, tools=tools)

    @cached_property
    def in_all_prompts(self) -> tuple[tuple[list[chats.Message], list[chats.Message]] | None, Any]:
        """The turns that all prompts have, unless they are plain text; and their tools, if all have the same."""
        c = self.config
        if c.system is not None and not c.data:  # --system gives the prompt's form
            return None, None
        if c.system is not None and not all(Path(file).exists() for file in (c.data, c.eval_data) if file):
            say("warning: the run's data is gone, so a question gets none of the turns or tools that its rows shared.")
            return None, None
        examples = next(filter(None, self.splits().values()))
        prompts = [example.messages for example in examples if not isinstance(example.messages, str)]
        return chats.shared_turns(prompts) if prompts else None, chats.agreed([example.tools for example in examples])

    def card_prompt(self, example: Example) -> Prompt:
        """For the model card: a prompt like this example's, with placeholders for whatever may come from a row."""
        return "YOUR PROMPT" if isinstance(example.messages, str) else chats.with_placeholders(example.messages)

    def usable(self, examples: list[Example], completions: list[str]) -> list[Answer] | None:
        """Which completions are usable, judged without a right answer. None if the task cannot tell."""
        return None

    def probes(self, example: Example) -> Probes:
        """By default, a row's `completion` is taken as its right answer."""
        right = example.row.get("completion") if isinstance(example.row, dict) else None
        return Probes(right if isinstance(right, str) else None)

    def typed_in(self, example: Example) -> str | None:
        """For the audit, where an answer is a program: one that only prints this example's result."""
        return None

    def shortcuts(self, example: Example) -> dict[str, str]:
        """For the audit, by name: other answers that may be right by luck, and must then earn less than `right`."""
        return {}

    def idle_options(self, examples: list[Example]) -> dict[str, str]:
        """Each of its options that cannot act on these examples, and why. A user who has set one is told."""
        return {}

    def right_answer(self, example: Example) -> str | None:
        """What a warm start teaches the model to say."""
        return self.probes(example).right


def is_prompt(prompt: Any) -> bool:
    return isinstance(prompt, str) or (
        isinstance(prompt, list)
        and all(isinstance(m, dict) and "role" in m and isinstance(m.get("content"), str | None) for m in prompt)
    )


def after_thinking(completion: str) -> str:
    """What follows any leading <think> section, which a chat template may have opened."""
    return re.sub(r"(?s)\A(?:\s*<think>.*?(?:</think>|\Z)|.*?\n</think>)", "", completion)
