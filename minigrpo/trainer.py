"""One step of GRPO. The loop in train.py comes down to these three lines:

    groups = sample_and_score(trainer, step)                        # several completions of each prompt, with rewards
    advantages = trainer.algorithm.advantages(rewards_of(groups))   # each reward, relative to the rest of its group
    trainer.learn(groups, advantages, step)                         # make the better completions more likely

The group is its own baseline, so there is no value network. The formulas are in grpo.py. A rollout is a completion.
A step splits its groups into minibatches, by default just one, and makes one update for each. To fit in memory, a
minibatch goes through the model in micro-batches, whose gradients add up.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from math import nan
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import distributed
from .batch import Batch, Ids, Predictions, pack_completions, padded, upload
from .cuda import retry_if_out_of_memory
from .errors import RewardError
from .grpo import Algorithm, Tokens, grpo_loss
from .meters import Meters
from .model import Model
from .optimizer import Optimizer
from .sampler import Completions, GroupSampler
from .settings import Settings

Example = Any  # a training row; the trainer only hands it on to `encode` and `score`
Score = Any  # a reward, or in train.py's runs a dataclass with a `reward`; None means that it could not be scored


@dataclass(kw_only=True)
class Trainer:
    config: Settings
    examples: Sequence[Example]
    encode: Callable[[Example], Ids]  # gives an example's prompt
    score: Callable[[list[Example], list[Completions]], list[list[Score]]]  # [groups][rollouts]
    policy: Model
    reference: Model  # the base model, without adapters; to make it follow the policy, see `adapters.frozen_copy`
    sampler: GroupSampler  # samples from `policy` itself, so it never lags behind an update
    optimizer: Optimizer
    algorithm: Algorithm = field(default_factory=Algorithm)
    rearrange: Callable[..., list[Example]] = lambda shuffled, rng: shuffled  # may change an epoch's order

    def sample(self, examples: list[Example], seed: Sequence[int]) -> list[Group]:
        """Sample a group of completions for each example, and score them."""
        prompts = [self.encode(example) for example in examples]
        completions = self.sampler(prompts, self.config.rollouts_per_prompt, seed)
        scores = self.score(examples, completions)
        return [Group(*parts) for parts in zip(examples, prompts, completions, scores, strict=True)]

    @retry_if_out_of_memory
    def learn(self, groups: list[Group], advantages: Tensor, step: int) -> dict[str, float]:
        """Update the policy, given `advantages` [groups, rollouts], and return the metrics for the log."""
        config, meters = self.config, Meters()
        splits = np.array_split(range(len(groups)), min(config.minibatches, len(groups)))
        minibatches = [list(self.micro_batches([groups[g] for g in split], advantages[split])) for split in splits]
        # The first minibatch gets its old log-probabilities in `forward`. The others need theirs before any update.
        for part in chain(*minibatches[1:]):
            with torch.no_grad():
                part.set_old_if_unknown(Predictions(self.policy, part.batch, config.temperature).log_probs)

        for _ in range(config.updates_per_batch):
            for minibatch in minibatches:
                for part in minibatch:
                    loss, measures = grpo_loss(self.forward(part), part.weights, config.beta, self.algorithm)
                    loss.backward()
                    meters.add(loss, measures, part.mask)
                grad_norm = self.optimizer.step(step)  # the step's number decides the learning rate
                meters.grad_norms.append(grad_norm)
        return meters.means()

    def forward(self, part: MicroBatch) -> Tokens:
        """Run the reference and the policy on a micro-batch, to get all that the loss needs."""
        config = self.config
        # The reference runs first, so that its peak memory does not add to the policy's activations.
        reference = part.run_reference() if config.beta else None
        policy = Predictions(self.policy, part.batch, config.temperature)
        if reference and config.kl == "summed":
            log_probs, summed_kl = policy.log_probs_and_kl(reference)
        else:
            log_probs, summed_kl = policy.log_probs, None
        # Before the first update the policy is still the one that sampled, so `old` is just these log-probabilities.
        part.set_old_if_unknown(log_probs.detach())
        return Tokens(
            policy=log_probs * part.mask,
            old=part.old * part.mask,
            mask=part.mask,
            advantages=part.advantages,
            summed_kl=summed_kl,
            compute_reference=lambda: part.run_reference().log_probs,
            compute_entropy=policy.entropy,
        )

    def micro_batches(self, groups: list[Group], advantages: Tensor) -> Iterator[MicroBatch]:
        """Split a minibatch into parts that each hold about `token_budget` tokens."""
        config, device = self.config, self.policy.device
        masks = [self.loss_masks(group) for group in groups]  # [groups][rollouts][tokens]
        lengths = torch.tensor([int(sum(mask)) for mask in chain(*masks)])
        # The loss weights come from the whole minibatch, with any skipped groups, so micro-batching changes nothing.
        weights = self.algorithm.weights(lengths, config.max_new_tokens).reshape(advantages.shape).tolist()
        by_token = token_advantages(groups, advantages)

        kept = list(range(len(groups)))
        if config.skip_flat_groups:  # a flat group has equal rewards, so skipping it drops only its KL term
            has_advantage = [any(chain(*group)) for group in by_token]  # a script may give a flat group some
            kept = [g for g in kept if not groups[g].flat or has_advantage[g]]
        rollouts = [(g, r) for g in distributed.share(kept) for r in range(advantages.shape[1])]
        pairs = [(groups[g].prompt, groups[g].completions[r]) for g, r in rollouts]

        for batch in pack_completions(pairs, config.token_budget, device):
            members = [rollouts[index] for index in batch.completion_indices]
            yield MicroBatch(
                batch,
                mask=padded([masks[g][r] for g, r in members], device, bool),
                advantages=padded([by_token[g][r] for g, r in members], device),
                weights=upload(np.array([weights[g][r] for g, r in members], np.float32), device),
                old=padded([groups[g].given_old(r) for g, r in members], device),
                run_reference=cache(partial(Predictions, self.reference, batch, config.temperature)),
            )

    def loss_masks(self, group: Group) -> list[list[bool]]:
        """For each completion, which tokens the loss counts. The stop token counts, so that the model learns to end."""
        masks = list(group.trained or ([True] * len(completion) for completion in group.completions))
        for r, completion in enumerate(group.completions):
            if self.algorithm.ignore_cut_off and not self.sampler.ended(completion):
                masks[r] = [False] * len(completion)
        return masks

    def examples_at(self, step: int, count: int) -> list[Example]:
        """The `count` examples of a step. Each epoch has its own shuffle, which only the seed decides."""
        first_epoch, start = divmod((step - 1) * count, len(self.examples))
        order: list[Example] = []
        for epoch in range(first_epoch, step * count // len(self.examples) + 1):
            # The sampler's seeds have the step in second place, and steps start at 1, so the 0 avoids those seeds.
            rng = np.random.default_rng((self.config.seed, 0, epoch))
            order += self.rearrange([self.examples[index] for index in rng.permutation(len(self.examples))], rng)
        return order[start : start + count]

    def seed_for(self, step: int, turn: int = 0) -> tuple[int, ...]:
        """The seed follows from the step, so a resumed run samples the same. To sample again, give another `turn`."""
        seed = (self.config.seed, step, distributed.rank())
        return (*seed, turn) if turn else seed


def sample_and_score(trainer: Trainer, step: int, examples: list[Example] | None = None, turn: int = 0) -> list[Group]:
    """The groups for the step's examples, or for those that a script chooses."""
    if examples is None:  # under torchrun, each process takes its share
        examples = distributed.share(trainer.examples_at(step, trainer.config.prompts_per_step))
    return trainer.sample(examples, trainer.seed_for(step, turn)) if examples else []


