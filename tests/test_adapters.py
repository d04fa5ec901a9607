"""Adapters, against transformers and PEFT, and through whole runs."""

import json

import peft
import pytest
import torch
import yaml
from helpers import ROOT, TOY, lines, outcome, recorded, torchrun, write_config
from kinds import KINDS, theirs
from naive import PROMPTS, as_trees, cuda, sampler_of
from safetensors.torch import load_file
from tiny import write_model
from toy import Letters

from minigrpo import train
from minigrpo.adapters import Adapter, with_adapters
from minigrpo.backend.export import load_adapters, merged, save_adapters, save_model
from minigrpo.cpu import PackedLinear, fits_fp16, stored_in_fp16, with_layers
from minigrpo.huggingface import load_model

ADAPTERS = {"lora_rank": 4, "learning_rate": 0.02}


def sampled(model, prompt):
    """A completion from the fast sampler, and its tokens' log-probabilities under the logits that drew them."""
    seen, logits = [], model.logits
    model.logits = lambda *arguments: seen.append(logits(*arguments)) or seen[-1]
    [[completion]] = sampler_of(model, (), 6, 1.0, 512)([prompt], 1, [0])
    del model.logits
    return completion, torch.stack([z.flatten().log_softmax(0)[t] for z, t in zip(seen, completion, strict=True)])


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_sampler_trainer_merged_export_and_peft_agree(folders, kind, tmp_path):
    source, prompt = folders / kind, [5, 6, 7, 8]
    base = load_model(source).requires_grad_(False)
    policy = with_adapters(base, rank=3)
    weights = {name: weight.normal_(std=0.2) for name, weight in policy.named_parameters() if weight.requires_grad}
    assert len(weights) == 2 * 4 * base.arch.layers
    save_model(merged(weights, source), source, tmp_path / "model")
    save_adapters(weights, source, tmp_path / "adapter", str(source), None)
    completion, drawn = sampled(policy, prompt)

    def ours(model):
        return as_trees(model, [prompt], [completion])[0]

    def other(model):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(completion)), completion]

    for log_p in (
        ours(policy),
        ours(load_adapters(base, source, tmp_path / "adapter")),
        other(theirs(tmp_path / "model")),
        other(peft.PeftModel.from_pretrained(theirs(source), tmp_path / "adapter")),
    ):
        torch.testing.assert_close(log_p, drawn, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours(base), other(theirs(source)), atol=1e-4, rtol=1e-4)
    assert (ours(base) - drawn).abs().max() > 0.1


