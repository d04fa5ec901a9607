"""Collecting, trained-on tokens and `Tokens.entropy`, and the examples that use them."""

from dataclasses import replace

import pytest
import torch
from helpers import CASES, lines, write_rows
from naive import ADVANTAGES, GROUPS, flat_gradient, gradient, next_logits, separately
from tiny import END, TURN

from examples import entropy_bonus, sql_retry
from minigrpo import Score, UserError, batch, cli, train
from minigrpo.backend.fast_sampler import FastSampler
from minigrpo.grpo import ALGORITHMS
from minigrpo.trainer import sample_and_score

# An environment wrote each completion's second token.
EPISODES = [replace(g, trained=[[t != 1 for t in range(len(c))] for c in g.completions]) for g in GROUPS]


def test_an_environments_tokens_are_read_but_neither_trained_on_nor_counted(trainer):
    loop = trainer(max_grad_norm=1e9, beta=0.5)
    ours, loss = gradient(loop, groups=EPISODES), 0
    for group, advantages in zip(EPISODES, ADVANTAGES, strict=True):
        for completion, trained, advantage in zip(group.completions, group.trained, advantages, strict=True):
            policy, reference = (
                separately(m, group.prompt, completion, 1)[trained] for m in (loop.policy, loop.reference)
            )
            kl = (reference - policy).exp() - (reference - policy) - 1
            loss += (0.5 * kl - advantage * policy).mean() / 8
    torch.testing.assert_close(ours, flat_gradient(loss, loop.policy), atol=1e-6, rtol=1e-4)


def careless(tokens, low, high):
    """Ignores the mask, and gives every token the sum over its completion."""
    return (tokens.policy + tokens.entropy).sum(-1, keepdim=True), ~tokens.mask


@pytest.mark.parametrize("policy_loss", [careless, *{a.policy_loss: 0 for a in ALGORITHMS.values()}])
def test_an_environments_tokens_get_no_gradient_under_any_loss(trainer, monkeypatch, policy_loss):
    by_completion, seen = batch.Predictions.by_completion, []

    def watched(self, values):
        result = by_completion(self, values)
        if result.requires_grad:
            result.register_hook(seen.append)
        return result

    monkeypatch.setattr(batch.Predictions, "by_completion", watched)
    loop = trainer()
    loop.algorithm = replace(loop.algorithm, policy_loss=policy_loss)
    gradient(loop, groups=EPISODES)
    assert seen and all(grad[:, 0].all() and not grad[:, 1].any() for grad in seen)


def test_the_entropy_bonus_adds_the_gradient_of_the_true_entropy(trainer, monkeypatch):
    monkeypatch.setattr(batch, "HEAD_CHUNK", 5)
    monkeypatch.setattr(entropy_bonus, "BONUS", 2.0)
    plain, loop = (trainer(max_grad_norm=1e9, temperature=0.7) for _ in range(2))
    loop.algorithm = replace(loop.algorithm, policy_loss=entropy_bonus.loss_with_bonus)
    ours, entropy = gradient(loop) - gradient(plain), 0
    for group in GROUPS:
        for completion in group.completions:
            logits = next_logits(loop.policy, group.prompt, completion) / 0.7
            entropy += torch.distributions.Categorical(logits=logits).entropy().mean() / 8
    torch.testing.assert_close(ours, flat_gradient(-2 * entropy, loop.policy), atol=1e-5, rtol=1e-4)


def test_the_entropy_is_computed_only_for_a_loss_that_asks(trainer, monkeypatch):
    monkeypatch.setattr(batch.Predictions, "entropy", lambda self: 1 / 0)
    loop = trainer()
    assert gradient(loop).any()
    loop.algorithm = replace(loop.algorithm, policy_loss=entropy_bonus.loss_with_bonus)
    with pytest.raises(ZeroDivisionError):
        gradient(loop)


def test_a_failed_query_gets_its_error_and_one_more_try(tiny, tmp_path, monkeypatch):
    right, broken = "SELECT name FROM products", "SELECT nmae FROM products"
    answers = iter([[[right, broken, "SELECT id FROM products", broken]], [[right], [broken]]])
    asked, trained = [], []

    def scripted(self, prompts, rollouts, seed):
        asked.append(prompts)
        return [[[*text.encode(), END] for text in group] for group in next(answers)]

    def collect(*arguments):
        trained.extend(sql_retry.collect_with_retries(*arguments))
        return trained

    monkeypatch.setattr(FastSampler, "__call__", scripted)
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "Names?", "query": right}])
    flags = f"--task sql --db {CASES / 'shop.sql'} --data {data} --model {tiny} --out {tmp_path / 'run'} --steps 1"
    flags += " --prompts-per-step 1 --rollouts-per-prompt 4 --eval-examples 0"
    assert cli.train_command(flags.split(), collect=collect) == 0

    samples, (group,) = lines(tmp_path / "run" / "samples.jsonl"), trained
    assert [s["verdict"] for s in samples] == ["correct", "correct", "wrong", "error"]
    assert samples[1]["reward"] == samples[0]["reward"] / 2 > 0
    own = [token for token, mine in zip(group.completions[1], group.trained[1], strict=True) if mine]
    assert own == [*broken.encode(), END, *right.encode(), END] and all(group.trained[0] + group.trained[2])
    assert asked[1][0] + [*right.encode(), END] == group.prompt + group.completions[1]
    assert "<|end|><|turn|>user\nThat query failed: no such column: nmae" in samples[1]["completion"]
    assert group.completions[1].count(TURN) == 2


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda g: [replace(g, completions=g.completions[1:])], "7 completions and 8 scores"),
        (lambda g: [replace(g, completions=[[]] * 8)], "no tokens"),
        (lambda g: [replace(g, trained=[[True]] * 8)], "one entry for each token"),
        (lambda g: [replace(g, scores=[Score(float("inf"))] * 8)], "not a finite number"),
        (lambda g: [], "no group"),
    ],
)
def test_a_faulty_collector_stops_the_run_by_name_after_saving(config, spoil, named):
    def collect(setup, trainer, step):
        groups = sample_and_score(trainer, step)
        return spoil(groups[0]) if step == 2 else groups

    with pytest.raises(UserError, match=rf"(?s)`collect` returned.*{named}.*saved after step 1"):
        train(config(), collect=collect)


def test_a_run_with_its_own_collector_resumes_only_with_it(commands, config):
    run = train(config(steps=1), collect=sql_retry.collect_with_retries)
    assert "its own `collect=`" in commands.train("--resume", run, "--steps", 2).err
    assert cli.train_command(["--resume", str(run), "--steps", "2"], collect=sql_retry.collect_with_retries) == 0
    assert len(lines(run / "metrics.jsonl")) == 2
