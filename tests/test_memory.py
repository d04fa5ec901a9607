"""The plan of a run's memory."""

from dataclasses import replace

import pytest
import torch
from helpers import recorded
from pretend_cuda import pretend_cuda

from minigrpo import Config, UserError, train
from minigrpo.backend import memory
from minigrpo.backend.adapters import adapted
from minigrpo.backend.huggingface import load_model
from minigrpo.backend.memory import Footprint, plan
from minigrpo.model import Architecture

GRANITE = Architecture(100_352, 1024, 2048, 28, 16, 4, 64, 32_768, 1e-5, 1e7, tied_head=True)
ON_A_GPU = Config(device="cuda", precision="fp32", token_budget=8192, prompts_per_step=16, max_new_tokens=128)


def test_the_parameters_and_what_a_token_keeps_are_those_of_a_real_pass(tiny):
    policy = load_model(tiny)
    footprint = Footprint(policy.arch, replace(ON_A_GPU, lora_rank=3), 0)
    adapters = adapted(load_model(tiny).requires_grad_(False), 3)
    matrices = [sum(p.numel() for p in m.parameters() if p.dim() == 2 and p.requires_grad) for m in (policy, adapters)]
    assert list(footprint.parameters()) == matrices

    def kept(rows):
        saved, tokens = {}, torch.zeros(rows, 4, dtype=torch.long)

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            hidden = policy(tokens, tokens, torch.ones(rows, 4, 4, dtype=torch.bool))
        return hidden.grad_fn and sum(saved.values())

    assert (kept(20) - kept(10)) / 40 == pytest.approx(footprint.per_trained_token(), rel=0.2)


@pytest.mark.parametrize("rank", [32, 0])
def test_the_default_run_fits_a_15_gb_card_in_fp32_by_lowering_the_budget(monkeypatch, rank):
    monkeypatch.setattr(memory, "free_memory", lambda device: 15e9)
    footprint = Footprint(GRANITE, replace(ON_A_GPU, lora_rank=rank), 700)
    budget = plan(footprint, training=True, may_lower=True)
    assert (
        512 <= budget < 8192
        and replace(footprint, config=replace(footprint.config, token_budget=budget)).training() < 15e9
    )
    with pytest.raises(UserError, match=r"GB free\. Lower --token-budget"):
        plan(footprint, training=True, may_lower=False)


def test_evaluation_caches_fewer_tokens_of_a_model_whose_cache_is_larger():
    config = replace(ON_A_GPU, lora_rank=0)
    usual, wide = (Footprint(replace(GRANITE, kv_heads=n), config, 2000).evaluation_batch(1) for n in (4, 16))
    assert wide < 0.6 * usual


def test_a_job_that_cannot_fit_is_refused_before_any_weight_is_loaded(config, monkeypatch, tmp_path):
    monkeypatch.setattr("minigrpo.backend.huggingface.read_weights", None)
    with pytest.raises(UserError, match=r"--prompts-per-step, --rollouts-per-prompt, --max-new-tokens"):
        train(config(max_new_tokens=4000, rollouts_per_prompt=2560, prompts_per_step=640))
    assert not (tmp_path / "run").exists()


def test_the_estimate_is_printed_and_the_chosen_budget_recorded(config, capsys):
    with pretend_cuda(free_bytes=memory.PROCESS * memory.ACCURACY):
        run = train(config(steps=1, device="cuda", prompts_per_step=16, rollouts_per_prompt=128))
    assert "needs about 0.7 GB" in capsys.readouterr().err
    assert recorded(run)["token_budget"] < 8192
