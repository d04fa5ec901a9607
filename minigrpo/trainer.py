"""The GRPO loop: sample groups, score them, compare siblings, and move the policy toward the better ones.

examples/plain_grpo.py is the same algorithm on one page. Read on in grpo.py, sampler.py, model.py and batch.py.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from math import nan

import numpy as np
import torch
from torch import Tensor

from .backend import processes
from .backend.meters import Tally
from .backend.optimizer import Optimizer
from .batch import Batch, Ids, Predictions, Targets, pack, padded, upload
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
    # Only a `collect` of your own, or `resample`, gives these. The first three are [rollouts][tokens].
    trained: list[list[bool]] | None = None  # false for tokens that the model did not write, such as a tool's reply
    advantages: list[list[float]] | None = None  # in place of those that the rewards give
    old: Sequence[list[float] | None] | None = None  # log-probabilities under whoever drew them; None is the policy
    supplied: Collection[int] = ()  # the completions that the policy did not draw, which the log's measures leave out
    first_drawn: "Group | None" = None  # the group whose place this one took, and which the log measures

    @property
    def rewards(self) -> list[float | None]:
        return [score.reward for score in self.scores]

    @property
    def flat(self) -> bool:
        """Whether all its rewards are equal, so that no completion did better than another."""
        return len(set(self.rewards) - {None}) < 2

    def given_old(self, r: int) -> list[float]:
        return (self.old and self.old[r]) or [nan] * len(self.completions[r])


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """As many completions as fit in memory at once, with all that the loss needs to know about them."""

    batch: Batch  # their tokens and their prompts', as the model reads them
    targets: Targets
    mask: Tensor  # [completions, tokens], true for the tokens that the loss counts
    advantages: Tensor  # [completions, 1], or [completions, tokens]
    weights: Tensor  # [completions], of each one's tokens; in GRPO, 1 / (the update's completions * its length)
    given_old: Tensor  # [completions, tokens], from `Group.old`; NaN where today's policy drew the token
    reference: Callable[[], Predictions]  # the reference model's pass, made at most once

    @cached_property
    def reference_log_probs(self) -> Tensor:
        return self.reference().log_probs()

    def old(self, sampling_policy: Tensor) -> Tensor:
        """Log-probabilities under whoever drew each token: the policy before its updates, unless a group says."""
        return torch.where(self.given_old.isnan(), sampling_policy, self.given_old) * self.mask


@dataclass(frozen=True)
class Step:
    """What one turn of the loop did."""

    number: int
    groups: list[Group]
    advantages: Tensor  # [groups, rollouts], where rollouts is the number of completions in a group
    metrics: dict[str, float]


def sample_and_score(
    trainer: "Trainer", step: int, examples: list[Example] | None = None, turn: int = 0
) -> list[Group]:
    """The usual way to collect groups: for the step's own examples, unless others are given."""
    examples = trainer.examples_for(step) if examples is None else examples
    if not examples:
        return []
    prompts = [trainer.encode(example) for example in examples]
    completions = trainer.sampler(prompts, trainer.config.rollouts_per_prompt, trainer.seed_for(step, turn))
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
    load_reference: Callable[[], Model]  # loads it once, and at beta 0 only if a loss asks for it
    sampler: GroupSampler  # holds the policy itself, so it cannot lag behind an update
    optimizer: Optimizer
    schedule: Callable[[int], float]  # the share of the learning rate that each step uses

    @property
    def reference(self) -> Model:
        return self.load_reference()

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
        """Take an optimiser step on each minibatch of the groups, and go through them `updates_per_batch` times."""
        config, tally = self.config, Tally()
        cuts = np.array_split(range(len(groups)), min(config.minibatches, len(groups)))
        minibatches = [list(self.micro_batches([groups[g] for g in cut], advantages[cut])) for cut in cuts]
        with torch.no_grad():  # the first update will change the policy that sampled
            later = [part for minibatch in minibatches[1:] for part in minibatch]
            old = {part: part.old(self.predict(part).log_probs()) for part in later}

        for minibatch in minibatches * config.updates_per_batch:
            for part in minibatch:
                tokens = self.tokens(part, old.get(part))
                old[part] = tokens.old
                loss, measures = grpo_loss(tokens, part.weights, config.beta, self.algorithm)
                loss.backward()  # the micro-batches' gradients add up
                tally.add(loss, measures, part.mask)
            grad_norm = self.optimizer.step(self.schedule(step))  # applies the gradients, and clears them
            tally.grad_norms.append(grad_norm)
        return tally.means()

    def tokens(self, part: MicroBatch, old: Tensor | None) -> Tokens:
        """The policy's pass over a micro-batch. In a step's first update there is no `old`: it is this very pass."""
        predictions = self.predict(part)
        if self.config.beta and self.config.kl == "summed":
            new, kl = predictions.log_probs_and_kl(part.reference())
        else:
            new, kl = predictions.log_probs(), None
        old = part.old(new.detach()) if old is None else old
        mask = part.mask
        return Tokens(new * mask, old, mask, part.advantages, lambda: part.reference_log_probs, predictions.entropy, kl)

    def predict(self, part: MicroBatch) -> Predictions:
        return Predictions(self.policy, part.batch, part.targets, self.config.temperature)

    def micro_batches(self, groups: list[Group], advantages: Tensor) -> Iterator[MicroBatch]:
        """Cut one update's completions into parts of about `token_budget` tokens."""
        config, device = self.config, self.policy.device
        trained = [self.trained_tokens(group) for group in groups]  # [groups][rollouts][tokens]
        lengths = torch.tensor([int(sum(tokens)) for siblings in trained for tokens in siblings])
        # The weights are fixed for the whole update, so that the loss does not depend on the cut.
        weights = self.algorithm.weights(lengths, config.max_new_tokens).reshape(advantages.shape).numpy()
        by_token = token_advantages(groups, advantages)

        kept = [(g, r) for g in self.worth_learning(groups, by_token) for r in range(advantages.shape[1])]
        completions = [groups[g].completions[r] for g, r in kept]
        # The last token is only predicted, so the model need not read it.
        sequences = [groups[g].prompt + groups[g].completions[r][:-1] for g, r in kept]

        for batch in pack(sequences, config.token_budget, device):
            members = [kept[index] for index in batch.paths]
            targets = batch.targets(completions)
            reference = cache(partial(self.reference_pass, batch, targets))
            if config.beta:  # now, while the policy's pass takes no memory
                reference()
            yield MicroBatch(
                batch,
                targets,
                mask=padded([trained[g][r] for g, r in members], device, bool),
                advantages=padded([by_token[g][r] for g, r in members], device),
                weights=upload(np.array([weights[g, r] for g, r in members]), device),
                given_old=padded([groups[g].given_old(r) for g, r in members], device),
                reference=reference,
            )

    def reference_pass(self, batch: Batch, targets: Targets) -> Predictions:
        """It is frozen, so this records no gradient."""
        return Predictions(self.reference, batch, targets, self.config.temperature)

    def trained_tokens(self, group: Group) -> list[list[bool]]:
        """For each completion, which tokens the loss counts. The stop token is one: the model must learn to end."""
        masks = list(group.trained or ([True] * len(completion) for completion in group.completions))
        for r, completion in enumerate(group.completions):
            if self.algorithm.ignore_cut_off and not self.ended(completion):
                masks[r] = [False] * len(completion)
        return masks

    def worth_learning(self, groups: list[Group], advantages: list[list[list[float]]]) -> list[int]:
        """The indices of the groups to learn from."""
        wanted = list(range(len(groups)))
        if self.config.skip_flat_groups:  # only their KL term is lost, unless `advantages` of your own are not 0 there
            wanted = [g for g in wanted if not groups[g].flat or any(map(any, advantages[g]))]
        return processes.share(wanted)

    # Under torchrun each process samples its `share` of the prompts, is told all the groups, and learns from its share
    # of those. A single process takes everything, and has rank 0.

    def examples_for(self, step: int) -> list[Example]:
        c = self.config
        return processes.share(examples_at(self.examples, step, c.prompts_per_step, c.seed, c.prompts_per_topic))

    def seed_for(self, step: int, turn: int = 0) -> tuple[int, ...]:
        """Random draws follow from the step, so a resumed run makes the same ones. Each `turn` within it has others."""
        seed = (self.config.seed, step, processes.rank())
        return (*seed, turn) if turn else seed


def token_advantages(groups: list[Group], advantages: Tensor) -> list[list[list[float]]]:
    """[groups][rollouts][tokens]; or [groups][rollouts][1], unless some group brings its own."""
    if not any(group.advantages for group in groups):
        return advantages[:, :, None].tolist()
    return [
        group.advantages or [[value] * len(ids) for value, ids in zip(siblings, group.completions, strict=True)]
        for group, siblings in zip(groups, advantages.tolist(), strict=True)
    ]
