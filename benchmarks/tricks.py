"""What each speed trick saves in step 1 of a task: python -m benchmarks.tricks --task sql

Whole steps vary by a tenth, which would hide a trick. So each call that has one is timed with it and without, in turn.
"""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minigrpo import batch, model, sampler
from minigrpo.backend import fast_sampler
from minigrpo.backend.allocator import tune_allocator
from minigrpo.backend.device import clock
from minigrpo.backend.fast_sampler import FastSampler
from minigrpo.backend.products import Matrix, with_matrices
from minigrpo.backend.texts import Texts
from minigrpo.cli import Parser, given_config
from minigrpo.evidence.tables import aligned
from minigrpo.model import Attention, Cache, rotate
from minigrpo.run.grpo_stage import build_trainer, timed_steps
from minigrpo.run.prepare import prepare
from minigrpo.run.settings import Choices
from minigrpo.trainer import Trainer

PREFILL, COMPLETE, LEARN = sampler.GroupSampler.prefill, FastSampler.complete, Trainer.learn


def unstacked(self: Attention, x: Tensor, cos: Tensor, sin: Tensor, bias: Tensor, cache: Cache | None) -> Tensor:
    arch = self.arch
    qkv = self.qkv(x).unflatten(2, (-1, arch.head_width)).transpose(1, 2)
    q, k, v = qkv.split([arch.heads, arch.kv_heads, arch.kv_heads], dim=1)
    q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
    k, v = cache.extend(k, v, bias.shape[-1]) if cache else (k, v)
    y = F.scaled_dot_product_attention(
        q, k, v, bias[:, :, :: arch.heads // arch.kv_heads], scale=arch.attention_scale, enable_gqa=True
    )
    return self.out(y.transpose(1, 2).flatten(2))


def every_pair(self: batch.Predictions) -> Tensor:
    pairs = self.targets.pair_of[self.targets.pair_of > 0] - 1
    hidden, targets = self.hidden[pairs], self.targets.tokens[pairs]
    return batch.head_log_probs(self.model, hidden, targets, self.temperature)


def all_recomputed(self: batch.Predictions) -> Tensor:
    arguments = (self.model, self.hidden, self.targets.tokens, self.temperature)
    return checkpoint(batch.head_log_probs, *arguments, use_reentrant=False)


def prompts_apart(*arguments: Any) -> None:
    with patch.object(batch, "needs_new_row", lambda *_: True):
        PREFILL(*arguments)


def full_rows(*arguments: Any) -> None:
    with patch.object(batch, "ATTENTION_PARITY", math.inf):
        LEARN(*arguments)


def in_one_block(*arguments: Any) -> None:
    with patch.object(model, "BLOCK", math.inf):
        LEARN(*arguments)


def not_prepacked(*arguments: Any) -> None:
    with patch.object(fast_sampler, "prepacked", lambda layer: layer):
        COMPLETE(*arguments)


def every_sibling(*arguments: Any) -> None:
    def step(_: Texts, fast: FastSampler, state: sampler.State) -> None:
        fast.step(state, int(state.cursor) + state.token.shape[1])

    with patch.multiple(Texts, step=step, drop_finished=lambda *_: None):
        COMPLETE(*arguments)


def plain(layer: Matrix) -> nn.Linear:
    linear = nn.Linear(1, 1)
    linear.weight, linear.bias = layer.weight, layer.bias  # type: ignore[assignment]
    return linear


def sampled_from_fp32(self: FastSampler, *arguments: Any) -> None:
    COMPLETE(replace(self, model=with_matrices(self.model, plain)), *arguments)


def learnt_from_fp32(self: Trainer, *arguments: Any) -> None:
    reference = cache(lambda: with_matrices(self.reference, plain))
    LEARN(replace(self, policy=with_matrices(self.policy, plain), load_reference=reference), *arguments)


# A trick -> the method that has it, and a version without it.
TRICKS: dict[str, tuple[type, str, Callable[..., Any]]] = {
    "prepacked matrices": (FastSampler, "complete", not_prepacked),
    "each unfinished text once": (FastSampler, "complete", every_sibling),
    "fp16 copy in sampling": (FastSampler, "complete", sampled_from_fp32),
    "fp16 copy in learning": (Trainer, "learn", learnt_from_fp32),
    "prompts share their opening": (FastSampler, "prefill", prompts_apart),
    "stacked heads": (Attention, "forward", unstacked),
    "a pair is computed once": (batch.Predictions, "log_probs", every_pair),
    "the last logits are kept": (batch.Predictions, "log_probs", all_recomputed),
    "attention in blocks": (Trainer, "learn", in_one_block),
    "long rows are split": (Trainer, "learn", full_rows),
}


def seconds(function: Callable[..., Any], owner: Any, *arguments: Any) -> float:
    """Of one call, and of its own part of the backward pass."""

    def leaf(value: Any) -> Any:
        return value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value

    if isinstance(owner, batch.Predictions):
        owner = copy(owner)
        owner.hidden = leaf(owner.hidden)
    started, result = clock(), function(owner, *map(leaf, arguments))
    if isinstance(result, Tensor) and result.requires_grad:
        result.sum().backward()
    return clock() - started


def saved_seconds(trainer: Trainer, kind: type, method: str, without: Callable[..., Any]) -> list[float]:
    """In each call of the method."""
    fast, saved = getattr(kind, method), []

    def both(*arguments: Any) -> Any:
        times = [seconds(function, *arguments) for function in (fast, without, without, fast)]
        saved.append((times[1] + times[2] - times[0] - times[3]) / 2)
        return fast(*arguments)

    with patch.object(kind, method, both):
        if issubclass(kind, FastSampler):
            trainer.collect(trainer, 1)
        else:
            next(trainer.steps())
    return saved


def main() -> None:
    tune_allocator()
    parser = Parser("--task NAME [flags]", str(__doc__))
    parser.add_argument("--tricks", nargs="+", choices=TRICKS, default=list(TRICKS))
    flags = parser.flags(None)
    trainer = build_trainer(prepare(Choices(given_config(flags), flags.get("config"))))
    trainer.schedule = lambda step: 0.0  # every repeat of the step is then the same
    next(trainer.steps())  # warms up
    step = next(timed_steps(trainer, first=1)).metrics["seconds"]
    rows = [[f"a step takes {step:.1f} s", "saves", "of a step"]]
    for name in flags["tricks"]:
        saved = saved_seconds(trainer, *TRICKS[name])
        rows.append([name, f"{sum(saved):.1f} s", f"{sum(saved) / step:.1%}"] if saved else [name, "not called", ""])
    print(aligned(rows))


if __name__ == "__main__":
    main()
