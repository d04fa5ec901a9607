"""The loop, on a tiny model."""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from helpers import ROOT, torchrun
from naive import ADVANTAGES, GROUPS, cuda, flat_gradient, gradient, next_logits, separately
from tiny import write_model

from minigrpo import UserError, train
from minigrpo.grpo import ALGORITHMS
from minigrpo.huggingface import load_model
from minigrpo.trainer import sample_and_score


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_tiny_model_learns_a_toy_reward(trainer, device, precision):
    steps = trainer(steps=30, device=device, precision=precision).steps()
    rewards = [fmean(score.reward for group in step.groups for score in group.scores) for step in steps]
    assert rewards[0] < 0.25 and fmean(rewards[-3:]) > 0.8


@pytest.mark.parametrize("tied", [False, True])
def test_the_gradient_is_the_papers_on_the_sampled_ids_and_their_stop_token(trainer, tmp_path, tied):
    loop = trainer(
        model=str(write_model(tmp_path / "model", tie_word_embeddings=tied)),
        max_grad_norm=1e9,
        temperature=0.8,
        beta=0.5,
    )
    ours, loss = gradient(loop), 0
    for group, advantages in zip(GROUPS, ADVANTAGES, strict=True):
        for completion, advantage in zip(group.completions, advantages, strict=True):
            policy, reference = (separately(m, group.prompt, completion, 0.8) for m in (loop.policy, loop.reference))
            kl = (reference - policy).exp() - (reference - policy) - 1
            loss += (0.5 * kl - advantage * policy).mean() / 8
    torch.testing.assert_close(ours, flat_gradient(loss, loop.policy), atol=2e-5 if tied else 1e-6, rtol=1e-4)


