"""The update rule `whitened`."""

import pytest
import torch
from helpers import lines, outcome
from safetensors.torch import load_file

from minigrpo import UserError, train
from minigrpo.task.functions import RewardFunctions
from minigrpo.whitening import Whitened

WHITENED = {"lora_rank": 4, "update_rule": "whitened", "learning_rate": 0.02}


def step_for(gradient, rate=0.1, decay=0.0):
    b = torch.ones_like(gradient)
    b.grad = gradient
    Whitened([b], rate, decay).step()
    return 1 - b


@pytest.mark.parametrize("scale", [1e-7, 1.0, 1e3])
def test_a_step_has_the_size_of_the_rate_and_goes_further_along_the_weak_direction(scale):
    step = step_for(scale * torch.tensor([[4.0, 0.0], [0.0, -1.0], [0.0, 0.0]]))
    damping = 0.01 * (16 + 1) / 2
    assert step.square().mean().sqrt() == pytest.approx(0.1, rel=1e-4)
    assert step[0, 0] > 0 and step[1, 1] / step[0, 0] == pytest.approx(-(16 + damping) / (1 + damping) / 4, rel=1e-4)


def test_with_no_gradient_only_the_decay_acts_even_after_a_step():
    torch.testing.assert_close(step_for(torch.zeros(3, 2), decay=0.5), torch.full((3, 2), 0.05))
    b = torch.zeros(3, 2)
    b.grad, rule = torch.ones(3, 2), Whitened([b], 0.1, 0.0)
    rule.step()
    moved, b.grad = b.clone(), torch.zeros(3, 2)
    rule.step()
    assert moved.all() and torch.equal(b, moved)


def test_a_gradient_of_rounding_error_takes_no_step():
    assert not step_for(torch.full((3, 2), 2e-11)).any()


def test_with_equal_rewards_the_kl_does_not_move_a_policy_that_equals_its_reference(config):
    settings = config(**WHITENED, task=None, data=[{"prompt": "a"}], steps=2, kl="summed")
    run = train(settings, RewardFunctions(settings, lambda completions: [1] * len(completions)))
    assert [(line["grad_norm"], line["kl"]) for line in lines(run / "metrics.jsonl")] == [(0, 0)] * 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_learns_with_b_alone(trainer, precision):
    loop = trainer(**WHITENED | {"learning_rate": 0.05}, precision=precision, steps=100, kl="summed")
    first = {name: weight.clone() for name, weight in loop.optimizer.weights.items()}
    rewards = [sum(s.reward for group in step.groups for s in group.scores) for step in loop.steps()]
    assert sum(rewards[-10:]) > 2 * sum(rewards[:10])
    assert all(torch.equal(w, first[name]) == name.endswith(".a") for name, w in loop.optimizer.weights.items())


def test_a_run_resumes_exactly_and_exports_both_matrices(commands, config, tmp_path):
    straight, halted = train(config(**WHITENED)), train(config(**WHITENED, steps=2, out=tmp_path / "halted"))
    assert commands.train("--resume", halted, "--steps", 4).status == 0
    assert outcome(halted) == outcome(straight)
    adapters = load_file(straight / "adapter" / "adapter_model.safetensors")
    assert {name.split(".")[-2] for name, weight in adapters.items() if weight.any()} == {"lora_A", "lora_B"}


def test_it_is_refused_for_all_weights(config):
    with pytest.raises(UserError, match="is for adapters"):
        train(config(update_rule="whitened"))
