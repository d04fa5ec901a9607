"""The main stage: builds the `Trainer` of trainer.py, and turns each of its steps into lines for the logs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from ..backend.adapters import adapted
from ..backend.device import DTYPES, clock
from ..backend.huggingface import load_model
from ..backend.optimizer import Optimizer, scheduled
from ..backend.setup import Setup
from ..evidence.evaluate import Evaluation
from ..grpo import ALGORITHMS, Advantages, PolicyLoss
from ..model import Model
from ..task.scoring import means, top_answer_share
from ..trainer import Step, Trainer
from .alerts import alerts
from .collecting import Collect, step_groups
from .log import Entry, Line
from .stepping import Stage


def build_trainer(
    setup: Setup, advantages: Advantages | None = None, loss: PolicyLoss | None = None, collect: Collect | None = None
) -> Trainer:
    c = setup.config
    algorithm = replace(ALGORITHMS[c.algorithm], clip_low=c.clip_low, clip_high=c.clip_high)
    algorithm = replace(algorithm, advantages=advantages or algorithm.advantages)
    algorithm = replace(algorithm, policy_loss=loss or algorithm.policy_loss)
    reference: Model | None
    if c.lora_rank:
        reference = setup.load_base()
        policy = adapted(reference, c.lora_rank, c.seed)
        if c.warm_start:  # it will hold the warm adapters
            reference = adapted(reference, c.lora_rank).to(DTYPES[c.precision]).requires_grad_(False)
    else:
        reference = setup.load_base() if c.beta else None
        policy = load_model(setup.base, c.device)
    optimizer = Optimizer(policy, c.weight_decay, c.max_grad_norm)  # it takes the fp32 weights before the cast
    policy.to(DTYPES[c.precision])
    return Trainer(
        c,
        algorithm,
        setup.splits["train"],
        setup.encode,
        setup.score,
        setup.ended,
        collect=partial(step_groups, collect, setup),
        policy=policy,
        reference=reference if c.beta else None,
        sampler=setup.sampler(policy, c.temperature, longest_prompt=setup.longest_prompt, compile=c.compile),
        optimizer=optimizer,
        learning_rate=partial(scheduled, c.learning_rate, c.warmup_steps, c.steps if c.schedule == "linear" else None),
    )


def grpo_stage(setup: Setup, trainer: Trainer, evaluation: Evaluation | None, run: Path) -> Stage:
    c = setup.config
    could_warm_start = not c.warm_start and any(map(setup.task.right_answer, setup.splits["train"][:32]))

    def steps(first: int) -> Iterator[Entry]:
        return (Entry(metrics(step, setup), samples(step, setup)) for step in timed_steps(trainer, first))

    def held_out(step: int) -> Line:
        return evaluation.glance(trainer.policy) if evaluation and c.eval_every and step % c.eval_every == 0 else {}

    return Stage(
        unit="step",
        folder=run,
        length=c.steps,
        steps=steps,
        rate_setting="learning_rate",
        shown=["reward", "kl", *c.validation],
        trackers=c.trackers,
        held_out=held_out,
        alerts=partial(alerts, could_warm_start=could_warm_start, shown=c.validation),
    )


def timed_steps(trainer: Trainer, first: int) -> Iterator[Step]:
    """The trainer's steps, with their rate and their times."""
    seconds: dict[str, float] = defaultdict(float)

    def timed(part: str, function: Callable[..., Any], *arguments: Any) -> Any:
        started = clock()
        result = function(*arguments)
        seconds[part] += clock() - started
        return result

    collect, score = partial(timed, "collect", trainer.collect), partial(timed, "score", trainer.score)
    steps = replace(trainer, collect=collect, score=score).steps(first)
    while step := timed("step", next, steps, None):
        times = {"sample_seconds": seconds["collect"] - seconds["score"], "score_seconds": seconds["score"]}
        times |= {"learn_seconds": seconds["step"] - seconds["collect"], "seconds": seconds["step"]}
        seconds.clear()
        yield replace(step, metrics=step.metrics | times | {"learning_rate": trainer.learning_rate(step.number)})


def metrics(step: Step, setup: Setup) -> Line:
    drawn = [group.first_drawn or group for group in step.groups]  # resampling must not bias the policy's measures
    scores = [score for group in drawn for score in group.scores]
    completions = [ids for group in drawn for ids in group.completions]
    verdicts = Counter(score.verdict for score in scores if score.verdict)
    own = step.metrics | {
        "reward_std": pstdev([score.reward for score in scores if score.reward is not None] or [0.0]),
        "flat_share": fmean(group.flat for group in step.groups),
        "replaced_share": fmean(group.first_drawn is not None for group in step.groups),
        "all_wrong_share": fmean(all(s.verdict and s.graded and not s.right for s in group.scores) for group in drawn),
        "completion_length": fmean(map(len, completions)),
        "cut_off_share": 1 - fmean(map(setup.ended, completions)),
        "top_answer_share": top_answer_share(scores, [setup.decode(ids) for ids in completions]),
        **{f"verdict/{verdict}": count / len(scores) for verdict, count in sorted(verdicts.items())},
    }
    tasks = {f"logged/{name}" if name in (*own, "step") else name: mean for name, mean in means(scores).items()}
    return {"step": step.number, "reward": None} | tasks | own


def samples(step: Step, setup: Setup) -> list[Line]:
    lines = []
    for g, group in enumerate(step.groups):
        for ids, score, advantage in zip(group.completions, group.scores, step.advantages[g].tolist(), strict=True):
            own = {"step": step.number, "group": g, "source": group.example.source, "prompt": group.example.text}
            own |= {"completion": setup.decode(ids), "reward": score.reward, "advantage": advantage}
            own |= {"verdict": score.verdict, "reason": score.reason}
            lines.append(own | {f"logged/{name}" if name in own else name: v for name, v in score.extra.items()})
    return lines
