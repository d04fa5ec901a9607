"""What a judged query earns: nothing until it is right, and then more for being cheap."""

import math
from dataclasses import dataclass, field

from minigrpo.task import Score

from .options import Options
from .sandbox import Outcome

LEAST_STEPS = 200  # a query is compared as if it took at least these, since steps are counted in hundreds
TOLERATED = 1.5  # with `cost: relative`, a query may take this many times its rival's steps for free


@dataclass(frozen=True)
class Judged:
    verdict: str
    reason: str  # a `correct` query has one only if it seems right by luck
    overlap: float  # the share of the columns read by the query or the reference that both read
    # Only a `correct` query has these runs.
    query: Outcome = field(default_factory=Outcome)
    rival: Outcome = field(default_factory=Outcome)  # the cheapest equivalent query, which may be this one
    reference: Outcome | None = None  # None if the row has none that gives its result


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


def scored(judged: Judged, options: Options, has_slow_form: bool) -> Score:
    query, reference, verdict = judged.query, judged.reference, judged.verdict

    def cost(outcome: Outcome) -> float:
        if options.cost == "relative":
            return max(0.0, outcome.steps / counted(judged.rival) - TOLERATED)
        return outcome.seconds if options.cost == "wall" else outcome.steps / options.steps_per_unit

    if verdict == "skipped":
        return Score(None, verdict, judged.reason)
    if verdict != "correct":
        return Score(reward(options.design, verdict, 0, judged.overlap), verdict, judged.reason)
    slowdown = counted(query) / counted(reference) if reference else None
    if judged.reason:  # it must earn less than the reference, however slow that is, and not count as any cheaper
        honest = reward(options.design, verdict, cost(reference) if reference else 0)
        reason = f"the expected result, but no points for efficiency: {judged.reason}"
        no_cheaper = {"ln_slowdown": math.log(max(1.0, slowdown))} if slowdown else {}
        return Score(max(0.0, min(40.0, honest - 1)), verdict, reason, no_cheaper)
    metrics = {"cost": cost(query)}
    metrics |= {"ln_slowdown": math.log(slowdown)} if slowdown else {"ln_steps": math.log(counted(query))}
    if slowdown and has_slow_form:
        metrics["cheap_share"] = slowdown <= 2
    reason = f"the expected result, in about {query.steps} steps"
    return Score(reward(options.design, verdict, cost(query)), verdict, reason, metrics)
