"""Everything in examples/, on a tiny model."""

import json
import re
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, lines
from naive import flat_gradient
from tiny import EOS

from examples import core_only, plain_grpo, serve, trl_rewards
from minigrpo import Config, Example, Score, train
from minigrpo.run import checkpoint
from minigrpo.sampler import GroupSampler
from minigrpo.task.functions import RewardFunctions
from minigrpo.trainer import Group

COMMANDS = [
    "--task examples/sort_task.py",
    "--data examples/sums.jsonl --reward examples/trl_rewards.py:right examples/trl_rewards.py:brief",
    "--task json --reward schema=examples/orders/schema.json --data examples/orders/train.jsonl",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_an_example_trains_and_is_evaluated(commands, tiny, tmp_path, monkeypatch, command):
    monkeypatch.chdir(ROOT)
    small = ["--steps", 1, "--max-new-tokens", 2, "--eval-examples", 2, "--general", "none"]
    result = commands.train(*command.split(), *small, "--model", tiny, "--out", tmp_path / "run")
    assert result.err.count("warning") == result.err.count("warning: 2 held-out rows") == 1
    assert result.status == 0 and len(lines(tmp_path / "run" / "answers.jsonl")) == 2


def test_the_sorting_task_passes_its_audit(commands):
    assert "passed" in commands.eval("--task", ROOT / "examples" / "sort_task.py", "--audit").out


def test_the_last_number_is_the_answer_to_a_sum():
    completions = [[{"role": "assistant", "content": text}] for text in ("3 - 5 = -2.", "-2 + 1", "no")]
    assert trl_rewards.right(completions, answer=[-2] * 3) == [1, 0, 0]


def test_serving_gives_a_valid_answer_or_none(config, monkeypatch):
    data = str(ROOT / "tests" / "cases" / "tickets.jsonl")
    label = serve.labeller(train(config(task="json", data=data, steps=1, max_new_tokens=1)))
    assert label("Help.") is None
    valid = json.dumps({"action": "reply", "category": "billing", "priority": 2})
    answers = iter([["Sure!"], [valid.replace("2", "9"), valid]])
    monkeypatch.setattr(GroupSampler, "__call__", lambda *_: [[[*text.encode(), EOS] for text in next(answers)]])
    assert label("Help.") == valid


def test_the_plain_page_has_the_trainers_loss_and_gradient(trainer):
    """Both take two updates, so that the clip and the KL act, on completions that the page's own sampler drew."""
    settings = {"rollouts_per_prompt": 8, "prompts_per_step": 3, "max_grad_norm": 1e9, "updates_per_batch": 2}
    loop, ours = trainer(**settings, steps=1, learning_rate=0.01), []

    def causal(model):
        def logits(tokens):
            mask = torch.ones(len(tokens), tokens.shape[1], tokens.shape[1], dtype=torch.bool).tril()
            return model.logits(model(tokens, torch.arange(tokens.shape[1])[None], mask))

        return logits

    torch.manual_seed(0)
    prompts = plain_grpo.random_prompts(3).repeat_interleave(8, dim=0)
    completions, mask = plain_grpo.sample(plain_grpo.TinyModel(), prompts)
    rewards = plain_grpo.score(prompts, completions, mask).view(3, 8)
    assert not mask.all() and rewards.any()
    ids = [completion[kept].tolist() for completion, kept in zip(completions, mask, strict=True)]
    scores = [[Score(reward) for reward in row] for row in rewards.tolist()]
    groups = [Group(Example(""), prompts[8 * g].tolist(), ids[8 * g : 8 * g + 8], scores[g]) for g in range(3)]
    for weight in loop.reference.parameters():
        weight += 0.05 * torch.randn_like(weight)
    old, reference = (
        plain_grpo.log_probs(causal(m), prompts, completions).detach() for m in (loop.policy, loop.reference)
    )

    def compare_and_step(step=loop.optimizer.inner.step):
        policy = plain_grpo.log_probs(causal(loop.policy), prompts, completions)
        ours.append(plain_grpo.loss(policy, old, reference, plain_grpo.normalise(rewards), mask))
        theirs = torch.cat([g.flatten() for g in loop.optimizer.gradients])
        torch.testing.assert_close(flat_gradient(ours[-1], loop.policy), theirs, atol=1e-6, rtol=1e-4)
        step()

    loop.optimizer.inner.step, loop.sample = compare_and_step, lambda *_: groups
    metrics = next(loop.steps()).metrics
    assert metrics["clip_fraction"] > 0 and metrics["kl"] > 0
    assert metrics["loss"] == pytest.approx(torch.stack(ours).mean().item(), abs=1e-6)


def test_the_plain_page_learns_its_task():
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "plain_grpo.py"], text=True)
    before, after = map(int, re.findall(r"(\d+)% right", printed))
    assert before < 5 and after > 60


def test_the_core_alone_gives_the_weights_of_a_default_run(tiny, tmp_path):
    def reward(text):
        return sum(map(ord, text)) % 5

    rows = [{"prompt": [{"role": "user", "content": question}]} for question in core_only.QUESTIONS]
    machine = {"model": tiny, "device": "cpu", "precision": "fp32", "out": tmp_path, "eval_examples": 0}
    config = Config(data=rows, holdout=0, steps=4, max_new_tokens=24, **machine)
    task = RewardFunctions(config, lambda completions: [reward(c[0]["content"]) for c in completions])
    theirs = checkpoint.weights(train(config, task))
    ours = dict(core_only.train(str(tiny), core_only.QUESTIONS, reward, steps=4).named_parameters())
    assert all(torch.equal(ours[name], weight) and weight.any() for name, weight in theirs.items()) and theirs
    assert (ROOT / "examples" / "core_only.py").read_text().count("\n") < 60
