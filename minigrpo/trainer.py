"""The GRPO loop: sample groups, score them, compare siblings, and move the policy toward the better ones.

Read on in this order: grpo.py (the objective), batch.py, sampler.py, model.py.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .backend import processes
from .backend.device import clock
from .backend.optimizer import Optimizer
from .batch import log_probs, pack
from .config import Config
from .grpo import Algorithm, Tokens, objective
from .model import Model
from .sampler import Sampler
from .task import Example, Score


@dataclass(frozen=True)
class Group:
    """One prompt, its completions and their scores. `rollouts` is everywhere the number of completions in a group."""

    example: Example
    prompt: list[int]
    completions: list[list[int]]
    scores: list[Score]


@dataclass(frozen=True)
class Step:
    """What one turn of the loop did."""

    number: int
    groups: list[Group]
    advantages: Tensor  # [groups, rollouts]
    metrics: dict[str, float]


@dataclass
class Trainer:
    config: Config
    algorithm: Algorithm
    examples: Sequence[Example]
    encode: Callable[[Example], list[int]]
    score: Callable[[list[Example], list[list[list[int]]]], list[list[Score]]]  # [prompt][rollout]
    policy: Model
    reference: Model | None  # None when beta is 0
    sampler: Sampler  # holds the policy itself, so it cannot lag behind an update
    optimizer: Optimizer

    def steps(self, first: int = 1) -> Iterator[Step]:
        """The loop. Whoever iterates over it does the logging and saving."""
        config = self.config
        for step in range(first, config.steps + 1):
            started = clock()

            # 1. Sample a group of completions for each prompt. With several processes, each takes its share.
            examples = processes.share(self.examples_for(step))
            prompts = [self.encode(example) for example in examples]
            completions = self.sampler(prompts, config.rollouts_per_prompt, (config.seed, step, processes.rank()))
            sampled = clock()

            # 2. Score them.
            scores = self.score(examples, completions)
            groups = processes.gather(list(map(Group, examples, prompts, completions, scores)))
            scored = clock()

            # 3. Compare each with its siblings. The group is the baseline, so there is no value network.
            rewards = np.array([[score.reward for score in group.scores] for group in groups], dtype=float)
            advantages = self.algorithm.advantages(torch.from_numpy(rewards)).float()

            # 4. Make the better ones more likely, and the worse ones less.
            metrics = self.learn(groups, advantages, step)

            seconds = {"sample": sampled - started, "score": scored - sampled, "learn": clock() - scored}
            yield Step(step, groups, advantages, metrics | {f"{part}_seconds": s for part, s in seconds.items()})

    def learn(self, groups: list[Group], advantages: Tensor, step: int) -> dict[str, float]:
        """Take `updates_per_batch` optimiser steps on the objective, each over all the completions."""
        config, algorithm, device = self.config, self.algorithm, self.policy.device
        prompts = [group.prompt for group in groups for _ in group.completions]
        completions = [completion for group in groups for completion in group.completions]

        # Masks come from lengths, never from token ids: the stop token may be the padding token, and is trained on.
        lengths = torch.tensor([len(completion) for completion in completions])
        if algorithm.ignore_cut_off:
            lengths *= torch.tensor([completion[-1] in self.sampler.stop_ids for completion in completions])
        weights = algorithm.weights(lengths, config.max_new_tokens)

        # From here on, only this process's completions: all of them, unless it has peers or skips flat groups.
        rollouts = advantages.shape[1]
        wanted = [g for g in range(len(groups)) if advantages[g].any() or not config.skip_flat_groups]
        mine = [g * rollouts + r for g in processes.share(wanted) for r in range(rollouts)]
        prompts, completions = [prompts[i] for i in mine], [completions[i] for i in mine]
        lengths, weights, advantages = (x[mine].to(device) for x in (lengths, weights, advantages.reshape(-1, 1)))

        # Micro-batches, whose gradients add up. A completion's last token is predicted, but never read.
        sequences = [prompt + completion[:-1] for prompt, completion in zip(prompts, completions, strict=True)]
        batches = pack(sequences, config.token_budget, device)

        old: dict[int, Tensor] = {}
        reference: dict[int, Tensor] = {}
        sums = torch.zeros(4, device=device)  # over the tokens, of: KL, -log p, whether clipped, and 1
        loss_sum, norm_sum = torch.zeros(1, device=device), 0.0
        for update in range(config.updates_per_batch):
            for b, batch in enumerate(batches):
                if update == 0 and self.reference is not None:
                    with torch.no_grad():
                        reference[b] = log_probs(self.reference, batch, completions, config.temperature)
                policy = log_probs(self.policy, batch, completions, config.temperature)
                if update == 0:  # The policy is still the one that sampled: the ratio is 1, and nothing is clipped yet.
                    old[b] = policy.detach()
                here = list(batch.paths)  # the completions in this batch, in the order of `policy`'s rows
                mask = torch.arange(policy.shape[1], device=device) < lengths[here, None]
                tokens = Tokens(policy, old[b], reference.get(b, policy.detach()), mask, advantages[here])
                loss, batch_sums = objective(tokens, weights[here], config.beta, algorithm)
                loss.backward()
                sums, loss_sum = sums + batch_sums, loss_sum + loss.detach()
            norm_sum += self.optimizer.step(step)

        kl, entropy, clipped, count, total = processes.add_up(torch.cat([sums, loss_sum])).tolist()
        per_update = {"loss": total, "grad_norm": norm_sum}
        per_token = {"kl": kl, "entropy": entropy, "clip_fraction": clipped}  # entropy is the mean of -log p(sample)
        return {name: value / config.updates_per_batch for name, value in per_update.items()} | {
            name: value / max(count, 1) for name, value in per_token.items()
        }

    def examples_for(self, step: int) -> list[Example]:
        """Each pass over the data has its own shuffle. (seed, step) alone decides, so a run can resume exactly."""
        size, count = len(self.examples), self.config.prompts_per_step
        places = [divmod(place, size) for place in range((step - 1) * count, step * count)]
        shuffles = {n: np.random.default_rng((self.config.seed, 0, n)).permutation(size) for n in dict(places)}
        return [self.examples[shuffles[n][i]] for n, i in places]
