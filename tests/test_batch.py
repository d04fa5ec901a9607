import random

import pytest
import torch
from naive import as_trees, separately
from torch.nn.utils.rnn import pad_sequence

from minigrpo import batch
from minigrpo.batch import pack
from minigrpo.huggingface import load_model

CPU = torch.device("cpu")


def groups(seed=0):
    """Prompts and completions over three letters, so that they often share a start, or are equal."""
    rng = random.Random(seed)
    prompts = [[1, 2, *rng.choices(range(3), k=rng.randint(0, 20))] for _ in range(3)]
    return [p for p in prompts for _ in range(6)], [rng.choices([0, 100, 271], k=rng.randint(1, 9)) for _ in range(18)]


@pytest.mark.parametrize("budget", [1, 40, 512])
def test_values_and_gradients_are_those_of_separate_sequences(tiny, budget, monkeypatch):
    monkeypatch.setattr(batch, "HEAD_CHUNK", 7)
    model, (prompts, completions) = load_model(tiny), groups(budget)
    with monkeypatch.context() as short:
        short.setattr("minigrpo.model.QUERY_BLOCK", 5)
        ours = pad_sequence(as_trees(model, prompts, completions, 0.7, budget))
    naive = pad_sequence([separately(model, p, c, 0.7) for p, c in zip(prompts, completions, strict=True)])
    torch.testing.assert_close(ours, naive, atol=1e-5, rtol=1e-5)
    weights = torch.randn_like(ours)
    gradients = [torch.autograd.grad((values * weights).sum(), model.parameters()) for values in (ours, naive)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_completion_is_unmoved_by_its_siblings_its_padding_and_its_batch(tiny):
    model, (prompts, completions) = load_model(tiny), groups()
    alone = as_trees(model, prompts[:1], completions[:1])[0]
    for seed in range(1, 4):
        others = groups(seed)
        among = as_trees(model, prompts[:6] + others[0], completions[:1] + others[1][:5] + others[1])[0]
        torch.testing.assert_close(among, alone, atol=1e-5, rtol=1e-5)


def test_the_layout_is_the_one_in_the_docstring():
    (row,) = pack([[9, 9, 1, 1], [9, 9, 3], [9, 9, 1, 2]], 512, CPU)
    assert row.tokens.tolist() == [[9, 9, 1, 1, 2, 3]]
    assert row.positions.tolist() == [[0, 1, 2, 3, 3, 2]]
    assert row.ends.tolist() == [[6, 6, 5, 4, 5, 6]]


def test_a_prompt_is_held_once_until_repeating_it_is_cheaper():
    def shapes(prompt, new, budget):
        return [b.tokens.shape for b in pack([[0] * prompt + [g] * new for g in range(1, 9)], budget, CPU)]

    assert shapes(200, 40, 8192) == [(1, 520)]
    assert all(width < 1000 for _, width in shapes(64, 256, 8192))
    assert all(rows * width <= 300 for rows, width in shapes(200, 40, 300))
    assert shapes(1000, 40, 640) == [(1, 1320)]  # a prompt past the budget is still shared
    assert all(rows * width <= 1500 for rows, width in shapes(1000, 200, 640))