@pytest.mark.parametrize("chunk", [5, 1024])
def test_the_summed_kl_is_that_of_the_reference_from_the_policy_over_every_token(trainer, monkeypatch, chunk):
    monkeypatch.setattr("minigrpo.batch.HEAD_CHUNK", chunk)
    loop = trainer(kl="summed", max_grad_norm=1e9, temperature=0.8, beta=0.5)
    ours, loss = gradient(loop), 0
    for group, advantages in zip(GROUPS, ADVANTAGES, strict=True):
        for completion, advantage in zip(group.completions, advantages, strict=True):
            logits = (next_logits(model, group.prompt, completion) / 0.8 for model in (loop.reference, loop.policy))
            kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in logits))
            loss += (0.5 * kl - advantage * separately(loop.policy, group.prompt, completion, 0.8)).mean() / 8
    torch.testing.assert_close(ours, flat_gradient(loss, loop.policy), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(("minibatches", "repeats"), [(1, 2), (4, 1), (2, 2)])
def test_every_update_of_a_batch_is_that_of_a_naive_loop(trainer, minibatches, repeats):
    settings = {"learning_rate": 0.01, "max_grad_norm": 1e9, "beta": 0.5, "token_budget": 60, "temperature": 0.8}
    loop = trainer(minibatches=minibatches, updates_per_batch=repeats, rollouts_per_prompt=4, **settings)
    naive, ours, step = load_model(Path(loop.config.model)), [], loop.optimizer.inner.step
    loop.optimizer.inner.step = lambda: (
        ours.append(torch.cat([g.flatten() for g in loop.optimizer.gradients])) or step()
    )
    groups, advantages = sample_and_score(loop, 1), torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    metrics = loop.learn(groups, advantages, step=1)

    pairs = [(group.prompt, completion) for group in groups for completion in group.completions]
    olds = [separately(naive, *pair, 0.8).detach() for pair in pairs]  # at step 1 these are the reference's too
    adamw, clipped, losses = torch.optim.AdamW(naive.parameters(), lr=0.01, weight_decay=0), 0, []
    for update, members in enumerate(torch.arange(16).view(minibatches, -1).tolist() * repeats):
        loss = 0
        for n in members:
            ratio, advantage = (separately(naive, *pairs[n], 0.8) - olds[n]).exp(), advantages.flatten()[n]
            free, bounded = ratio * advantage, ratio.clamp(0.8, 1.2) * advantage
            kl = 1 / ratio + ratio.log() - 1
            loss += (0.5 * kl - torch.minimum(free, bounded)).mean() / len(members)
            clipped += int((bounded < free).sum())
        adamw.zero_grad()
        loss.backward()
        theirs = torch.cat([weight.grad.flatten() for weight in naive.parameters()])
        assert (ours[update] - theirs).norm() < 1e-3 * theirs.norm()
        adamw.step()
        losses.append(loss.item())
    tokens = repeats * sum(len(completion) for _, completion in pairs)
    assert len(ours) == len(losses) and metrics["loss"] == pytest.approx(fmean(losses), abs=1e-4)
    assert 0 < clipped < tokens and metrics["clip_fraction"] == pytest.approx(clipped / tokens)


def test_more_minibatches_than_groups_are_refused(config):
    with pytest.raises(UserError, match="--minibatches 5 needs as many groups"):
        train(config(minibatches=5))


def test_the_loss_gets_the_ids_that_were_sampled(trainer):
    loop = trainer(steps=1)
    sampled = loop.sampler([loop.encode(example) for example in loop.examples_at(1, 4)], 8, (0, 1, 0))
    loop.learn = lambda groups, *_: {"same": [group.completions for group in groups] == sampled}
    assert next(loop.steps()).metrics["same"]
    assert any(128 <= token < 256 for group in sampled for ids in group for token in ids)  # these are no text


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_gradient_does_not_depend_on_the_micro_batches(trainer, algorithm):
    whole, *cut = (gradient(trainer(algorithm=algorithm, token_budget=budget)) for budget in (512, 12, 1))
    torch.testing.assert_close(cut, [whole, whole], atol=1e-6, rtol=1e-4)


TWO_PROCESSES = """
import sys, torch, weakref
from naive import built_trainer, gradient
from minigrpo import Config, distributed
from minigrpo.backend.device import joined
with joined("cpu"):
    group = weakref.ref(torch.distributed.group.WORLD)
    for skip in (False, True):
        config = Config(task="toy.py", model=sys.argv[1], device="cpu", precision="fp32", algorithm="dapo",
                        recipe="paper", skip_flat_groups=skip)
        torch.save(gradient(built_trainer(config)), f"{sys.argv[2]}/{skip}-{distributed.rank()}.pt")
assert group() is None, "the group's threads would outlive the interpreter"
"""


def test_two_processes_give_the_gradient_of_one_though_one_has_only_a_flat_group(trainer, tiny, tmp_path):
    torchrun(
        "--no-python",
        sys.executable,
        "-c",
        f"import sys; sys.path.append({str(ROOT)!r}){TWO_PROCESSES}",
        tiny,
        tmp_path,
    )
    for skip in (False, True):
        one = gradient(trainer(algorithm="dapo", skip_flat_groups=skip))
        for rank in (0, 1):
            torch.testing.assert_close(torch.load(tmp_path / f"{skip}-{rank}.pt"), one, atol=1e-6, rtol=1e-4)


def test_skipping_flat_groups_drops_only_their_kl_term(trainer):
    def same(beta):
        return torch.allclose(*(gradient(trainer(beta=beta, skip_flat_groups=s)) for s in (False, True)), atol=1e-6)

    assert same(1e-12) and not same(0.5)
    assert not gradient(trainer(skip_flat_groups=True), torch.zeros(2, 4)).any()


def test_dapo_ignores_completions_that_were_cut_off(trainer):
    changed = ADVANTAGES.clone()
    changed[0, 2] = changed[1, 1] = 5
    assert torch.equal(gradient(trainer(algorithm="dapo")), gradient(trainer(algorithm="dapo"), changed))
    assert not torch.allclose(gradient(trainer()), gradient(trainer(), changed))


def test_clipping_acts_from_the_second_update(trainer):
    once, twice = (next(trainer(updates_per_batch=n, learning_rate=0.03).steps()).metrics for n in (1, 2))
    assert once["clip_fraction"] == 0 < twice["clip_fraction"]


def test_an_update_too_small_for_bf16_still_moves_the_weights(trainer):
    loop = trainer(precision="bf16", learning_rate=1e-6)
    weight = loop.optimizer.weights["blocks.0.down.weight"]
    before = weight.clone()
    next(loop.steps())
    assert loop.policy.blocks[0].down.weight.dtype == torch.bfloat16
    assert (weight != before).float().mean() > 0.99


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_kl_is_0_at_step_1_and_the_reference_stays_put(trainer, precision):
    loop = trainer(steps=2, precision=precision)
    before = [weight.clone() for weight in loop.reference.parameters()]
    first, second = loop.steps()
    assert first.metrics["kl"] == 0 < second.metrics["kl"]
    assert all(map(torch.equal, before, loop.reference.parameters()))


def test_the_learning_rate_warms_up_and_a_long_gradient_is_scaled_down(trainer):
    loop = trainer(warmup_steps=2, steps=3, learning_rate=0.01)
    assert [loop.optimizer.inner.param_groups[0]["lr"] for _ in loop.steps()] == [0.005, 0.01, 0.01]
    assert float(gradient(trainer(max_grad_norm=0.01)).norm()) == pytest.approx(0.01, rel=1e-4)


def test_a_nan_gradient_stops_the_run_before_it_reaches_the_weights(trainer):
    loop = trainer()
    loop.algorithm = replace(loop.algorithm, policy_loss=lambda t, *_: (t.policy * torch.nan, t.mask))
    with pytest.raises(UserError, match="gradient is nan"):
        next(loop.steps())
    assert all(weight.isfinite().all() for weight in loop.optimizer.state().values())


def test_every_row_is_seen_once_before_any_is_seen_again(trainer):
    loop = trainer(prompts_per_step=4)
    seen = [example.text for step in range(1, 12) for example in loop.examples_at(step, 4)]
    assert len(set(seen[:22])) == len(set(seen[22:])) == 22 and seen[:22] != seen[22:]
