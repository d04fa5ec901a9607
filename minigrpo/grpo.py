"""The objective, as pure functions of tensors.

    loss = sum over completions i and their tokens t of   loss_weight[i] * (policy_loss[i, t] + beta * kl[i, t])

GRPO and its published variants differ mainly in the advantages, the policy loss and the loss weights.
In plain GRPO at a ratio of 1, the loss is near 0, since a group's advantages add up to 0. Its gradient is not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0  # far beyond any clip bound, and far from overflowing fp32


# Advantages: rewards [groups, rollouts] -> how much better each completion did than the rest of its group.
# A reward of NaN means "does not apply": it is left out of the group and has advantage 0.


def centred_advantages(rewards: Tensor) -> Tensor:
    """A = r - mean(r) within each group."""
    # Subtract the group's best first, so that equal rewards give exactly 0 and not the rounding error of their mean.
    rewards = rewards - rewards.nan_to_num(-torch.inf).amax(-1, keepdim=True)
    return (rewards - rewards.nanmean(-1, keepdim=True)).nan_to_num(0.0)


def normalised_advantages(rewards: Tensor) -> Tensor:
    """A = (r - mean(r)) / (std(r) + 1e-4) within each group, with the unbiased std."""
    centred = centred_advantages(rewards)
    count = (~rewards.isnan()).sum(-1, keepdim=True)
    variance = centred.square().sum(-1, keepdim=True) / (count - 1).clamp(min=1)
    return centred / (variance.sqrt() + 1e-4)


def tail_advantages(rewards: Tensor) -> Tensor:
    """The advantage of TailRL (Ramasubramanian et al., 2026), divided by the group's range of rewards.

    For rewards of 0 and 1 it is A = r / p - 1, where p is the group's success rate (MaxRL). That follows the gradient
    of log p, where Dr. GRPO follows that of p, so a rare success counts for much more. For rewards of 0, 30 and 100,
    it is 0.3 times that advantage for "reached 30", plus 0.7 times that for "reached 100".
    """
    known = ~rewards.isnan()
    levels = rewards.sort(-1).values  # NaN comes last
    gaps = levels.diff().nan_to_num(0.0)  # [groups, rollouts - 1]
    reached = rewards[..., None] >= levels[..., None, 1:]  # [groups, rollouts, rollouts - 1]
    success_rates = reached.sum(-2, keepdim=True) / known.sum(-1)[..., None, None]
    by_threshold = (reached / success_rates - 1) * (gaps / gaps.sum(-1, keepdim=True))[..., None, :]
    return by_threshold.nansum(-1) * known


# Policy losses: tokens -> the loss, and where it was clipped. Each is [completions, tokens], or [completions, 1].


@dataclass(frozen=True)
class Tokens:
    """The inputs of the loss. Each tensor is [completions, tokens], and log-probabilities are 0 outside `mask`."""

    policy: Tensor  # log-probabilities under the model being trained, with a gradient
    old: Tensor  # log-probabilities under the policy that sampled the completions
    mask: Tensor  # true for the tokens that are trained on, and false in padding
    advantages: Tensor  # [completions, 1]; or [completions, tokens], where groups give one for each token
    compute_reference: Callable[[], Tensor]
    compute_entropy: Callable[[], Tensor]
    summed_kl: Tensor | None = None  # KL(reference || policy) over the whole vocabulary; if None, the loss uses `k3`

    @cached_property
    def reference(self) -> Tensor:
        """Log-probabilities under the reference model. Computed only when asked for."""
        return self.compute_reference() * self.mask

    @cached_property
    def entropy(self) -> Tensor:
        """-sum of p log p over the vocabulary, under the policy and with a gradient. Computed only when asked for."""
        return self.compute_entropy() * self.mask


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """-min(ratio * A, clip(ratio, 1 - low, 1 + high) * A), and where the clip took the gradient away."""
    unclipped, with_clip = ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(unclipped, with_clip), with_clip < unclipped


def token_ratio_loss(tokens: Tokens, low: float, high: float) -> tuple[Tensor, Tensor]:
    """GRPO: clip each token's ratio policy / old."""
    return clipped(bounded_exp(tokens.policy - tokens.old), tokens.advantages, low, high)


