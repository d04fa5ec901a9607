"""What a run says at its start, and the signs in its metrics that it is going wrong, each with what to try."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ..backend.setup import Setup
from ..config import Config, flag
from ..errors import RewardError, unknown
from ..evidence.audit import audit
from ..evidence.stats import detectable_gain, normal_interval
from ..grpo import ALGORITHMS
from ..task import Example, Task
from ..task.scoring import idle_options

QUICK_AUDIT_ROWS, QUICK_AUDIT_SECONDS = 32, 10
WINDOW = 10  # steps; a batch is small, so any one step can look alarming
COLLAPSE, COLLAPSE_STEPS = 0.45, 15  # this share of the first entropy, so soon; a healthy run gets there later

# metric -> the median over the window at which to speak, and what to say
THRESHOLDS = {
    "top_answer_share": (
        0.8,
        "one answer is taking over. See whether a constant pays (eval.py --audit), and that the labels are balanced",
    ),
    "cut_off_share": (0.5, "most completions are cut off. Raise --max-new-tokens, or ask for a shorter answer"),
    "kl": (
        1.0,
        "the KL from the reference is running away. Start anew with a lower --learning-rate or a higher --beta",
    ),
}
MOST_FLAT = 0.85
# The commonest kind of flat group -> what to try
FLAT_REMEDIES = {
    "other": "If the reward is low it is too sparse: give partial credit. If it is high the task is solved",
    "wrong": "Most are all wrong: give partial credit, add easier rows or raise --rollouts-per-prompt",
    "right": "Most are all right, so the task is solved: stop, or add harder rows",
}
NOT_GENERALISING = (
    "the training reward is rising but held-out accuracy is not. Read samples.jsonl for a cheat, run eval.py --audit,"
    " or add more varied rows"
)


def briefing(setup: Setup, run: Path) -> Iterator[str]:
    """What is about to happen, and what already looks wrong."""
    c, examples = setup.config, setup.splits["train"]
    trained = f"adapters of rank {c.lora_rank}" if c.lora_rank else "all weights"
    shape = f"{c.steps} steps of {c.prompts_per_step} prompts x {c.rollouts_per_prompt} rollouts"
    yield f"on {c.device} in {c.precision}: {c.algorithm} on {trained} at a rate of {c.learning_rate:g}, {shape}"
    for name, rows in setup.splits.items():
        causes = "".join(f", {count} left out because {cause}" for cause, count in setup.causes(name).items())
        yield f"{name}: {len(rows)} rows{causes}"
    if long := next((e for rows in setup.left_out.values() for e in rows if "too long" in e.left_out), None):
        yield f"{long.source}: {long.left_out}."
    if c.eval_examples:
        yield power(min(c.eval_examples, len(setup.splits.get("test", []))))
    yield f"writing to {run}"
    for message in (*clip_alerts(c), *idle_settings(setup.task, c, examples)):
        yield f"warning: {message}."
    if setup.task.probes(examples[0]).right is not None:
        try:
            if (result := audit(setup.task, examples, QUICK_AUDIT_ROWS, QUICK_AUDIT_SECONDS)).failures:
                yield f"warning: the audit {result.verdict()}"
        except TimeoutError:
            yield f"the audit would take over {QUICK_AUDIT_SECONDS} s, so it is left out; eval.py --audit runs it"
        except RewardError as error:
            yield f"warning: in the audit, {error}"


def power(rows: int) -> str:
    """How large a gain this many held-out rows can detect."""
    gain = detectable_gain(rows) if rows else 2
    size = "no gain, however large" if gain > 1 else f"a gain of about {100 * gain:.0f} points or more"
    if gain <= 0.2:
        return f"{rows} held-out rows can detect {size}"
    return (
        f"warning: {rows} held-out rows can detect {size}. To detect 15 points takes about 90: write more rows,"
        " raise --holdout or --eval-examples, or give --eval-data."
    )


def idle_settings(task: Task, c: Config, examples: list[Example]) -> Iterator[str]:
    """The settings that the user has changed, and that cannot act."""
    evaluating = dict.fromkeys(("eval_every", "samples", "retry", "general"), "--eval-examples is 0")
    idle = {} if c.eval_examples else evaluating
    if c.eval_data or not c.data:
        idle["holdout"] = "it divides --data, and only when there is no --eval-data"
    if not c.warm_start:
        idle["warm_prompts_per_step"] = "there is no --warm-start"
    if not c.device.startswith("cuda"):
        idle["compile"] = "it needs a CUDA GPU"
    for name, why in idle.items():
        if getattr(c, name) not in (getattr(Config, name), task.recipe.get(name), "none"):
            yield f"{flag(name)} cannot act: {why}"
    yield from idle_options(task, examples)


def clip_alerts(config: Config) -> Iterator[str]:
    """The ways in which these resolved settings do not clip as the algorithm's name suggests."""
    name, usual = config.algorithm, ALGORITHMS[config.algorithm]
    bounds, own = (config.clip_low, config.clip_high), (usual.clip_low, usual.clip_high)
    owners = [other for other, a in ALGORITHMS.items() if (a.clip_low, a.clip_high) == bounds]
    if name == "cispo" and config.clip_high < 1:
        yield (
            f"cispo caps the ratio at clip_high itself, so {config.clip_high} scales nearly every token down."
            f" Remove clip_high from the settings to get its own cap of {usual.clip_high}"
        )
    elif owners and bounds != own:
        yield f"clip_low and clip_high are {owners[0]}'s {bounds}. Remove them from the settings to get {name}'s {own}"
    if name in ("gspo", "cispo") and config.updates_per_batch == config.minibatches == 1:
        yield f"{name}'s clipping cannot act: with one update a batch the ratio is 1. Try --minibatches 4"