@pytest.mark.skipif(not fits_fp16(torch.ones(2, 2)), reason="needs an x86 CPU")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("amd", [False, True])
def test_frozen_matrices_are_packed_only_where_that_changes_no_value_or_gradient(folders, kind, amd, monkeypatch):
    monkeypatch.setattr("minigrpo.cpu.AMD", amd)

    def outcome(packed):
        base = load_model(folders / kind).bfloat16().float().requires_grad_(False)
        base.blocks[0].down.weight += 1e-5  # no longer a bf16 value
        if packed:
            base = with_layers(base, stored_in_fp16)
            assert isinstance(base.head, PackedLinear) and not isinstance(base.blocks[0].down, PackedLinear)
        policy = with_adapters(base, rank=3)
        log_p = as_trees(policy, [[5, 6]], [[7, 8, 9]])[0]
        log_p.sum().backward()
        return log_p, sampled(policy, [5, 6]), [weight.grad for weight in policy.parameters() if weight.requires_grad]

    torch.testing.assert_close(outcome(packed=True), outcome(packed=False), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_adapters_learn_in_fp32_beside_a_frozen_reference_that_takes_no_memory(trainer, device, precision):
    loop = trainer(lora_rank=4, learning_rate=0.01, device=device, precision=precision, steps=80)
    frozen = {name: weight.clone() for name, weight in loop.reference.state_dict().items()}
    steps = list(loop.steps())
    rewards = [sum(s.reward for group in step.groups for s in group.scores) for step in steps]
    assert sum(rewards[-10:]) > 2 * sum(rewards[:10])  # one step's reward can double by chance
    assert steps[0].metrics["kl"] == 0 < steps[-1].metrics["kl"]
    assert {w.data_ptr() for w in loop.reference.parameters()} < {w.data_ptr() for w in loop.policy.parameters()}
    assert all(torch.equal(weight, frozen[name]) for name, weight in loop.reference.state_dict().items())
    assert {weight.dtype for weight in loop.optimizer.weights.values()} == {torch.float32}


def test_the_fixed_shape_loop_sees_each_update_in_the_memory_that_it_captured(trainer, monkeypatch):
    monkeypatch.setattr("minigrpo.cuda.cuda_graph", lambda step: step() or step)
    eager, fixed = (trainer(**ADAPTERS, precision="bf16") for _ in range(2))
    fixed.sampler.decode_distinct = fixed.sampler.decode_with_graphs
    eager.sampler.decode_distinct = eager.sampler.decode_with_graphs
    addresses, before = [w.data_ptr() for w in fixed.policy.parameters()], fixed.sampler(PROMPTS, 4, [0])
    for step in eager.steps():
        fixed.learn(step.groups, step.advantages, step.number)
    eager.sampler.graphs.recordings.clear()
    assert fixed.sampler(PROMPTS, 4, [0]) == eager.sampler(PROMPTS, 4, [0]) != before
    assert addresses == [w.data_ptr() for w in fixed.policy.parameters()]


def test_a_run_stores_only_adapters_and_resumes_exactly(commands, config, tmp_path):
    straight, halted = train(config(**ADAPTERS)), train(config(**ADAPTERS, steps=2, out=tmp_path / "halted"))
    assert commands.train("--resume", halted, "--steps", 4).status == 0
    assert outcome(halted) == outcome(straight)
    assert {name[-2:] for name in load_file(straight / "checkpoint" / "state.safetensors")} == {".a", ".b"}
    assert "cannot change --lora-rank" in commands.train("--resume", halted, "--lora-rank", 8).err


def test_evaluating_the_adapters_gives_the_figures_of_the_merged_model(commands, config, tmp_path):
    run = train(config(**ADAPTERS, steps=12, eval_examples=12))
    commands.eval("--task", TOY, "--model", run / "model", "--precision", "fp32", "--out", tmp_path / "merged")
    own, merged = (json.loads((f / "eval.json").read_text())["splits"]["test"] for f in (run, tmp_path / "merged"))
    assert own["after"] == merged["before"] != own["before"]


def test_two_processes_warm_up_the_adapters_of_one_and_then_resample(tiny, config, tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("prompt,completion\n" + "".join(f"p{n},{'abc'[: n % 3 + 1]}\n" for n in range(20)))
    one = config(**ADAPTERS, data=rows, warm_start=3, resample=1, steps=2)
    write_config(tmp_path / "one.yaml", one)
    torchrun(ROOT / "train.py", "--config", tmp_path / "one.yaml", "--out", tmp_path / "two")
    weights = [load_file(run / "warm" / "model" / "model.safetensors") for run in (train(one), tmp_path / "two")]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)
    assert len(lines(tmp_path / "two" / "samples.jsonl")) == 2 * 4 * 8


def test_a_run_of_all_weights_resumes_from_python_though_its_task_now_has_a_recipe(config):
    run = train(config(steps=1), Letters())
    record, first_keys = recorded(run), recorded(ROOT / "tests" / "released" / "2a8ad31" / "run")
    (run / "config.yaml").write_text(yaml.safe_dump({key: record[key] for key in first_keys}))
    train(config(steps=2, recipe=None), type("Later", (Letters,), {"recipe": {"lora_rank": 4}})(), resume=True)
    assert len(lines(run / "metrics.jsonl")) == 2 and not (run / "adapter").exists()


def test_adapters_are_never_put_on_another_base(commands, config, tmp_path):
    run, other = train(config(**ADAPTERS, eval_examples=12)), write_model(tmp_path / "other", seed=1)
    assert "have changed" in commands.eval(run, "--model", other, "--out", tmp_path / "again").err


def test_a_new_adapter_changes_nothing():
    layer, x = torch.nn.Linear(5, 7), torch.randn(3, 5)
    assert torch.equal(Adapter(layer, 2, torch.Generator(), train_a=True)(x), layer(x))
