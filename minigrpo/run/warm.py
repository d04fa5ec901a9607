"""The first stage, if there is one: supervised steps on the rows' right answers."""

import math
from collections.abc import Iterator
from pathlib import Path

from ..backend import processes
from ..backend.device import clock
from ..backend.optimizer import Optimizer, scheduled
from ..backend.setup import Setup
from ..batch import log_probs, pack
from ..errors import UserError
from ..task import Example
from ..task.order import examples_at
from .log import Entry
from .stepping import Stage


def warm_stage(setup: Setup, optimizer: Optimizer, examples: list[Example], run: Path) -> Stage:
    length = setup.config.warm_start

    def steps(first: int) -> Iterator[Entry]:
        return (warm_step(setup, optimizer, examples, step) for step in range(first, length + 1))

    return Stage("warm-start step", run / "warm", length, steps, rate_setting="warm_learning_rate", shown=["loss"])


def warm_step(setup: Setup, optimizer: Optimizer, examples: list[Example], step: int) -> Entry:
    """The loss is the mean of -log policy over the tokens of the step's right answers."""
    c, policy, started = setup.config, optimizer.model, clock()
    chosen = examples_at(examples, step, c.warm_prompts_per_step, c.seed, c.prompts_per_topic)
    pairs = [(example, setup.right_answer(example)) for example in chosen]
    tokens = sum(len(answer) for _, answer in pairs)
    answers = [answer for _, answer in processes.share(pairs)]
    sequences = [setup.encode(example) + answer[:-1] for example, answer in processes.share(pairs)]
    losses = []
    for batch in pack(sequences, c.token_budget, policy.device):
        loss = -log_probs(policy, batch, answers, temperature=1).sum() / tokens
        loss.backward()
        losses.append(loss.item())
    share = scheduled(min(c.warmup_steps, math.ceil(c.warm_start / 2)), c.warm_start, step)
    grad_norm, rate = optimizer.step(share), share * c.warm_learning_rate

    metrics = {"step": step, "loss": sum(processes.gather(losses)), "grad_norm": grad_norm, "learning_rate": rate}
    samples = [{"step": step, "source": e.source, "prompt": e.text, "completion": setup.decode(a)} for e, a in pairs]
    return Entry(metrics | {"seconds": clock() - started}, samples)


def answered(setup: Setup) -> list[Example]:
    """The training examples that have a right answer, short enough for the model to give."""
    c = setup.config
    if examples := [e for e in setup.splits["train"] if 0 < len(setup.right_answer(e)) <= c.max_new_tokens]:
        return examples
    opened = f" that can begin with {c.answer_opening!r} (--answer-opening)," if c.answer_opening else ""
    raise UserError(
        "--warm-start needs rows with a right answer (a reference query, every label, or a `completion` column),"
        f"{opened} of at most {c.max_new_tokens} tokens (--max-new-tokens), and no training row has one"
    )
