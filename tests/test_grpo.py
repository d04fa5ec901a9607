"""The objective, against numbers worked out on paper and against TRL."""

import math

import pytest
import torch

from minigrpo.grpo import ALGORITHMS, Tokens, centred_advantages, grpo_loss, k3, normalised_advantages, tail_advantages

TRL_SETTINGS = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}


@pytest.mark.parametrize("advantages", [centred_advantages, normalised_advantages, tail_advantages])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_rewards_have_an_advantage_of_exactly_0(advantages, dtype):
    for size in (3, 7, 8):
        assert not advantages(torch.tensor([[0.1] * size, [99.7] * size], dtype=dtype)).any()


def test_advantages_use_the_unbiased_std_plus_1e_4():
    expected = [1.4997, -0.4999, -0.4999, -0.4999]
    assert normalised_advantages(torch.tensor([[1.0, 0, 0, 0]]))[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_reward_that_does_not_apply_is_left_out_of_its_group():
    nan = math.nan
    advantages = normalised_advantages(torch.tensor([[3, nan, 1], [nan, nan, nan], [nan, 5, nan]]))
    assert advantages.flatten().tolist() == pytest.approx([0.70706, 0, -0.70706, 0, 0, 0, 0, 0, 0], abs=1e-5)


def test_tail_advantages_are_maxrls_for_two_levels_whatever_the_scale_and_leave_out_what_does_not_apply():
    nan = math.nan
    rewards = torch.tensor([[1, 0, 0, 0, nan], [-5, 70, nan, 70, 70], [nan] * 5, [nan, 2, nan, nan, nan]])
    expected = [[3, -1, -1, -1, 0], [-1, 1 / 3, 0, 1 / 3, 1 / 3], [0] * 5, [0] * 5]
    torch.testing.assert_close(tail_advantages(rewards), torch.tensor(expected))


def test_tail_advantages_give_the_gradient_of_the_log_chance_of_reaching_each_level():
    rewards, logits = torch.tensor([100.0, 0, 40, 0, 40, 70]), torch.zeros(6, requires_grad=True)
    rises = {40: 0.4, 70: 0.3, 100: 0.3}
    objective = sum(share * logits.softmax(0)[rewards >= level].sum().log() for level, share in rises.items())
    estimate = (tail_advantages(rewards[None])[0] * logits.log_softmax(0)).mean()
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (estimate, objective)))


def test_k3_is_r_minus_log_r_minus_1():
    assert float(k3(torch.tensor(0.25).log(), torch.tensor(0.5).log())) == pytest.approx(2 - math.log(2) - 1)


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("real", [True, False])
@pytest.mark.parametrize("log_ratio", [100.0, -100.0])
def test_a_huge_log_ratio_leaves_loss_and_gradient_finite(name, real, log_ratio):
    policy = torch.full((2, 2), -100.0, requires_grad=True)
    other = policy.detach() + torch.tensor([0, log_ratio])
    tokens = Tokens(policy, other, torch.tensor([[True, real]] * 2), torch.tensor([[1.0], [-1.0]]), lambda: other, None)
    loss, measures = grpo_loss(tokens, torch.ones(2), 0.04, ALGORITHMS[name])
    loss.backward()
    assert loss.isfinite() and measures["kl"].isfinite().all() and policy.grad.isfinite().all()


def test_a_clipped_token_has_no_policy_gradient():
    policy = torch.tensor([[1.5, 1.1, 0.5]] * 2).log().requires_grad_()
    zeros, mask = torch.zeros(2, 3), torch.ones(2, 3, dtype=torch.bool)
    loss, measures = grpo_loss(
        Tokens(policy, zeros, mask, torch.tensor([[1.0], [-1.0]]), None, None), torch.ones(2), 0, ALGORITHMS["grpo"]
    )
    loss.backward()
    assert policy.grad.flatten().tolist() == pytest.approx([0, -1.1, -0.5, 1.5, 1.1, 0])
    assert measures["clip_fraction"].sum() == 2


@pytest.mark.filterwarnings("ignore:You are using .rollout_func")
@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "tail"])  # which TRL lacks
def test_advantages_loss_and_gradient_are_those_of_trl(name, tiny, tmp_path):
    """TRL scores, masks and scales fixed completions by itself, and then takes its loss of fixed log-probabilities."""
    from datasets import Dataset
    from tiny import EOS
    from trl import GRPOConfig, GRPOTrainer

    torch.manual_seed(0)
    rewards, lengths = torch.rand(2, 4) * 10, torch.tensor([6, 3, 1, 5, 6, 2, 4, 6])
    completions = [[97] * (length - 1) + [97 if row in (0, 4) else EOS] for row, length in enumerate(lengths.tolist())]
    policy = (-3 * torch.rand(8, 6)).requires_grad_()
    old, reference = (policy.detach() + 1.5 * torch.randn(8, 6) for _ in range(2))

    settings = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6, "beta": 0.04}
    settings |= {"use_bias_correction_kl": False, "use_cpu": True, "bf16": False, "report_to": "none"}
    trl = GRPOTrainer(
        str(tiny),
        lambda **_: rewards.flatten().tolist(),
        GRPOConfig(str(tmp_path), activation_checkpointing=False, **settings, **TRL_SETTINGS[name]),
        Dataset.from_list([{"prompt": "a"}]),
        rollout_func=lambda *_: {"prompt_ids": [[97]] * 8, "completion_ids": completions, "logprobs": None},
    )
    trl.model.train()
    trl.current_gradient_accumulation_steps = 1
    inputs = trl._generate_and_score_completions([{"prompt": "a"}] * 8)
    trl._get_per_token_logps_and_entropies = lambda *_, **__: (policy, torch.zeros(8, 6), None)
    theirs = trl._compute_loss(trl.model, inputs | {"old_per_token_logps": old, "ref_per_token_logps": reference})

    algorithm = ALGORITHMS[name]
    if algorithm.ignore_cut_off:
        lengths[[0, 4]] = 0
    mask = torch.arange(6) < lengths[:, None]
    tokens = Tokens(policy, old, mask, algorithm.advantages(rewards).view(8, 1), lambda: reference, None)
    ours, measures = grpo_loss(tokens, algorithm.weights(lengths, 6), 0.04, algorithm)
    assert all((measures[name] * tokens.mask).any() for name in ("kl", "clip_fraction"))
    torch.testing.assert_close(tokens.advantages[:, 0], inputs["advantages"])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, policy), torch.autograd.grad(theirs, policy))
