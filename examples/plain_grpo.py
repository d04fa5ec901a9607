"""GRPO on one page. A tiny model learns, from rewards alone, to reverse three digits and stop: `123=` -> `321.`"""

from copy import deepcopy

import torch
from torch import Tensor, nn

LETTERS, EQUALS, STOP = "0123456789=.", 10, 11  # a token is an index into LETTERS
LENGTH = 4  # of a prompt, and of the right answer
STEPS = 300
PROMPTS = 32  # in a step
GROUP = 8  # completions of each prompt
UPDATES = 2  # optimizer steps on them
CLIP = 0.2  # a ratio is clipped this far from 1
BETA = 0.04  # the weight of the KL penalty
LEARNING_RATE = 2e-3


class TinyModel(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.randn(2 * LENGTH, len(LETTERS), width) / 3)  # for each letter in each place
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, len(LETTERS)))

    def forward(self, tokens: Tensor) -> Tensor:  # [rows, tokens] -> logits of each next token [rows, tokens, letters]
        vectors = self.vectors[torch.arange(tokens.shape[1]), tokens]  # [rows, tokens, width]
        return self.head(vectors.cumsum(1))  # a running sum stands in for attention


def random_prompts(count: int) -> Tensor:
    return torch.cat([torch.randint(10, (count, 3)), torch.full((count, 1), EQUALS)], dim=1)


def sample(model: nn.Module, prompts: Tensor) -> tuple[Tensor, Tensor]:
    """Completions [rows, tokens], and a mask that is true up to and including each one's first stop token."""
    tokens = prompts
    for _ in range(LENGTH):
        probabilities = model(tokens)[:, -1].detach().softmax(-1)
        tokens = torch.cat([tokens, torch.multinomial(probabilities, 1)], dim=1)
    completions = tokens[:, LENGTH:]
    stops_before = (completions == STOP).cumsum(1) - (completions == STOP).int()
    return completions, stops_before == 0


def score(prompts: Tensor, completions: Tensor, mask: Tensor) -> Tensor:
    """The share of the right answer's tokens that a completion has in their places: [rows]."""
    right = torch.cat([prompts[:, :3].flip(1), torch.full((len(prompts), 1), STOP)], dim=1)
    return ((completions == right) & mask).float().mean(1)


def normalise(rewards: Tensor) -> Tensor:
    """Rewards [prompts, group] -> advantages [rows, 1]: how much better each did than the others of its group."""
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)


def log_probs(model: nn.Module, prompts: Tensor, completions: Tensor) -> Tensor:
    """log p(token | all before it) for each token of the completions: [rows, tokens]."""
    logits = model(torch.cat([prompts, completions], dim=1))[:, LENGTH - 1 : -1]  # each is predicted one place early
    return logits.log_softmax(-1).gather(-1, completions[..., None]).squeeze(-1)


def loss(policy: Tensor, old: Tensor, reference: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    """Minus the paper's objective. The first three are log-probabilities, and only `policy` has a gradient."""
    ratio = (policy - old).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    kl = (reference - policy).exp() - (reference - policy) - 1
    per_completion = ((gain - BETA * kl) * mask).sum(1) / mask.sum(1)
    return -per_completion.mean()


def show(title: str, model: nn.Module, prompts: Tensor) -> None:
    completions, mask = sample(model, prompts)
    texts = ["".join(LETTERS[token] for token in [*prompts[row], *completions[row][mask[row]]]) for row in range(6)]
    print(f"{title}: {(score(prompts, completions, mask) == 1).float().mean():.0%} right, such as", *texts)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, test_prompts = TinyModel(), random_prompts(500)
    reference_model, optimizer = deepcopy(model), torch.optim.Adam(model.parameters(), LEARNING_RATE)
    show("before", model, test_prompts)
    for _ in range(STEPS):
        prompts = random_prompts(PROMPTS).repeat_interleave(GROUP, dim=0)  # [rows, LENGTH], rows = PROMPTS * GROUP
        completions, mask = sample(model, prompts)  # 1. Sample a group of completions for each prompt.
        rewards = score(prompts, completions, mask)  # 2. Score them.
        advantages = normalise(rewards.view(PROMPTS, GROUP))  # 3. Compare each with its group.
        old = log_probs(model, prompts, completions).detach()
        reference = log_probs(reference_model, prompts, completions).detach()
        for _ in range(UPDATES):  # 4. Make the better ones more likely. The clip can act from the second update.
            optimizer.zero_grad()
            loss(log_probs(model, prompts, completions), old, reference, advantages, mask).backward()
            optimizer.step()
    show("after", model, test_prompts)
