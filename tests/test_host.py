"""What the host asks of a GPU, counted on the pretended one: waits, graphs and operations. And what is refused."""

import random
from dataclasses import replace

import pytest
import torch
from helpers import CASES, lines, write_rows
from naive import PROMPTS, sampled_one_by_one, sampler_of
from pretend_cuda import pretend_cuda
from tiny import EOS, write_model

import minigrpo
from examples import sql_retry
from minigrpo import UserError, cuda, train
from minigrpo.adapters import with_adapters
from minigrpo.backend.device import choose_device
from minigrpo.huggingface import load_model
from minigrpo.tokenizer import Tokenizer
from minigrpo.trainer import sample_and_score


@pytest.fixture
def shapes(monkeypatch):
    """Every shape that is recorded."""
    made, record = [], cuda.Graphs.record
    monkeypatch.setattr(cuda.Graphs, "record", lambda *given: made.append(given[2].visible.shape) or record(*given))
    return made


def test_the_host_waits_once_an_update_and_once_for_the_log_however_many_micro_batches(trainer):
    with pretend_cuda() as gpu:
        loop = trainer(device="cuda", token_budget=50, max_new_tokens=20, lora_rank=2, stop_text="ab")
        before = gpu.waits
        groups = sample_and_score(loop, 1)
        assert gpu.waits - before == 3  # two checks, and the result
        advantages, before = torch.ones(len(groups), 8), gpu.waits
        assert len(list(loop.micro_batches(groups[:1], advantages[:1]))) > 1 and gpu.waits == before
        loop.learn(groups[:1], advantages[:1], 1)
        assert gpu.waits - before == 2


def test_the_pretended_gpu_counts_each_kind_of_wait():
    with pretend_cuda() as gpu:
        x = torch.zeros(2, device="cuda")
        torch.ones(2).pin_memory().to("cuda", non_blocking=True)
        assert gpu.waits == 0
        torch.ones(2).to("cuda"), torch.tensor([1], device="cuda"), x.copy_(torch.ones(2))
        x.tolist(), float(x[0]), x.cpu(), x[x > 0]
        assert gpu.waits == 7


def test_a_decode_step_with_adapters_is_under_900_operations_at_the_default_depth(tmp_path):
    folder = write_model(tmp_path / "deep", num_hidden_layers=28)
    with pretend_cuda() as gpu:
        model = with_adapters(load_model(folder, "cuda").requires_grad_(False), 2)
        sampler_of(model, [EOS], 2, 1.0, 64)([[1]], 1, [0])
    assert 28 * 10 < gpu.operations_in_graph < 900


def test_padded_rows_shorter_graphs_and_a_new_temperature_draw_what_a_naive_loop_draws(tiny, shapes):
    calls = [(PROMPTS, 4, 1.0), (PROMPTS[:2], 4, 1.0), (PROMPTS[:2], 4, 0.3), (PROMPTS[2:], 4, 1.0), (PROMPTS, 1, 0.0)]
    wanted = [sampled_one_by_one(load_model(tiny), *call[:2], [1], [EOS, 7], 20, call[2]) for call in calls]
    with pretend_cuda() as gpu:
        fast = sampler_of(load_model(tiny, "cuda"), [EOS, 7], 20, 1.0, 64)
        assert [replace(fast, temperature=t)(prompts, rollouts, [1]) for prompts, rollouts, t in calls] == wanted
    assert len(shapes) == 3 and gpu.graphs == 3 * cuda.LENGTHS


def test_only_a_few_shapes_are_kept_and_the_one_in_use_stays(tiny, shapes):
    with pretend_cuda():
        fast = sampler_of(load_model(tiny, "cuda"), [EOS], 1, 1.0, 64)
        for rollouts in range(2, 8):
            fast([[1]], 1, [0]), fast([[1]], rollouts, [0])
    assert len(shapes) == 7 and len(fast.graphs.recordings) == cuda.KEPT


