"""A task made of reward functions written for TRL: `--data prompts.jsonl --reward my.py:fn`."""

import asyncio
import inspect
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from ..config import Config, read_options, setting, unknown
from ..errors import UserError
from .contract import Example, Score, Task
from .data import Row
from .scoring import copied, finite
from .user_code import import_source

ALWAYS = ("prompts", "completions", "completion_ids", "log_metric", "log_extra", "trainer_state")


@dataclass
class Options:
    """What `reward:` may set."""

    functions: list[str] = setting((), "each as FILE.py:NAME or MODULE:NAME")
    weights: list[float] = setting((), "one for each function (default: all 1)")
    correct: str | None = setting(None, "the function whose value is above 0 for a right answer")


class RewardFunctions(Task):
    """The reward is the weighted sum of the functions that apply. Each function's own value is a metric."""

    def __init__(self, config: Config, *functions: Callable[..., Any]) -> None:
        """`functions` are used in place of those that `config.reward` names."""
        super().__init__(config)
        options, module = read_options(Options, config), cache(import_source)
        named = [(getattr(function, "__name__", type(function).__name__), function) for function in functions]
        for spec in [] if functions else options.functions:
            path, _, name = spec.rpartition(":")
            if not path:
                raise UserError(f"--reward {spec} must be FILE.py:NAME, MODULE:NAME, or KEY=VALUE for an option")
            if not callable(function := getattr(module(path), name, None)):
                raise unknown(f"function in {path}:", name, (n for n in dir(module(path)) if not n.startswith("_")))
            named.append((name, function))
        self.functions: dict[str, Callable[..., Any]] = {}
        for number, (name, function) in enumerate(named, 1):
            self.functions[f"{name}_{number}" if name in self.functions else name] = function
        self.weights = options.weights or [1.0] * len(self.functions)
        if len(self.weights) != len(self.functions) or not self.functions:
            raise UserError(f"there are {len(self.functions)} reward functions and {len(self.weights)} weights")
        self.correct = options.correct
        if self.correct and self.correct not in self.functions:
            raise unknown("function for reward.correct:", self.correct, self.functions)
        self.columns: set[str] = set()

    def examples(self, rows: list[Row]) -> list[Example]:
        self.columns |= {column for row in rows for column in row} - {"prompt", *ALWAYS}
        offered = [*ALWAYS, *sorted(self.columns)]
        for name, function in self.functions.items() if rows else ():
            for p in inspect.signature(function).parameters.values():
                if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name not in offered:
                    raise UserError(f"the reward {name} needs `{p.name}`, but is given only {', '.join(offered)}")
        return super().examples(rows)

    def score(self, examples: list[Example], completions: list[str]) -> list[Score]:
        logged: dict[str, list[float]] = {}
        extra: dict[str, list[Any]] = {}
        steps = self.config.steps
        taken = steps if self.steps_taken is None else self.steps_taken  # all evaluations see the same reward
        arguments: dict[str, Any] = {
            "trainer_state": SimpleNamespace(global_step=taken, max_steps=steps),
            "log_extra": lambda column, values: extra.setdefault(column, []).extend(values),
            "log_metric": lambda name, value: logged.setdefault(name, []).append(float(value)),
            "prompts": [example.messages for example in examples],
            "completions": [
                str(text) if isinstance(example.messages, str) else [{"role": "assistant", "content": str(text)}]
                for example, text in zip(examples, completions, strict=True)
            ],
            "completion_ids": [list(getattr(text, "ids", ())) for text in completions],
            **{column: [example.row.get(column) for example in examples] for column in self.columns},
        }
        columns = [call(name, function, arguments) for name, function in self.functions.items()]
        # What is logged is no row's accuracy, so it must not pass for that.
        means = {"logged/" * (name in ("accuracy", "reward")) + name: fmean(values) for name, values in logged.items()}
        self.batch_metrics |= set(means)
        scores = []
        for values, own in zip(zip(*columns, strict=True), by_completion(extra, len(completions)), strict=True):
            terms = [weight * value for weight, value in zip(self.weights, values, strict=True) if value is not None]
            named = {f"reward/{name}": v for name, v in zip(self.functions, values, strict=True) if v is not None}
            verdict = self.correct and ("correct" if named.get(f"reward/{self.correct}", 0) > 0 else "wrong")
            scores.append(Score(sum(terms) if terms else None, verdict or "", metrics=means | named, extra=own))
        return scores

    def asked(self, question: str) -> Example:
        return self.like_training(question)


def by_completion(extra: dict[str, list[Any]], count: int) -> list[dict[str, Any]]:
    """What `log_extra` was given, as JSON can hold it."""
    for column, values in extra.items():
        if len(values) != count:
            raise UserError(f"log_extra got {len(values)} values of {column} for {count} completions")
    return json.loads(json.dumps([{column: extra[column][n] for column in extra} for n in range(count)], default=str))


def call(name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> list[float | None]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = {key: value for key, value in arguments.items() if takes_all or key in parameters}
    # Each completion has its own copy of its row, so that an edit reaches no other completion and no other function.
    given |= {key: [copied(item, {}) for item in value] for key, value in given.items() if isinstance(value, list)}
    try:
        values = function(**given)
        if inspect.iscoroutine(values):
            values = asyncio.run_coroutine_threadsafe(values, event_loop()).result()
        values = list(values)
    except Exception as error:
        raise UserError(f"the reward {name} raised {type(error).__name__}: {error}") from error
    if len(values) != len(arguments["prompts"]):
        raise UserError(f"the reward {name} returned {len(values)} values for {len(arguments['prompts'])} completions")
    try:
        return [None if value is None else finite(value) for value in values]
    except ValueError as error:
        raise UserError(f"the reward {name} {error}") from error


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the run, since async clients bind to their first. In a thread, since a notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
