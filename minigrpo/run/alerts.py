"""What a run says at its start, and the signs in its metrics that it is going wrong, each with what to try."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ..backend.setup import Setup
from ..config import Config, unknown
from ..errors import RewardError
from ..evidence.audit import audit
from ..evidence.source import described
from ..evidence.stats import normal_interval
from ..task.scoring import idle_options

QUICK_AUDIT_ROWS, QUICK_AUDIT_SECONDS = 32, 10
FEW_ROWS = 50  # with fewer held-out rows, the paired test often misses a gain of 20 points
WINDOW = 10  # steps; a batch is small, so any one step can look alarming
COLLAPSE, COLLAPSE_STEPS = 0.45, 15  # this share of the first entropy, so soon; a healthy run gets there later

# Each is a metric, the median over the window above which to warn, and the warning.
THRESHOLDS = [
    (
        "flat_share",
        0.85,
        "nearly all groups are flat: their rewards are all equal, so they teach nothing. If the reward is low, give"
        " partial credit, add easier rows or raise --rollouts-per-prompt. If it is high, stop or add harder rows",
    ),
    ("top_answer_share", 0.8, "one answer is taking over. Run eval.py --audit, and check that the labels are balanced"),
    ("cut_off_share", 0.5, "most completions are cut off. Raise --max-new-tokens, or ask for a shorter answer"),
    ("kl", 1.0, "the KL from the reference is running away. Restart with a lower --learning-rate or a higher --beta"),
]
NOT_GENERALISING = (
    "the training reward is rising but held-out accuracy is not. Read samples.jsonl for a cheat, run eval.py --audit,"
    " or add more varied rows"
)


def briefing(setup: Setup, run: Path, own_optimizer: object) -> Iterator[str]:
    """What is about to happen, and what already looks wrong."""
    c, examples = setup.config, setup.splits["train"]
    trained = f"LoRA adapters of rank {c.lora_rank}" if c.lora_rank else "all weights"
    shape = f"{c.steps} steps of {c.prompts_per_step} prompts x {c.rollouts_per_prompt} rollouts"
    yield f"on {c.device} in {c.precision}: {c.algorithm} on {trained}, {shape}"
    optimizer = f"the script's {described(own_optimizer)['name']}" if own_optimizer else c.update_rule
    kl = "summed over the vocabulary" if c.kl == "summed" else "sampled, as in the paper"
    yield f"optimizer: {optimizer}, at a learning rate of {c.learning_rate:g}; KL: {kl}, at a weight of {c.beta:g}"
    if c.kl == "summed" or c.update_rule == "whitened":
        yield "this is not the paper's recipe: train.py lists the differences, and --recipe paper gives the paper's"
    for name, rows in setup.splits.items():
        causes = "".join(f", {count} left out because {cause}" for cause, count in setup.causes(name).items())
        yield f"{name}: {len(rows)} rows{causes}"
    if long := next((e for rows in setup.left_out.values() for e in rows if "too long" in e.left_out), None):
        yield f"{long.source}: {long.left_out}."
    if c.eval_examples and (held_out := min(c.eval_examples, len(setup.splits.get("test", [])))) < FEW_ROWS:
        yield f"warning: {held_out} held-out rows cannot show a modest gain, which takes {FEW_ROWS}. {more_rows(setup)}"
    yield f"writing to {run}"
    for message in (*clip_alerts(c), *idle_options(setup.task, examples)):
        yield f"warning: {message}."
    if setup.task.probes(examples[0]).right is not None:
        try:
            if (result := audit(setup.task, examples, QUICK_AUDIT_ROWS, QUICK_AUDIT_SECONDS)).failures:
                yield f"warning: the audit {result.verdict()}"
        except TimeoutError:
            yield f"the audit would take over {QUICK_AUDIT_SECONDS} s, so it is left out; eval.py --audit runs it"
        except RewardError as error:
            yield f"warning: in the audit, {error}"


def more_rows(setup: Setup) -> str:
    """How to get enough held-out rows."""
    c = setup.config
    if len(setup.splits.get("test", [])) >= FEW_ROWS:
        return "Raise --eval-examples."
    if c.eval_data or not (c.data and c.holdout):
        return f"Give {FEW_ROWS} or more as --eval-data."
    return f"Write about {FEW_ROWS / c.holdout:.0f} rows in all, or give {FEW_ROWS} further ones as --eval-data."


def clip_alerts(c: Config) -> Iterator[str]:
    """The ways in which these resolved settings do not clip as the algorithm's name suggests."""
    if c.algorithm == "cispo" and c.clip_high < 1:
        yield f"cispo caps the ratio at clip_high itself, so {c.clip_high} scales nearly every token down. Leave it out"
    if c.algorithm in ("gspo", "cispo") and c.updates_per_batch == c.minibatches == 1:
        yield f"{c.algorithm}'s clipping cannot act: with one update a batch the ratio is 1. Try --minibatches 4"


def collapsing(early: Sequence[dict[str, Any]]) -> bool:
    """Entropy also falls fast when a model learns a format, which does no harm while its groups still differ."""
    entropies = [line["entropy"] for line in early if line.get("entropy")]  # none: all groups were skipped
    fell = len(entropies) >= WINDOW - 2 and fmean(entropies[-4:]) < COLLAPSE * fmean(entropies[:4])
    return fell and fmean(line["flat_share"] for line in early[-4:]) > 0.25


def alerts(history: Sequence[dict[str, Any]], could_warm_start: bool, shown: Sequence[str]) -> Iterator[str]:
    """The warnings that hold at the latest of these lines of metrics.jsonl."""
    for name in shown:
        if name not in history[0]:
            yield f"not shown until it is measured: {unknown('validation metric', name, history[0])}"
    if len(history) < WINDOW:
        return
    for name, threshold, message in THRESHOLDS:
        if median([line[name] for line in history[-WINDOW:] if name in line] or [0]) > threshold:
            yield message
    if could_warm_start and fmean(line.get("all_wrong_share", 0) for line in history[-WINDOW:]) > 0.5:
        yield "most groups have no right answer to learn from, but the rows have. Try --warm-start 30"
    if collapsing(history[:COLLAPSE_STEPS]):
        yield (
            "entropy is collapsing: it has fallen by more than half in the first steps, and groups are going flat."
            " Start anew with a lower --learning-rate, unless the task is already solved"
        )


def reward_rose(history: Sequence[dict[str, Any]]) -> bool:
    """Whether the mean reward of the last third is above that of the first third by more than noise."""
    rewards = [line["reward"] for line in history if line["reward"] is not None]
    third = len(rewards) // 3
    gains = [late - early for early, late in zip(rewards[:third], rewards[-third:], strict=False)]
    return third >= 3 and normal_interval(gains)[0] > 0