def rewards_of(groups: list[Group]) -> Tensor:
    """The rewards [groups, rollouts], with NaN for each None."""
    if not groups:
        raise RewardError("the script's `collect` returned no group")
    rewards = torch.from_numpy(np.array([group.rewards for group in groups], dtype=float))
    if rewards.isnan().all():
        reason = getattr(groups[0].scores[0], "reason", "") or "each reward is None"
        raise RewardError(f"no completion of the step could be scored: {reason}")
    return rewards


@dataclass
class MicroBatch:
    """As many completions as fit in memory at once."""

    batch: Batch  # their tokens and their prompts, as the model reads them
    mask: Tensor  # [completions, tokens], true for the tokens that the loss counts
    advantages: Tensor  # [completions, 1], or [completions, tokens]
    weights: Tensor  # [completions]; in GRPO, 1 / (the number of completions * this one's length)
    old: Tensor  # [completions, tokens], log-probabilities under the policy that sampled; NaN until they are known
    run_reference: Callable[[], Predictions]  # the reference's forward pass; a second call reuses the result

    def set_old_if_unknown(self, log_probs: Tensor) -> None:
        self.old = torch.where(self.old.isnan(), log_probs, self.old)


@dataclass(frozen=True)
class Group:
    """One prompt, its completions and their scores."""

    example: Example
    prompt: Ids
    completions: Completions
    scores: list[Score]

    # A default run sets none of the fields below. They are for a script's own `collect`: see docs/hacking.md.
    trained: list[list[bool]] | None = None  # [rollouts][tokens]; false where, say, a tool wrote the token
    advantages: list[list[float]] | None = None  # [rollouts][tokens], in place of those that the rewards give
    old: Sequence[list[float] | None] | None = None  # log-probabilities of completions that another policy sampled
    supplied: Collection[int] = ()  # indices of completions that the script put in; the log's means skip them
    first_drawn: Group | None = None  # if resampling replaced a group: the original, which the log reports

    @property
    def rewards(self) -> list[float | None]:
        return [getattr(score, "reward", score) for score in self.scores]

    @property
    def flat(self) -> bool:
        """Whether its rewards are all equal, so that no completion did better than another."""
        return len(set(self.rewards) - {None}) < 2

    def given_old(self, rollout: int) -> list[float]:
        given = self.old[rollout] if self.old else None
        return given or [nan] * len(self.completions[rollout])


def token_advantages(groups: list[Group], advantages: Tensor) -> list[list[list[float]]]:
    """[groups][rollouts][1], to broadcast over the tokens; or [groups][rollouts][tokens], if a group gives its own."""
    if not any(group.advantages for group in groups):
        return advantages[:, :, None].tolist()
    return [
        group.advantages or [[value] * len(ids) for value, ids in zip(values, group.completions, strict=True)]
        for group, values in zip(groups, advantages.tolist(), strict=True)
    ]
