"""The main stage: builds the `Trainer` of trainer.py, and times its steps."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from ..backend import processes
from ..backend.adapters import adapted
from ..backend.device import DTYPES, clock
from ..backend.files import read_lines
from ..backend.huggingface import load_model
from ..backend.optimizer import Optimizer, Rule, adamw, scheduled
from ..backend.setup import Setup
from ..backend.whitening import Whitened
from ..evidence.evaluate import Evaluation
from ..evidence.record import Record
from ..grpo import ALGORITHMS
from ..model import Model
from ..trainer import Step, Trainer
from . import checkpoint
from .alerts import alerts
from .collecting import step_groups
from .log import METRICS, Entry, Line
from .script import Script, checked_advantages, checked_loss
from .step_lines import metrics, samples
from .stepping import Stage


def build_trainer(setup: Setup, script: Script = Script()) -> Trainer:  # noqa: B008
    c = setup.config
    algorithm = replace(ALGORITHMS[c.algorithm], clip_low=c.clip_low, clip_high=c.clip_high)
    if script.advantages:
        algorithm = replace(algorithm, advantages=partial(checked_advantages, script.advantages))
    if script.loss:
        algorithm = replace(algorithm, policy_loss=partial(checked_loss, script.loss))
    base = cache(setup.load_base)
    if c.beta:  # before step 1 has left gaps in the heap
        base()
    if c.lora_rank:
        policy = adapted(base(), c.lora_rank, c.seed, trains_a=c.update_rule != "whitened")
    else:
        policy = load_model(setup.base, c.device)
    # It takes the fp32 weights before the cast.
    optimizer = Optimizer(policy, c.max_grad_norm, script.optimizer or usual_rule(setup), c.learning_rate)
    policy.to(DTYPES[c.precision])
    return Trainer(
        c,
        algorithm,
        setup.splits["train"],
        setup.encode,
        setup.score,
        setup.ended,
        collect=partial(step_groups, script.collect, setup),
        policy=policy,
        load_reference=base,
        sampler=setup.sampler(policy, c.temperature, longest_prompt=setup.longest_prompt, compile=c.compile),
        optimizer=optimizer,
        schedule=partial(scheduled, c.warmup_steps, c.steps if c.schedule == "linear" else None),
    )


def usual_rule(setup: Setup) -> Rule:
    rules: dict[str, Callable[..., Any]] = {"adamw": adamw, "whitened": Whitened}
    return partial(rules[setup.config.update_rule], weight_decay=setup.config.weight_decay)


def warm_reference(load_base: Callable[[], Model], setup: Setup, record: Record) -> Model:
    """The model that the warm start left. Only the trained weights differ from the base's."""
    c, model = setup.config, load_base()
    if c.lora_rank:
        model = adapted(model, c.lora_rank).to(DTYPES[c.precision])
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad or not c.lora_rank}
    model.requires_grad_(False)
    checkpoint.restore(record.run / "warm", {f"weight/{name}": w for name, w in trained.items()}, record.stand_ins)
    return model


def grpo_stage(setup: Setup, trainer: Trainer, script: Script, evaluation: Evaluation | None, run: Path) -> Stage:
    c = setup.config
    could_warm_start = not c.warm_start and any(map(setup.task.right_answer, setup.splits["train"][:32]))

    def steps(first: int) -> Iterator[Entry]:
        sampled = sum(line.get("sampled_tokens", 0) for line in islice(read_lines(run / METRICS), first - 1))
        taken = timed_steps(trainer, first)
        for number in range(first, c.steps + 1):
            if 0 < c.max_sampled_tokens <= sampled:
                return
            script.seed_generators(trainer.seed_for(number))
            setup.drawn.clear()
            step = next(taken)
            sampled += (tokens := sum(processes.gather([setup.drawn["tokens"]])))
            yield Entry(metrics(step, setup, sampled_tokens=tokens), samples(step, setup))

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
        script=script,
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
        rate = trainer.optimizer.rule.param_groups[0]["lr"]
        yield replace(step, metrics=step.metrics | times | {"learning_rate": float(rate)})
