"""Log-probabilities and gradients, by the plainest route and by ours, and the inputs that they are compared on."""

from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from tiny import EOS

from minigrpo import Example, train
from minigrpo.batch import Predictions, pack_completions
from minigrpo.sampler import GroupSampler
from minigrpo.trainer import Group, Trainer, rewards_of, sample_and_score

PROMPTS = [[1, 2, 3, 4, 5, 6, 7], [1, 2, 9], [8], [1, 2, 3, 4, 5, 6, 7], [4] * 30]
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GROUPS = [
    Group(Example(""), [1, 2, 3], [[4, EOS], [4, 5, 6, EOS], [7] * 6, [EOS]], []),
    Group(Example(""), [1, 9], [[200, 201, EOS], [8] * 6, [8, EOS], [8, EOS]], []),
]
ADVANTAGES = torch.tensor([[1.0, -0.5, 0.3, -0.8], [0.0, 0.0, 0.0, 0.0]])


def next_logits(model, prompt, completion):
    ids = torch.tensor([prompt + completion])
    causal = torch.ones(1, ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
    return model.logits(model(ids, torch.arange(ids.shape[1])[None], causal))[0, len(prompt) - 1 : -1]


def separately(model, prompt, completion, temperature):
    return (next_logits(model, prompt, completion) / temperature).log_softmax(-1)[range(len(completion)), completion]


def as_trees(model, prompts, completions, temperature=1.0, budget=512):
    values = {}
    for batch in pack_completions(list(zip(prompts, completions, strict=True)), budget, model.device):
        values |= zip(batch.completion_indices, Predictions(model, batch, temperature).log_probs, strict=True)
    return [values[i][: len(completion)] for i, completion in enumerate(completions)]


def gradient(loop, advantages=ADVANTAGES, groups=GROUPS):
    """What `learn` hands to AdamW for the groups, with a policy that has left the reference."""
    torch.manual_seed(0)
    for weight in loop.reference.parameters():
        weight += 0.05 * torch.randn_like(weight)
    seen = []
    loop.optimizer.inner.step = lambda: seen.append(torch.cat([g.flatten() for g in loop.optimizer.gradients]))
    loop.learn(groups, advantages, 1)
    return seen[0]


def flat_gradient(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])


def sampler_of(model, stops, max_new_tokens, temperature=1.0, budget=512, **more):
    more = {"ended": lambda ids: ids[-1] in stops, "token_budget": budget} | more
    return GroupSampler(model=model, max_new_tokens=max_new_tokens, temperature=temperature, **more)


def sampled_one_by_one(model, prompts, rollouts, seed, stops, max_new_tokens, temperature=1.0):
    """What the sampler must give for the same random numbers, with no cache and no batch."""
    uniform = 1 - np.random.default_rng(seed).random((max_new_tokens, len(prompts), rollouts), np.float32)
    groups = [[[] for _ in range(rollouts)] for _ in prompts]
    for g, prompt in enumerate(prompts):
        for r, ids in enumerate(groups[g]):
            while len(ids) < max_new_tokens and not (ids and ids[-1] in stops):
                logits = next_logits(model, prompt, [*ids, 0])[-1].detach()
                cumulative = (logits / (temperature or 1e-9)).softmax(-1).cumsum(-1)
                ids.append(int((cumulative < float(uniform[len(ids), g, r]) * cumulative[-1]).sum()))
    return groups


class Stepped(Trainer):
    def steps(self):
        for step in range(1, self.config.steps + 1):
            groups = sample_and_score(self, step)
            advantages = self.algorithm.advantages(rewards_of(groups))
            metrics = self.learn(groups, advantages, step)
            yield SimpleNamespace(number=step, groups=groups, advantages=advantages, metrics=metrics)


def built_trainer(config):
    """The trainer that train.py builds, before it opens the run's folder."""
    built = []
    with (
        patch("minigrpo.run.train.Trainer", lambda **parts: built.append(Stepped(**parts)) or built[0]),
        patch("minigrpo.run.train.Run", side_effect=InterruptedError),
        suppress(InterruptedError),
    ):
        train(config)
    return built[0]