def sequence_ratio_loss(tokens: Tokens, low: float, high: float) -> tuple[Tensor, Tensor]:
    """GSPO: clip one ratio for the whole completion, the geometric mean of its tokens' ratios."""
    log_ratios = (tokens.policy - tokens.old) * tokens.mask
    mean = log_ratios.sum(-1, keepdim=True) / tokens.mask.sum(-1, keepdim=True).clamp(min=1)
    return clipped(bounded_exp(mean), tokens.advantages, low, high)


def capped_weight_loss(tokens: Tokens, low: float, high: float) -> tuple[Tensor, Tensor]:
    """CISPO: -min(ratio, high) * A * log policy. The ratio is detached, so every token keeps a gradient."""
    ratio = bounded_exp(tokens.policy - tokens.old).detach()
    return -ratio.clamp(max=high) * tokens.advantages * tokens.policy, ratio > high


# Loss weights: lengths [completions] of a whole minibatch -> the weight of each completion's tokens.


def mean_of_completions(lengths: Tensor, max_new_tokens: int) -> Tensor:
    """Every completion counts the same, so the tokens of a long one count less."""
    return 1 / (len(lengths) * lengths.clamp(min=1))


def mean_of_tokens(lengths: Tensor, max_new_tokens: int) -> Tensor:
    """Every token counts the same."""
    return 1 / lengths.sum().clamp(min=1).expand_as(lengths)


def constant_weight(lengths: Tensor, max_new_tokens: int) -> Tensor:
    """Dr. GRPO: divide by a constant, so that no length affects the weights."""
    return torch.full(lengths.shape, 1 / (len(lengths) * max_new_tokens))


Advantages = Callable[[Tensor], Tensor]
Measures = dict[str, Tensor]  # for the log: by name, a value for each token
PolicyLoss = Callable[[Tokens, float, float], tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Measures]]


@dataclass(frozen=True)
class Algorithm:
    """The defaults are GRPO as in DeepSeekMath."""

    advantages: Advantages = normalised_advantages
    policy_loss: PolicyLoss = token_ratio_loss
    weights: Callable[[Tensor, int], Tensor] = mean_of_completions
    clip_low: float = 0.2  # a ratio is clipped to [1 - clip_low, 1 + clip_high]
    clip_high: float = 0.2  # CISPO alone caps the ratio at clip_high itself
    ignore_cut_off: bool = False  # leave completions that ran into max_new_tokens out of the loss


ALGORITHMS = {
    "grpo": Algorithm(),
    "tail": Algorithm(advantages=tail_advantages, weights=mean_of_tokens),
    "dr_grpo": Algorithm(advantages=centred_advantages, weights=constant_weight),
    "dapo": Algorithm(weights=mean_of_tokens, clip_high=0.28, ignore_cut_off=True),
    "gspo": Algorithm(policy_loss=sequence_ratio_loss, clip_low=3e-4, clip_high=4e-4),
    "cispo": Algorithm(policy_loss=capped_weight_loss, weights=mean_of_tokens, clip_high=5.0),
}


def k3(policy: Tensor, reference: Tensor) -> Tensor:
    """The paper's KL estimate, known as k3: x - log x - 1, where x is the ratio reference / policy.

    Its value estimates KL(policy || reference), but with the samples held fixed, its expected gradient is that of
    KL(reference || policy). It acts only on the tokens that were sampled, so it hardly brings back a token that the
    policy has stopped sampling. The default, `summed_kl`, acts on every token of the vocabulary.
    """
    log_ratio = (reference - policy).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def grpo_loss(tokens: Tokens, weights: Tensor, beta: float, algorithm: Algorithm) -> tuple[Tensor, Measures]:
    """One micro-batch's part of the loss, and the measures for the log."""
    policy_loss, was_clipped, *extra_measures = algorithm.policy_loss(tokens, algorithm.clip_low, algorithm.clip_high)
    kl = tokens.summed_kl
    if kl is None:
        kl = k3(tokens.policy, tokens.reference) if beta else torch.zeros_like(tokens.policy)
    loss = (weights[:, None] * (policy_loss + beta * kl) * tokens.mask).sum()
    # The mean of -log p over sampled tokens estimates the entropy, and costs nothing.
    measures = {"kl": kl, "entropy": -tokens.policy, "clip_fraction": was_clipped}
    if extra_measures:  # a script's loss may return measures of its own
        measures |= {f"loss/{name}": values for name, values in extra_measures[0].items()}
    return loss, measures
