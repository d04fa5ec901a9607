"""Calls a task's reward and checks what comes back, so that a fault is named and never trained on."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from ..config import option_defaults
from ..errors import RewardError, UserError
from .contract import Example, Score, Task


def checked_scores(task: Task, examples: list[Example], completions: list[str]) -> list[Score]:
    name = f"the reward {type(task).__name__}"
    try:
        scores = list(task.score(copies(examples), list(completions)))
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else f"{name} raised {type(error).__name__}: {error}"
        raise RewardError(f"{cause} ({culprit(task, examples, completions)})") from error
    if len(scores) != len(examples):
        counts = f"{len(scores)} scores for {len(examples)} completions"
        raise RewardError(f"{name} returned {counts} (the batch begins with {examples[0].source})")
    return [checked(score, name, example) for example, score in zip(examples, scores, strict=True)]


def copies(examples: list[Example]) -> list[Example]:
    """A reward may edit these without changing the training rows. A group's completions share one copy."""
    made: dict[int, Any] = {}
    return [copied(example, made) for example in examples]


def copied(value: Any, made: dict[int, Any]) -> Any:
    """Like `copy.deepcopy` with the memo `made`, but only of examples, lists and dicts.

    Any other object is shared, since a row may hold one that cannot be copied, such as a connection or a model.
    """
    if not isinstance(value, Example | list | dict):
        return value
    if id(value) not in made:
        made[id(value)] = own = copy.copy(value)
        parts: Any = vars(own) if isinstance(own, Example) else own
        for key in range(len(parts)) if isinstance(parts, list) else list(parts):
            parts[key] = copied(parts[key], made)
    return made[id(value)]


def checked(score: Score | float | None, name: str, example: Example) -> Score:
    score = score if isinstance(score, Score) else Score(score)
    try:
        reward = None if score.reward is None else finite(score.reward)
        return replace(score, reward=reward, metrics={key: finite(value) for key, value in score.metrics.items()})
    except ValueError as error:
        raise RewardError(f"{name} {error} (at {example.source})") from error


def finite(value: object) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(number := float(value)):
        raise ValueError(f"returned {value!r:.80}, which is not a finite number")
    return number


def culprit(task: Task, examples: list[Example], completions: list[str]) -> str:
    """Find the row on which a batch failed, by scoring each alone."""
    for example, completion in zip(examples, completions, strict=True):
        try:
            task.score(copies([example]), [completion])
        except Exception:
            return f"at {example.source}"
    return f"the batch begins with {examples[0].source}"


def idle_options(task: Task, examples: list[Example]) -> list[str]:
    defaults = option_defaults(task.option_fields)  # a stored config names these too
    chosen = {name: value for name, value in task.config.reward.items() if value != defaults.get(name)}
    idle = task.idle_options(examples).items()
    return [f"reward.{name}={chosen[name]} cannot act: {why}" for name, why in idle if name in chosen]


def measures(scores: Sequence[Score]) -> dict[str, list[float]]:
    """Each measure's values: accuracy where there are verdicts, the reward, and the task's own metrics."""
    values: dict[str, list[float]] = {}
    if any(score.verdict and score.graded for score in scores):
        values["accuracy"] = [float(score.right) for score in scores if score.graded]
    taken = {"reward", *values}  # a task's metric never replaces one of these
    for score in scores:
        own = {f"logged/{name}" if name in taken else name: value for name, value in score.metrics.items()}
        for name, value in {"reward": score.reward, **own}.items():
            if value is not None:
                values.setdefault(name, []).append(value)
    return values


def means(scores: Sequence[Score]) -> dict[str, float]:
    return {name: fmean(values) for name, values in measures(scores).items()}


def top_answer_share(scores: Sequence[Score], completions: Sequence[str]) -> float:
    answers = Counter(score.answer or text.strip() for score, text in zip(scores, completions, strict=True))
    return max(answers.values()) / len(completions)
