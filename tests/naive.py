"""Log-probabilities and gradients, by the plainest route and by ours, and the inputs that they are compared on."""

import pytest
import torch
from tiny import EOS

from minigrpo import Example
from minigrpo.batch import log_probs, pack
from minigrpo.trainer import Group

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
    for part in pack([p + c[:-1] for p, c in zip(prompts, completions, strict=True)], budget, model.device):
        values |= zip(part.paths, log_probs(model, part, completions, temperature), strict=True)
    return [values[i][: len(completion)] for i, completion in enumerate(completions)]


def gradient(loop, advantages=ADVANTAGES, groups=GROUPS):
    """What `learn` hands to AdamW for the groups, with a policy that has left the reference."""
    torch.manual_seed(0)
    for weight in loop.reference.parameters():
        weight += 0.05 * torch.randn_like(weight)
    seen = []
    loop.optimizer.rule.step = lambda: seen.append(torch.cat([g.flatten() for g in loop.optimizer.gradients]))
    loop.learn(groups, advantages, 1)
    return seen[0]


def flat_gradient(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])