def collapsing(early: Sequence[dict[str, Any]]) -> bool:
    """Entropy also falls fast when a model learns a format, which does no harm while its groups still differ."""
    entropies = [line["entropy"] for line in early if line.get("entropy")]  # none: all groups were skipped
    fell = len(entropies) >= WINDOW - 2 and fmean(entropies[-4:]) < COLLAPSE * fmean(entropies[:4])
    return fell and fmean(line["flat_share"] for line in early[-4:]) > 0.25


def alerts(history: Sequence[dict[str, Any]], could_warm_start: bool, shown: Sequence[str]) -> Iterator[str]:
    """The warnings that hold at the latest of these lines of metrics.jsonl."""
    for name in set(shown) - set(history[0]) if len(history) == 1 else ():
        yield f"not shown until it is measured: {unknown('validation metric', name, history[0])}"
    if len(history) < WINDOW:
        return
    if median(line["flat_share"] for line in history[-WINDOW:]) > MOST_FLAT:
        kind = max(FLAT_REMEDIES, key=lambda k: sum(line.get(f"flat_{k}_share", 0) for line in history[-WINDOW:]))
        yield f"nearly all groups are flat, and a flat group teaches nothing. {FLAT_REMEDIES[kind]}"
    for name, (threshold, message) in THRESHOLDS.items():
        if median([line[name] for line in history[-WINDOW:] if name in line] or [0]) > threshold:
            yield message
    if could_warm_start and fmean(line.get("all_wrong_share", 0) for line in history[-WINDOW:]) > 0.5:
        yield "most groups have no right answer to learn from, but the rows have. Try --warm-start 30"
    if collapsing(history[:COLLAPSE_STEPS]):
        yield (
            "entropy is collapsing: it has fallen by more than half in the first steps, and groups are going flat."
            " Start anew with a lower --learning-rate, unless the task is already solved"
        )
    held_out = [line["eval_accuracy"] for line in history if "eval_accuracy" in line]
    if len(held_out) >= 3 and max(held_out[-2:]) <= held_out[0]:
        first = next(n for n, line in enumerate(history) if "eval_accuracy" in line)
        if reward_rose(history[max(0, first + 1 - WINDOW) :]):
            yield NOT_GENERALISING


def reward_rose(history: Sequence[dict[str, Any]]) -> bool:
    """Whether the mean reward of the last third is above that of the first third by more than noise."""
    rewards = [line["reward"] for line in history if line["reward"] is not None]
    third = len(rewards) // 3
    return (
        third >= 3 and normal_interval([b - a for a, b in zip(rewards[:third], rewards[-third:], strict=True)])[0] > 0
    )
