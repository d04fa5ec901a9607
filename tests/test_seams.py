"""What a group may carry and what a loss may ask for, and the examples of episodes and entropy."""

from dataclasses import replace

import pytest
import torch
from helpers import CASES, ROOT, lines, write_rows
from naive import ADVANTAGES, GROUPS, flat_gradient, gradient, next_logits, separately
from tiny import END, TURN
from toy import Letters

from examples import entropy_bonus, sql_retry
from minigrpo import Score, UserError, batch, cli, train
from minigrpo.grpo import ALGORITHMS, k3, token_ratio_loss
from minigrpo.sampler import GroupSampler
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


def test_a_group_may_give_each_token_an_advantage_and_the_log_probability_that_it_was_drawn_with(trainer):
    loop = trainer(max_grad_norm=1e9, beta=1e-12, skip_flat_groups=True, token_budget=8)
    first, second = GROUPS
    by_token = [[t - 1.5 for t in range(len(completion))] for completion in second.completions]
    old = [None, [-5.7] * 4, [-5.2] * 6, None]
    ours, loss = gradient(loop, groups=[replace(first, old=old), replace(second, advantages=by_token)]), 0
    for r in range(4):
        policy, advantage = separately(loop.policy, first.prompt, first.completions[r], 1), ADVANTAGES[0, r]
        ratio = (policy - (torch.tensor(old[r]) if old[r] else policy.detach())).exp()
        loss -= torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean() / 8
        loss -= (
            separately(loop.policy, second.prompt, second.completions[r], 1) * torch.tensor(by_token[r])
        ).mean() / 8
    torch.testing.assert_close(ours, flat_gradient(loss, loop.policy), atol=1e-6, rtol=1e-4)


def test_a_collector_may_choose_its_examples_and_read_their_log_probabilities(config):
    def collect(setup, trainer, step):
        first, again, other = (sample_and_score(trainer, step, trainer.examples[3:5], turn) for turn in (0, 0, 1))
        assert [group.example for group in first] == trainer.examples[3:5] and first == again != other
        prompt, completions = first[0].prompt, first[0].completions
        for ours, ids in zip(setup.log_probs(trainer.policy, prompt, completions), completions, strict=True):
            assert ours == pytest.approx(separately(trainer.policy, prompt, ids, 0.7).tolist(), abs=1e-5)
        return first + sample_and_score(trainer, step, [])

    assert len(lines(train(config(steps=1, temperature=0.7), collect=collect) / "samples.jsonl")) == 16


@pytest.mark.parametrize("way", [{}, {"warm_start": 1}, {"warm_start": 1, "lora_rank": 2}])
def test_at_beta_0_a_loss_that_asks_gets_the_true_reference(config, tmp_path, way):
    def own_kl(tokens, low, high):
        loss, was_clipped = token_ratio_loss(tokens, low, high)
        kl = k3(tokens.policy, tokens.reference)
        return loss + 0.5 * kl, was_clipped, {"kl": kl}

    settings = {"task": ROOT / "tests" / "rare.py", "steps": 2, "warm_learning_rate": 0.01, **way}
    ours = lines(train(config(beta=0, **settings), loss=own_kl) / "metrics.jsonl")
    usual = lines(train(config(beta=0.5, out=tmp_path / "usual", **settings)) / "metrics.jsonl")
    assert ours[0]["loss/kl"] == 0 < ours[1]["loss/kl"] == pytest.approx(usual[1]["kl"])
    assert ours[1]["grad_norm"] == pytest.approx(usual[1]["grad_norm"])


@pytest.mark.parametrize(("given", "learns"), [({}, True), ({"skip_flat_groups": True}, False)])
def test_no_recipe_takes_the_flat_groups_from_a_loss_of_your_own(config, given, learns):
    task = Letters()
    task.recipe, task.score = {"skip_flat_groups": True}, lambda examples, _: [Score(0.0)] * len(examples)
    (line,) = lines(train(config(steps=1, **given), task, loss=entropy_bonus.loss_with_bonus) / "metrics.jsonl")
    assert line["flat_share"] == 1 and (line["grad_norm"] > 0) == learns


def test_the_log_tells_flat_groups_apart(config):
    right, wrong = Score(1.0, "correct"), Score(0.0, "wrong")
    kinds = [[right] * 2] * 3 + [[wrong] * 2] * 2 + [[Score(0.5)] * 2, [right, replace(wrong, reward=1.0)]]
    kinds += [[right, wrong], [wrong, replace(wrong, reward=0.1)], [right, replace(right, reward=0.9)]]

    def collect(setup, trainer, step):
        return [replace(sample_and_score(trainer, step)[0], scores=scores) for scores in kinds]

    (line,) = lines(train(config(steps=1, rollouts_per_prompt=2), collect=collect) / "metrics.jsonl")
    keys = ["flat", "flat_right", "flat_wrong", "flat_other", "all_wrong"]
    assert [line[f"{key}_share"] for key in keys] == [0.7, 0.3, 0.2, 0.2, 0.3]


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
    monkeypatch.setitem(entropy_bonus.OPTIONS, "bonus", 2.0)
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

    monkeypatch.setattr(GroupSampler, "__call__", scripted)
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
        (lambda g: [replace(g, advantages=[1.0] * 8)], "`advantages` that is not lists"),
        (lambda g: [replace(g, old=[[torch.nan] * len(ids) for ids in g.completions])], "not a finite number"),
        (lambda g: [replace(g, supplied=[True] + [False] * 7)], "indices"),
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
