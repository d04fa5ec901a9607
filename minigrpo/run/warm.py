"""The warm start: supervised steps on the rows' right answers, taken by the same trainer as GRPO's."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from ..backend import processes
from ..backend.setup import Setup
from ..errors import UserError
from ..grpo import Algorithm, Tokens, mean_of_tokens
from ..task import Example, Score
from ..trainer import Group, Trainer


def likelihood_loss(tokens: Tokens, low: float, high: float) -> tuple[Tensor, Tensor]:
    """-log policy. It has the gradient of GRPO's loss at an advantage of 1."""
    return -tokens.policy, torch.zeros_like(tokens.mask)


SUPERVISED = Algorithm(advantages=torch.ones_like, policy_loss=likelihood_loss, weights=mean_of_tokens)


def answered(setup: Setup) -> list[Example]:
    """The training examples that have a right answer, short enough for the model to give."""
    answers = ((example, setup.right_answer(example)) for example in setup.splits["train"])
    if examples := [example for example, answer in answers if 0 < len(answer) <= setup.config.max_new_tokens]:
        return examples
    raise UserError(
        "--warm-start needs rows with a right answer (a reference query, every label, or a `completion` column),"
        f" of at most {setup.config.max_new_tokens} tokens (--max-new-tokens), and no training row has one"
    )


def warm_trainer(trainer: Trainer, setup: Setup, examples: list[Example]) -> Trainer:
    """A trainer of the same policy, whose "group" is one right answer."""

    def right_answers(trainer: Trainer, step: int) -> list[Group]:
        chosen = processes.share(trainer.examples_for(step))
        return [Group(e, setup.encode(e), [setup.right_answer(e)], [Score(None)]) for e in chosen]

    c, optimizer = trainer.config, copy.copy(trainer.optimizer)
    c = replace(c, steps=c.warm_start, prompts_per_step=c.warm_prompts_per_step, learning_rate=c.warm_learning_rate)
    optimizer.config = c = replace(c, schedule="linear", beta=0, temperature=1, updates_per_batch=1)
    trainer = replace(trainer, config=c, optimizer=optimizer, reference=None)
    return replace(trainer, algorithm=SUPERVISED, examples=examples, collect=right_answers)


def hand_over(trainer: Trainer) -> None:
    """Make the warm policy the reference, and forget the supervised gradients."""
    if trainer.reference is not None:
        trainer.reference.load_state_dict(trainer.optimizer.weights, strict=False)
    for state in trainer.optimizer.adamw.state.values():
        for moment in state.values():
            moment.zero_()