def test_long_prompts_get_no_spare_rows_and_an_outgrown_shape_is_dropped(tiny):
    with pretend_cuda():
        fast = sampler_of(load_model(tiny, "cuda"), [EOS], 1, 1.0, 64)
        for groups in (1, 2, 3):
            fast([[1] * 100] * groups, 1, [0])
            assert [shape.groups for shape in fast.graphs.recordings] == [groups]


def test_ten_steps_of_retries_record_three_shapes_at_most_and_twenty_questions_two(config, tmp_path, shapes):
    rows = [{"question": "Names" + "?" * n, "query": "SELECT name FROM products"} for n in range(10)]
    settings = {"task": "sql", "db": CASES / "shop.sql", "data": write_rows(tmp_path / "rows.jsonl", rows)}
    settings |= {"device": "cuda", "prompts_per_step": 1, "max_new_tokens": 2, "token_budget": 8192, "holdout": 0}
    rng = random.Random(0)

    def collect(setup, trainer, step):  # a tiny model's queries all fail, so pass some, as a real one's would
        (group,) = sample_and_score(trainer, step)
        scores = [replace(score, verdict="wrong") if rng.random() < step / 11 else score for score in group.scores]
        return [sql_retry.retry(setup, trainer, replace(group, scores=scores), step, 0)]

    with pretend_cuda():
        run = train(config(steps=10, beta=0, **settings), collect=collect)
        assert 2 <= len(shapes) == len(set(shapes)) <= 3
        shapes.clear()
        assistant = minigrpo.load(run, device="cuda")
        assert not any(assistant.ask("Names" + "?" * n).ok for n in range(20)) and len(shapes) == 2
    assert len({line["step"] for line in lines(run / "samples.jsonl") if "second try" in line["reason"]}) > 5


@pytest.mark.parametrize("stop", ["``", "a ", " ", "é"])
def test_a_stop_text_is_found_wherever_decoding_would_find_it(tiny, stop):
    tokenizer, rng = Tokenizer(tiny, stop_text=stop), random.Random(0)
    completions = [rng.choices([*"`a bcdé".encode(), 270], k=5) for _ in range(500)]
    wanted = [next((n for n in range(6) if stop in tokenizer.decode(ids[:n])), 0) for ids in completions]
    found = [next((n for n in range(1, 6) if tokenizer.ended(ids[:n])), 0) for ids in completions]
    assert found == wanted and any(wanted)


@pytest.fixture
def card(monkeypatch):
    def install(capability, count=1):
        facts = {"is_available": True, "device_count": count, "get_device_capability": capability, "set_device": None}
        facts |= {"get_arch_list": ["sm_75", "sm_80", "sm_90a", "compute_90"], "get_device_name": "card"}
        for name, value in facts.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    return install


def test_a_card_without_kernels_is_told_which_torch_to_install(card, monkeypatch):
    for capability in [(7, 5), (8, 9), (12, 0)]:
        card(capability)
        assert choose_device(None).type == "cuda"
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90"])
    with pytest.raises(UserError, match=r"12\.0.*the newest torch"):
        choose_device(None)
    card((7, 0))
    with pytest.raises(UserError, match=r"7\.0.*--device cpu.*whl/cu126"):
        choose_device(None)
    assert choose_device("cpu").type == "cpu"


def test_processes_never_share_a_card(card, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    card((8, 0), count=2)
    assert choose_device("cuda").type == "cuda"
    with pytest.raises(UserError, match="all 2 processes on one card"):
        choose_device("cuda:0")
    card((8, 0), count=1)
    with pytest.raises(UserError, match="a card of its own"):
        choose_device("cuda")


@pytest.mark.parametrize("has_bf16", [True, False])
def test_bf16_on_a_card_without_it_says_what_that_costs(trainer, capsys, has_bf16):
    with pretend_cuda(has_bf16=has_bf16):
        trainer(device="cuda", precision="bf16")
    assert ("no bf16 arithmetic" in capsys.readouterr().err) != has_bf16
