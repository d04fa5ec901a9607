"""Whole runs on the CUDA path: on a pretended GPU everywhere, and on a real one where there is one."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from helpers import lines, recorded, write_rows
from naive import cuda
from pretend_cuda import pretend_cuda
from torch.fx.experimental.proxy_tensor import make_fx

from minigrpo import huggingface, model, train
from minigrpo.sampler import GroupSampler
from minigrpo.trainer import Trainer


@pytest.fixture(params=["pretended", pytest.param("cuda", marks=cuda)])
def gpu(request):
    return pretend_cuda if request.param == "pretended" else nullcontext


@pytest.fixture
def small(config):
    return lambda **settings: config(**{"steps": 2, "prompts_per_step": 2, "device": "cuda"} | settings)


def completions(run):
    return [line["completion"] for line in lines(run / "samples.jsonl")]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora_rank": 2, "warm_start": 1, "resample": 1, "stop_text": "a"},
        {"lora_rank": 2, "update_rule": "whitened", "kl": "summed", "algorithm": "tail", "skip_flat_groups": True},
    ],
)
def test_a_run_that_is_resumed_and_evaluated_draws_what_a_cpu_draws(gpu, small, tmp_path, settings):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"row {n}", "completion": "b"} for n in range(20)])
    config = small(data=data, eval_examples=2, **settings)
    on_cpu = train(replace(config, device="cpu", out=tmp_path / "cpu"))
    with gpu():
        train(replace(config, steps=1))
        run = train(config, resume=True)
    assert completions(run) == completions(on_cpu)
    ours, theirs = (json.loads((folder / "eval.json").read_text())["splits"] for folder in (run, on_cpu))
    assert ours == theirs


def test_bf16_and_general_ability_run(gpu, small, tmp_path):
    (tmp_path / "general.csv").write_text("prompt,match\nHello.,.")
    with gpu():
        run = train(small(precision="bf16", steps=1, eval_examples=1, general=tmp_path / "general.csv"))
    assert json.loads((run / "eval.json").read_text())["general"]["kl"] > 0


def test_attention_never_uses_cudnn_and_gets_masks_that_it_need_not_copy(gpu, small, monkeypatch):
    calls, attend = set(), model.F.scaled_dot_product_attention

    def watched(*arguments, attn_mask, scale):
        calls.add((torch.backends.cuda.cudnn_sdp_enabled(), attn_mask.shape[-1] % 8, attn_mask.is_contiguous()))
        return attend(*arguments, attn_mask=attn_mask, scale=scale)

    monkeypatch.setattr(model.F, "scaled_dot_product_attention", watched)
    with gpu():
        train(small(eval_examples=2))
    assert calls == {(False, 0, True)} and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_compiled_step_writes_into_the_cache_and_not_into_a_view_that_is_copied_back():
    def extend(entries, new):
        return model.Cache(entries, torch.arange(2), layer=1).extend(new, new, 2)

    graph = make_fx(torch.func.functionalize(extend))(torch.zeros(1, 3, 2, 1, 8, 4), torch.ones(1, 1, 2, 4))
    assert "index_put" in graph.code and "_scatter" not in graph.code


def left_on_the_host(monkeypatch):
    load = huggingface.load_model

    def forgetful(*arguments):
        loaded = load(*arguments)
        loaded.frequencies = loaded.frequencies.cpu()
        return loaded

    monkeypatch.setattr("minigrpo.run.train.load_model", forgetful)


def read_back_in_the_graph(monkeypatch):
    step = GroupSampler.step
    monkeypatch.setattr(GroupSampler, "step", lambda *given, **more: int(given[1].length) * 0 or step(*given, **more))


def rebound_in_the_graph(monkeypatch):
    append = GroupSampler.append_tokens

    def rebinding(self, state, *arguments, **options):
        state.length = state.length.clone()
        append(self, state, *arguments, **options)

    monkeypatch.setattr(GroupSampler, "append_tokens", rebinding)


@pytest.mark.parametrize("plant", [left_on_the_host, read_back_in_the_graph, rebound_in_the_graph])
def test_the_pretended_gpu_catches_a_fault_that_a_cpu_would_not(small, tmp_path, monkeypatch, plant):
    plant(monkeypatch)
    on_cpu = completions(train(small(device="cpu", out=tmp_path / "cpu")))
    with pytest.raises((RuntimeError, AssertionError), match=r"inside a graph|other tokens"), pretend_cuda():
        assert completions(train(small())) == on_cpu, "other tokens"


def test_a_gpu_run_evaluates_and_resumes_on_a_cpu_with_no_flag(small, commands, monkeypatch):
    with pretend_cuda():
        run = train(small(steps=1, precision="bf16", lora_rank=2))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert "on 12 rows" in commands.eval(run).out
    result = commands.train("--resume", run, "--steps", 2)
    assert result.status == 0 and recorded(run)["token_budget"] == 640


def test_the_gpu_benchmarks_checks_pass_on_the_pretended_gpu(tiny):
    from benchmarks.gpu import graph_agrees, learns

    with pretend_cuda() as gpu:
        assert graph_agrees(tiny, "cuda", (8, 4)) and gpu.graphs > 0
    assert learns("cpu")


def test_a_gpu_that_runs_out_of_memory_halves_the_token_budget_and_learns_the_same(
    small, tmp_path, monkeypatch, capsys
):
    forward, failures = Trainer.forward, iter([False, True])

    def short_of_memory(self, part):  # one micro-batch has left its gradient by then
        if next(failures, False):
            raise torch.OutOfMemoryError
        return forward(self, part)

    settings = {"device": "cpu", "steps": 1, "token_budget": 512, "rollouts_per_prompt": 64}
    (usual,) = lines(train(small(**settings, out=tmp_path / "usual")) / "metrics.jsonl")
    monkeypatch.setattr(Trainer, "forward", short_of_memory)
    (line,) = lines(train(small(**settings)) / "metrics.jsonl")
    assert "--token-budget 256" in capsys.readouterr().err and line["grad_norm"] == pytest.approx(usual["grad_norm"])
