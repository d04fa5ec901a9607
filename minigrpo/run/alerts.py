"""Signs in the settings or the metrics that a run is going wrong, each with what to try."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Any

from ..config import Config
from ..evidence.stats import detectable_gain, normal_interval
from ..grpo import ALGORITHMS

WINDOW = 10  # steps; a batch is small, so any one step can look alarming
COLLAPSE, COLLAPSE_STEPS = 0.45, 15  # this share of the first entropy, so soon; a healthy run gets there later

# metric -> the median over the window at which to speak, and what to say
THRESHOLDS = {
    "flat_share": (
        0.85,
        "nearly all groups are flat, and a flat group teaches nothing. If the reward is low it is too sparse: give"
        " partial credit, add easier rows or raise --rollouts-per-prompt. If it is high the task is solved: stop, or"
        " add harder rows",
    ),
    "top_answer_share": (
        0.8,
        "one answer is taking over. See whether a constant pays (eval.py --audit), and that the labels are balanced",
    ),
    "cut_off_share": (0.5, "most completions are cut off. Raise --max-new-tokens, or ask for a shorter answer"),
    "kl": (1.0, "the KL from the reference is running away. Lower --learning-rate or raise --beta"),
}
NOT_GENERALISING = (
    "the training reward is rising but held-out accuracy is not. Read samples.jsonl for a cheat, run eval.py --audit,"
    " or add more varied rows"
)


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
    if name in ("gspo", "cispo") and config.updates_per_batch == 1:
        yield f"{name}'s clipping cannot act: with one update a batch the ratio is 1. Try --updates-per-batch 2"


def collapsing(early: Sequence[dict[str, Any]]) -> bool:
    """Entropy also falls fast when a model learns a format, which does no harm while its groups still differ."""
    entropies = [line["entropy"] for line in early if line.get("entropy")]  # 0: all groups were skipped
    fell = len(entropies) >= WINDOW - 2 and fmean(entropies[-4:]) < COLLAPSE * fmean(entropies[:4])
    return fell and fmean(line["flat_share"] for line in early[-4:]) > 0.25


def alerts(history: Sequence[dict[str, Any]], could_warm_start: bool = False) -> Iterator[str]:
    """The warnings that hold at the latest of these lines of metrics.jsonl."""
    if len(history) < WINDOW:
        return
    for name, (threshold, message) in THRESHOLDS.items():
        if median(line[name] for line in history[-WINDOW:]) > threshold:
            yield message
    if could_warm_start and fmean(line.get("all_wrong_share", 0) for line in history[-WINDOW:]) > 0.5:
        yield "most groups have no right answer to learn from, but the rows have. Try --warm-start 30"
    if collapsing(history[:COLLAPSE_STEPS]):
        yield (
            "entropy is collapsing: it has fallen by more than half in the first steps, and groups are going flat."
            " Start again with a lower --learning-rate, unless the task is already solved"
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
