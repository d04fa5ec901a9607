"""The GRPO loop: sample groups, score them, compare siblings, and move the policy toward the better ones.

examples/plain_grpo.py is the same algorithm on one page. Read on in grpo.py, batch.py, sampler.py and model.py.

Under `torchrun`, `processes.share` takes this process's part of a list, and `processes.gather` joins the parts.
In a single process, both return their input.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .backend import processes
from .backend.meters import Stopwatch, Tally
from .backend.optimizer import Optimizer
from .batch import Batch, Ids, Predictions, log_probs, pack
from .config import Config
from .grpo import Algorithm, Tokens, grpo_loss
from .model import Model
from .sampler import Completions, GroupSampler
from .task import Example, Score
from .task.order import examples_at


@dataclass(frozen=True)
class Group:
    """One prompt, its completions and their scores."""

    example: Example
    prompt: Ids
    completions: Completions
    scores: list[Score]
    trained: list[list[bool]] | None = None  # false for tokens that the model did not write, such as a tool's reply
    replaces: "Group | None" = None  # with `resample`, the flat group that was drawn first


@dataclass(frozen=True)
class Rollout:
    """One completion, with all that the loss needs to know about it."""

    prompt: Ids
    completion: Ids
    trained: Tensor  # [tokens], true for those that the loss counts
    advantage: float
    weight: float  # of each of its tokens in the loss; in GRPO, 1 / (the number of completions * its length)


@dataclass(frozen=True)
class Step:
    """What one turn of the loop did."""

    number: int
    groups: list[Group]
    advantages: Tensor  # [groups, rollouts], where rollouts is the number of completions in a group
    metrics: dict[str, float]


def sample_and_score(trainer: "Trainer", step: int) -> list[Group]:
    """The usual way to collect a step's groups."""
    examples = processes.share(trainer.examples_for(step))
    prompts = [trainer.encode(example) for example in examples]
    seed = (trainer.config.seed, step, processes.rank())
    completions = trainer.sampler(prompts, trainer.config.rollouts_per_prompt, seed)
    scores = trainer.score(examples, completions)
    return [Group(examples[g], prompts[g], completions[g], scores[g]) for g in range(len(examples))]


@dataclass
class Trainer:
    config: Config
    algorithm: Algorithm
    examples: Sequence[Example]
    encode: Callable[[Example], Ids]
    score: Callable[[list[Example], list[Completions]], list[list[Score]]]
    policy: Model
    reference: Model | None  # None when beta is 0
    sampler: GroupSampler  # holds the policy itself, so it cannot lag behind an update
    optimizer: Optimizer
    collect: Callable[["Trainer", int], list[Group]] = sample_and_score

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch()
        self.score = self.stopwatch.timing("score")(self.score)  # this time is taken off that of "sample"

    def steps(self, first: int = 1) -> Iterator[Step]:
        """The loop. Whoever iterates over it does the logging and saving."""
        for step in range(first, self.config.steps + 1):
            # 1. Sample a group of completions for each prompt, and 2. score them.
            with self.stopwatch.timing("sample"):
                groups = processes.gather(self.collect(self, step))

            # 3. Compare each with its siblings. The group is the baseline, so there is no value network.
            scores = [group.scores for group in groups]
            rewards = np.array([[score.reward for score in row] for row in scores], dtype=float)  # None becomes NaN
            advantages = self.algorithm.advantages(torch.from_numpy(rewards)).float()  # [groups, rollouts]

            # 4. Make the better ones more likely, and the worse ones less.
            with self.stopwatch.timing("learn"):
                metrics = self.learn(groups, advantages, step)

            yield Step(step, groups, advantages, metrics | self.stopwatch.lap())

    def learn(self, groups: list[Group], advantages: Tensor, step: int) -> dict[str, float]:
        """Take `updates_per_batch` optimiser steps, each on the loss of all the completions."""
        config, device, tally = self.config, self.policy.device, Tally()
        rollouts = self.own_rollouts(groups, advantages)
        completions = [rollout.completion for rollout in rollouts]
        sequences = [rollout.prompt + rollout.completion[:-1] for rollout in rollouts]  # nothing follows the last token
        micro_batches = pack(sequences, config.token_budget, device)

        # Log-probabilities of each micro-batch, computed in the first update and reused in the others.
        old_logp: dict[Batch, Tensor] = {}
        reference_logp: dict[Batch, Tensor] = {}
        for update in range(config.updates_per_batch):
            for batch in micro_batches:
                members = [rollouts[index] for index in batch.paths]  # its keys say which sequences the batch holds
                mask = pad_sequence([m.trained for m in members], batch_first=True).to(device)  # [completions, tokens]
                advantage = torch.tensor([[m.advantage] for m in members], device=device)  # [completions, 1]
                weights = torch.tensor([m.weight for m in members], device=device)  # [completions]

                if update == 0 and self.reference is not None:
                    with torch.no_grad():
                        reference_logp[batch] = log_probs(self.reference, batch, completions, config.temperature) * mask
                predictions = Predictions(self.policy, batch, completions, config.temperature)
                logp = predictions.log_probs() * mask
                if update == 0:  # the policy is still the one that sampled, so it is also the old policy
                    old_logp[batch] = logp.detach()
                if self.reference is None:  # it stands in for its own reference, and the KL is 0
                    reference_logp[batch] = logp.detach()

                tokens = Tokens(logp, old_logp[batch], reference_logp[batch], mask, advantage, predictions.entropy)
                loss, measures = grpo_loss(tokens, weights, config.beta, self.algorithm)
                loss.backward()  # the micro-batches' gradients add up
                tally.add(loss, measures, mask)
            tally.grad_norms.append(self.optimizer.step(step))  # the step applies the gradients, and clears them
        return tally.means()

    def own_rollouts(self, groups: list[Group], advantages: Tensor) -> list[Rollout]:
        """The completions that this process learns from. Their weights depend on all processes' completions."""
        masks = [self.trained_tokens(group) for group in groups]
        lengths = torch.tensor([int(mask.sum()) for siblings in masks for mask in siblings])
        weights = self.algorithm.weights(lengths, self.config.max_new_tokens).reshape(advantages.shape)

        wanted = list(range(len(groups)))
        if self.config.skip_flat_groups:  # equal rewards make every advantage 0, so only their KL term is lost
            wanted = [g for g in wanted if advantages[g].any()]
        return [
            Rollout(groups[g].prompt, completion, masks[g][r], float(advantages[g, r]), float(weights[g, r]))
            for g in processes.share(wanted)
            for r, completion in enumerate(groups[g].completions)
        ]

    def trained_tokens(self, group: Group) -> list[Tensor]:
        """For each completion, which tokens the loss counts. The stop token is one: the model must learn to end."""
        masks = []
        for r, completion in enumerate(group.completions):
            trained = group.trained[r] if group.trained else [True] * len(completion)
            if self.algorithm.ignore_cut_off and not self.sampler.stopped(completion):
                trained = [False] * len(completion)
            masks.append(torch.tensor(trained, dtype=torch.bool))
        return masks

    def examples_for(self, step: int) -> list[Example]:
        config = self.config
        return examples_at(self.examples, step, config.prompts_per_step, config.seed, config.prompts_per_topic or 1)
