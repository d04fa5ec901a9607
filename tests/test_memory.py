"""The estimate of a run's memory."""

import pytest

from minigrpo import UserError, train
from minigrpo.adapters import with_adapters
from minigrpo.backend import memory
from minigrpo.huggingface import load_model


def test_the_parameters_are_those_of_a_real_model(tiny):
    models = load_model(tiny), with_adapters(load_model(tiny).requires_grad_(False), 3)
    matrices = [sum(p.numel() for p in m.parameters() if p.dim() == 2 and p.requires_grad) for m in models]
    assert list(memory.parameters(models[0].arch, 3)) == matrices


def test_a_job_that_cannot_fit_is_refused_before_any_weight_is_loaded(config, monkeypatch, tmp_path):
    monkeypatch.setattr("minigrpo.huggingface.read_tensors", None)
    with pytest.raises(UserError, match=r"--prompts-per-step, --rollouts-per-prompt, --max-new-tokens"):
        train(config(max_new_tokens=4000, rollouts_per_prompt=2560, prompts_per_step=640))
    assert not (tmp_path / "run").exists()


def test_a_job_that_may_just_fit_gets_a_warning(config, capsys, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: memory.PROCESS)
    train(config(steps=1))
    assert "needs about 0.6 GB of memory, and cpu has 0.6 GB free. Lower" in capsys.readouterr().err
