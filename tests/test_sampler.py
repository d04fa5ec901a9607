import json
import shutil
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from naive import PROMPTS, as_trees, cuda, sampled_one_by_one, sampler_of, separately
from pretend_cuda import pretend_cuda
from scipy.stats import chisquare
from tiny import write_model

from minigrpo import train
from minigrpo.cuda import LENGTHS, Graphs
from minigrpo.huggingface import load_model
from minigrpo.sampler import GroupSampler

STOPS = range(40)


def assert_drawn_from(model, prompts, groups, seed, max_new_tokens, temperature):
    """Each token is the one that its random number picks under the trainer's probabilities."""
    noise = 1 - np.random.default_rng(seed).random((max_new_tokens, len(groups) * len(groups[0])), np.float32)
    pairs = [(prompt, completion) for prompt, group in zip(prompts, groups, strict=True) for completion in group]
    for column, (prompt, completion) in enumerate(pairs):
        last = len(completion) - 1
        options = [[*completion[:last], token] for token in range(completion[-1] + 1)]
        with torch.no_grad():
            masses = [float(v[-1].exp()) for v in as_trees(model, [prompt] * len(options), options, temperature)]
        assert sum(masses[:-1]) - 1e-5 <= noise[last, column] <= sum(masses) + 1e-5


def test_the_sampler_draws_from_the_trainers_distribution(tiny):
    model = load_model(tiny)
    assert_drawn_from(model, PROMPTS, sampler_of(model, STOPS, 12, 0.7, 16)(PROMPTS, 3, [5]), [5], 12, 0.7)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_sampler_and_trainer_still_agree_after_an_update(trainer, device):
    loop = trainer(learning_rate=0.05, steps=2, device=device, prompts_per_step=2, rollouts_per_prompt=4)
    before = loop.sampler([[1], [2]], 4, [1])
    list(loop.steps())
    after = loop.sampler([[1], [2]], 4, [1])
    assert after != before
    assert_drawn_from(loop.policy, [[1], [2]], after, [1], 6, 1.0)


def test_frequencies_match_the_softmax_whatever_the_checkpoint_suggests(tiny, tmp_path, trainer):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "top_p": 0.1, "repetition_penalty": 9}))
    loop = trainer(model=str(folder), temperature=0.6, max_new_tokens=1)
    counts = Counter(completion[0] for completion in loop.sampler([[1, 2]], 40_000, [0])[0])
    with torch.no_grad():
        p = np.array([float(separately(loop.policy, [1, 2], [token], 0.6).exp()) for token in range(272)])
    assert chisquare([counts[token] for token in range(272)], p / p.sum() * 40_000).pvalue > 0.01


def test_a_completion_ends_with_its_first_stop_token_or_at_the_limit(tiny):
    completions = [c for group in sampler_of(load_model(tiny), STOPS, 8, 1.0, 512)(PROMPTS, 8, [0]) for c in group]
    assert not any(token in STOPS for completion in completions for token in completion[:-1])
    assert {len(c) for c in completions if c[-1] not in STOPS} == {8}
    assert len({c[-1] for c in completions if c[-1] in STOPS}) > 5


def test_the_seed_decides_the_draws_but_not_the_greedy_answer(tiny):
    drawn, greedy = (sampler_of(load_model(tiny), STOPS, 8, temperature, 512) for temperature in (1.0, 0.0))
    assert drawn(PROMPTS, 4, [0]) == drawn(PROMPTS, 4, [0]) != drawn(PROMPTS, 4, [1])
    assert greedy(PROMPTS, 1, [0]) == greedy(PROMPTS, 1, [1])


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_decode_step_reads_nothing_back_to_the_host(tiny, temperature):
    """Tensors on the meta device have no values, so any read, or any shape that depends on data, raises."""
    meta = sampler_of(load_model(tiny).to("meta"), STOPS, 8, temperature, 512)
    state = meta.allocate(3, 4, 10)
    buffers = dict(vars(state))
    meta.step(state, state.every_sequence(), state.visible.shape[2])
    assert all(vars(state)[name] is buffer for name, buffer in buffers.items())
    with pytest.raises(RuntimeError):
        bool(state.tokens.all())


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_sampler_gives_the_tokens_of_a_loop_with_no_cache_and_no_batch(tiny, temperature):
    model = load_model(tiny)
    wanted = sampled_one_by_one(model, PROMPTS, 4, [0], STOPS, 20, temperature)
    assert sampler_of(model, STOPS, 20, temperature)(PROMPTS, 4, [0]) == wanted


def test_identical_completions_are_computed_once(tiny, monkeypatch):
    monkeypatch.setattr("minigrpo.cpu.prepacked", lambda layer: layer)  # so that the hook sees the head's calls
    model, rows = load_model(tiny), []
    fast, expected = sampler_of(model, STOPS, 20, 0.1), sampled_one_by_one(model, PROMPTS, 6, [0], STOPS, 20, 0.1)
    model.head.register_forward_hook(lambda _, x, y: rows.append(y.shape[:-1].numel()))
    assert fast(PROMPTS, 6, [0]) == expected
    texts = [{(g, *c[:n]) for g, group in enumerate(expected) for c in group if len(c) > n} for n in range(1, 20)]
    assert rows[1:] == list(map(len, texts)) and rows[1] < 6 * len(PROMPTS)


def test_the_fixed_shape_loop_gives_the_eager_tokens_and_is_captured_once(tiny, monkeypatch):
    captures = []
    monkeypatch.setattr("minigrpo.cuda.cuda_graph", lambda step: captures.append(step()) or step)
    eager, fixed = (sampler_of(load_model(tiny), STOPS, 20, 1.0, 512, graphs=Graphs(30)) for _ in range(2))
    fixed.decode_distinct = fixed.decode_with_graphs
    for seed, prompts in enumerate([PROMPTS[:3], PROMPTS[2:], PROMPTS[1:4]]):
        assert fixed(prompts, 4, [seed]) == eager(prompts, 4, [seed])
    assert len(captures) == LENGTHS


@cuda
@pytest.mark.parametrize("compile", [False, True])
def test_cuda_graph_replay_gives_the_eager_greedy_tokens(tiny, compile):
    eager, graph = (
        sampler_of(load_model(tiny, "cuda"), STOPS, 20, 0.0, 512, graphs=Graphs(compile=compile)) for _ in range(2)
    )
    eager.decode_with_graphs = eager.decode_distinct
    for prompts in (PROMPTS[:3], PROMPTS[2:]):
        assert graph(prompts, 2, [0]) == eager(prompts, 2, [0])


@cuda
def test_a_compiled_cuda_graph_draws_from_a_vocabulary_of_real_size(tmp_path):
    model = load_model(write_model(tmp_path / "model", vocab_size=100_352), "cuda")
    compiled, eager = sampler_of(model, (), 2, graphs=Graphs(compile=True)), sampler_of(model, (), 2)
    eager.decode_with_graphs = eager.decode_distinct
    ours, theirs = (np.array(sampler(PROMPTS, 8, [0])) for sampler in (compiled, eager))
    assert abs(ours - theirs).max() <= 1  # summed in another order, a draw may fall just over a token's edge


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_training_runs_the_samplers_step_on_every_device(config, monkeypatch, device):
    monkeypatch.setattr(GroupSampler, "step", lambda *_, **__: 1 / 0)
    with pretend_cuda() if device == "cuda" else nullcontext(), pytest.raises(ZeroDivisionError):
        train(config(steps=1, device=device))
