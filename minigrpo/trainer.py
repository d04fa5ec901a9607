"""The GRPO loop: sample groups, score them, compare siblings, and move the policy toward the better ones.

examples/plain_grpo.py is the same algorithm on one page. Read on in grpo.py, sampler.py, model.py and batch.py.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .backend import processes
from .backend.meters import Tally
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
    first_drawn: "Group | None" = None  # with `resample`, the flat group whose place this one took

    @property
    def rewards(self) -> list[float | None]:
        return [score.reward for score in self.scores]

    @property
    def flat(self) -> bool:
        """Whether all its rewards are equal, so that no completion did better than another."""
        return len(set(self.rewards) - {None}) < 2


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """As many completions as fit in memory at once, with all that the loss needs to know about them."""

    batch: Batch  # their tokens and their prompts', as the model reads them
    all_completions: list[Ids]  # all that the step learns from; `batch` knows which are its own
    mask: Tensor  # [completions, tokens], for its own: true for the tokens that the loss counts
    advantages: Tensor  # [completions, 1]
    weights: Tensor  # [completions], of each one's tokens; in GRPO, 1 / (the step's completions * its length)
    reference: Tensor | None  # [completions, tokens], log-probabilities; None when beta is 0


@dataclass(frozen=True)
class Step:
    """What one turn of the loop did."""

    number: int
    groups: list[Group]
    advantages: Tensor  # [groups, rollouts], where rollouts is the number of completions in a group
    metrics: dict[str, float]


def sample_and_score(trainer: "Trainer", step: int) -> list[Group]:
    """The usual way to collect a step's groups."""
    examples = trainer.examples_for(step)
    prompts = [trainer.encode(example) for example in examples]
    completions = trainer.sampler(prompts, trainer.config.rollouts_per_prompt, trainer.seed_for(step))
    scores = trainer.score(examples, completions)
    return [Group(examples[g], prompts[g], completions[g], scores[g]) for g in range(len(examples))]


@dataclass
class Trainer:
    config: Config
    algorithm: Algorithm
    examples: Sequence[Example]
    encode: Callable[[Example], Ids]
    score: Callable[[list[Example], list[Completions]], list[list[Score]]]
    ended: Callable[[Ids], bool]  # false for a completion that was cut off
    collect: Callable[["Trainer", int], list[Group]]  # `sample_and_score` or your own, checked by run/collecting.py
    policy: Model
    reference: Model | None  # None when beta is 0
    sampler: GroupSampler  # holds the policy itself, so it cannot lag behind an update
    optimizer: Optimizer
    learning_rate: Callable[[int], float]  # at each step

    def steps(self, first: int = 1) -> Iterator[Step]:
        """The loop. Whoever iterates over it does the logging and saving."""
        for step in range(first, self.config.steps + 1):
            # 1. Sample a group of completions for each prompt, and 2. score them.
            groups = self.collect(self, step)

            # 3. Compare each with its siblings. The group is the baseline, so there is no value network.
            rewards = np.array([group.rewards for group in groups], dtype=float)  # None becomes NaN
            advantages = self.algorithm.advantages(torch.from_numpy(rewards)).float()  # [groups, rollouts]

            # 4. Make the better ones more likely, and the worse ones less.
            metrics = self.learn(groups, advantages, step)

            yield Step(step, groups, advantages, metrics)

    def learn(self, groups: list[Group], advantages: Tensor, step: int) -> dict[str, float]:
        """Take `updates_per_batch` optimiser steps, each on the loss of all the completions."""
        micro_batches = list(self.micro_batches(groups, advantages))
        old: dict[MicroBatch, Tensor] = {}
        tally = Tally()
        for update in range(self.config.updates_per_batch):
            for part in micro_batches:
                predictions = Predictions(self.policy, part.batch, part.all_completions, self.config.temperature)
                new = predictions.log_probs() * part.mask
                if update == 0:  # the policy is still the one that sampled
                    old[part] = new.detach()
                reference = new.detach() if part.reference is None else part.reference  # with none, the KL is 0
                tokens = Tokens(new, old[part], reference, part.mask, part.advantages, predictions.entropy)
                loss, measures = grpo_loss(tokens, part.weights, self.config.beta, self.algorithm)
                loss.backward()  # the micro-batches' gradients add up
                tally.add(loss, measures, part.mask)
            grad_norm = self.optimizer.step(self.learning_rate(step))  # applies the gradients, and clears them
            tally.grad_norms.append(grad_norm)
        return tally.means()

    def micro_batches(self, groups: list[Group], advantages: Tensor) -> Iterator[MicroBatch]:
        """Cut a step's completions into parts of about `token_budget` tokens."""
        config, device = self.config, self.policy.device
        trained = [self.trained_tokens(group) for group in groups]  # [groups][rollouts][tokens]
        lengths = torch.tensor([int(sum(tokens)) for siblings in trained for tokens in siblings])
        # The weights are fixed for the whole step, so that the loss does not depend on the cut.
        weights = self.algorithm.weights(lengths, config.max_new_tokens).reshape(advantages.shape)

        kept = self.worth_learning(groups, advantages)
        advantages = advantages[kept].reshape(-1, 1).to(device)
        weights = weights[kept].flatten().to(device)
        masks = [torch.tensor(tokens, dtype=torch.bool) for g in kept for tokens in trained[g]]
        completions = [ids for g in kept for ids in groups[g].completions]
        # The last token is only predicted, so the model need not read it.
        sequences = [groups[g].prompt + ids[:-1] for g in kept for ids in groups[g].completions]

        for batch in pack(sequences, config.token_budget, device):
            members = list(batch.paths)  # the indices of the completions that it holds
            mask = pad_sequence([masks[index] for index in members], batch_first=True).to(device)
            reference = None
            if self.reference is not None:  # it is frozen, so this records no gradient
                reference = log_probs(self.reference, batch, completions, config.temperature) * mask
            yield MicroBatch(batch, completions, mask, advantages[members], weights[members], reference)

    def trained_tokens(self, group: Group) -> list[list[bool]]:
        """For each completion, which tokens the loss counts. The stop token is one: the model must learn to end."""
        masks = list(group.trained or ([True] * len(completion) for completion in group.completions))
        for r, completion in enumerate(group.completions):
            if self.algorithm.ignore_cut_off and not self.ended(completion):
                masks[r] = [False] * len(completion)
        return masks

    def worth_learning(self, groups: list[Group], advantages: Tensor) -> list[int]:
        """The indices of the groups to learn from."""
        wanted = list(range(len(groups)))
        if self.config.skip_flat_groups:  # only their KL term is lost, unless `advantages` of your own are not 0 there
            wanted = [g for g in wanted if not groups[g].flat or advantages[g].any()]
        return processes.share(wanted)

    # Under torchrun each process samples its `share` of the prompts, is told all the groups, and learns from its share
    # of those. A single process takes everything, and has rank 0.

    def examples_for(self, step: int) -> list[Example]:
        c = self.config
        return processes.share(examples_at(self.examples, step, c.prompts_per_step, c.seed, c.prompts_per_topic))

    def seed_for(self, step: int) -> tuple[int, ...]:
        """Random draws follow from the step, so a resumed run makes the same ones."""
        return (self.config.seed, step, processes.rank())
