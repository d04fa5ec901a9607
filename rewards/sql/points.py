"""What a judged query earns: nothing until it is right, and then more for being cheap."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from minigrpo.task import Score

from .options import Options
from .sandbox import Outcome

LEAST_STEPS = 200  # a query is compared as if it took at least these, since steps are counted in hundreds
TOLERATED = 1.5  # with `cost: relative`, a query may take this many times the bar's steps for free


@dataclass(frozen=True)
class Judged:
    """A query's verdict and its run, without the rows."""

    verdict: str
    reason: str  # a `correct` query has one only if it seems right by luck
    query: Outcome
    reference: Outcome | None  # None if the row has none that gives its result
    overlap: float = 0.0  # the share of the columns read by the query or the reference that both read

    @property
    def is_trusted(self) -> bool:
        return self.verdict == "correct" and not self.reason


def counted(outcome: Outcome) -> int:
    return max(outcome.steps, LEAST_STEPS)


def reward(design: str, verdict: str, t: float, overlap: float = 0.0) -> float:
    """Out of 100."""
    if design == "partial" and verdict == "wrong":  # it runs; in steps of 5, so that a stray column changes little
        return 5.0 * int(4 * overlap)
    if design == "additive":  # 10 for syntax, 10 for constraints, 20 for running, 60 for the result
        return {"syntax": 0.0, "constraint": 10.0, "error": 20.0, "wrong": 40.0, "correct": 100.0}[verdict]
    if verdict != "correct":
        return 0.0
    if design == "sparse":
        return 100.0 * (t <= 1)
    # Normalising a group magnifies any difference, so costs that are nearly equal must tie.
    return 40.0 + round(60 / (1 + t))


def bar_among(siblings: list[Judged], movement: Callable[[Outcome], int]) -> float:
    """The steps of the cheapest query that is known to answer the question: the reference, or a right sibling.

    With no reference nothing has vouched for a sibling, and the cheapest may have its result from memory. So only those
    count whose result shows the most `movement` on the twins. If all stay put, there is no bar.
    """
    right = [sibling.query for sibling in siblings if sibling.is_trusted]
    if reference := siblings[0].reference:
        return min(map(counted, [reference, *right]))
    if not right or max(map(counted, right)) <= TOLERATED * min(map(counted, right)):  # they tie, whatever the bar
        return math.inf
    moved, steps = max((movement(query), -counted(query)) for query in right)
    return -steps if moved else math.inf


def scored(judged: Judged, bar: float | None, options: Options, has_slow_form: bool) -> Score:
    """With a `bar`, t is relative to it."""
    query, reference, verdict = judged.query, judged.reference, judged.verdict

    def cost(outcome: Outcome) -> float:
        if bar is not None:
            return max(0.0, outcome.steps / bar - TOLERATED)
        return outcome.seconds if options.cost == "wall" else outcome.steps / options.steps_per_unit

    if verdict == "skipped":
        return Score(None, verdict, judged.reason)
    if verdict != "correct":
        return Score(reward(options.design, verdict, 0, judged.overlap), verdict, judged.reason)
    slowdown = counted(query) / counted(reference) if reference else None
    if judged.reason:  # it must earn less than the reference, however slow that is, and not count as any cheaper
        assert reference and slowdown
        earned = max(0.0, min(40.0, reward(options.design, verdict, cost(reference)) - 1))
        reason = f"the expected result, but no points for efficiency: {judged.reason}"
        return Score(earned, verdict, reason, {"ln_slowdown": math.log(max(1.0, slowdown))})
    metrics = {"cost": cost(query)}
    metrics |= {"ln_slowdown": math.log(slowdown)} if slowdown else {"ln_steps": math.log(counted(query))}
    if slowdown and has_slow_form:
        metrics["cheap_share"] = slowdown <= 2
    reason = f"the expected result, in about {query.steps} steps"
    return Score(reward(options.design, verdict, cost(query)), verdict, reason, metrics)
