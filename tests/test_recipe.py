"""Spending a step well: resampling, an answer's opening and stop text, topics, and the schedule."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
from helpers import lines
from naive import PROMPTS, sampler_of
from toy import Letters

from minigrpo import Example, Score, train
from minigrpo.huggingface import load_model
from minigrpo.run import alerts as watching
from minigrpo.task.order import in_blocks

alerts = partial(watching.alerts, could_warm_start=False, shown=[])


class HalfFlat(Letters):
    """Only the rows with an odd number tell completions apart."""

    def score(self, examples, completions):
        return [
            Score(sum(map(ord, c)) if int(e.text[-1]) % 2 else 0) for e, c in zip(examples, completions, strict=True)
        ]


def test_resampling_replaces_flat_groups_alone_and_leaves_the_reward_unbiased(config, tmp_path):
    settings = {"steps": 6, "learning_rate": 0}
    plain, resampled = (train(config(**settings, resample=n, out=tmp_path / str(n)), HalfFlat()) for n in (0, 3))
    for a, b in zip(lines(plain / "metrics.jsonl"), lines(resampled / "metrics.jsonl"), strict=True):
        assert a["reward"] == b["reward"] and b["flat_share"] == 0 and b["replaced_share"] == a["flat_share"]
    pairs = list(zip(lines(plain / "samples.jsonl"), lines(resampled / "samples.jsonl"), strict=True))
    assert {(a == b, a["reward"] > 0) for a, b in pairs if a["completion"]} == {(True, True), (False, False)}


@pytest.mark.parametrize(("reward", "rounds"), [(lambda text: 1, 3), (lambda text: sum(map(ord, text)), 1)])
def test_resampling_stops_at_its_limit_or_when_no_group_is_flat(config, reward, rounds):
    calls = []

    class Counted(Letters):
        def score(self, examples, completions):
            calls.append([example.text for example in examples])
            return [Score(reward(text)) for text in completions]

    train(config(steps=1, resample=2), Counted())
    assert len(calls) == len(set(map(tuple, calls))) == rounds


def test_an_opening_is_shown_to_model_and_reward_and_a_stop_text_ends_the_completion(config, trainer):
    class Framed(Letters):
        answer_opening, stop_text, max_new_tokens = "<a>", "q", 200

    run = train(config(steps=1, algorithm="dapo"), Framed())
    texts, [line] = [sample["completion"] for sample in lines(run / "samples.jsonl")], lines(run / "metrics.jsonl")
    assert all(text.startswith("<a>") and "q" not in text[:-1] for text in texts)
    assert line["cut_off_share"] <= 1 - sum(text.endswith("q") for text in texts) / len(texts) < 1
    loop = trainer(answer_opening="<a>", stop_text="xy")
    assert loop.encode(Example("p"))[-4:] == [*b"p<a>"]
    assert loop.sampler.ended([*b"wxy"]) and not loop.sampler.ended([*b"wx"])


@pytest.mark.parametrize("decode", ["decode_distinct", "decode_with_graphs"])
def test_a_stop_text_of_several_tokens_cuts_the_same_draws_short_and_saves_their_steps(tiny, monkeypatch, decode):
    def has_stop_text(ids):
        return any(a < 150 and b < 150 for a, b in zip(ids, ids[1:], strict=False))  # noqa: RUF007

    monkeypatch.setattr("minigrpo.cuda.cuda_graph", lambda step: step() or step)

    whole, short = sampler_of(load_model(tiny), (), 80), sampler_of(load_model(tiny), (), 80, ended=has_stop_text)
    steps = []
    short.step = lambda *arguments, step=short.step, **options: steps.append(step(*arguments, **options))
    short.decode_distinct = getattr(short, decode)
    for long_ones, short_ones in zip(whole(PROMPTS, 4, [0]), short(PROMPTS, 4, [0]), strict=True):
        for long, cut in zip(long_ones, short_ones, strict=True):
            assert long[: len(cut)] == cut and has_stop_text(cut) and not has_stop_text(cut[:-1])
    assert 0 < len(steps) < 79


def test_a_steps_prompts_share_a_topic_and_an_epoch_still_has_each_row_once(trainer):
    examples = [Example(str(n), topic=str(n % 3)) for n in range(28)]  # topics of 10, 9 and 9
    loop = replace(trainer(), examples=examples, rearrange=partial(in_blocks, 4))
    steps = [loop.examples_at(step, 4) for step in range(1, 8)]
    assert Counter(e.text for step in steps for e in step) == Counter(e.text for e in examples)
    assert [len({e.topic for e in step}) for step in steps] == [1] * 6 + [3]


def test_the_rate_that_is_logged_and_applied_rises_and_then_falls(config, trainer):
    settings = {"steps": 5, "warmup_steps": 2, "schedule": "linear", "learning_rate": 0.004}
    loop, rates = trainer(**settings), pytest.approx([0.002, 0.004, 0.003, 0.002, 0.001])
    assert [loop.optimizer.inner.param_groups[0]["lr"] for _ in loop.steps()] == rates
    assert [line["learning_rate"] for line in lines(train(config(**settings)) / "metrics.jsonl")] == rates
    assert trainer(learning_rate=1, warmup_steps=2).optimizer.schedule.factor(100) == 1


@pytest.mark.parametrize(
    ("steps_to_a_third", "flat", "warned"), [(10, 0.5, True), (100, 0.5, False), (10, 0.15, False)]
)
def test_entropy_that_falls_fast_and_flattens_groups_is_named_within_fifteen_steps(steps_to_a_third, flat, warned):
    calm = {"flat_share": flat, "top_answer_share": 0.2, "cut_off_share": 0, "kl": 0.1}
    history = [calm | {"entropy": 0.3 / 3 ** min(1, n / steps_to_a_third) * (n % 7 != 5)} for n in range(100)]
    assert any("entropy is collapsing" in message for message in alerts(history[:15])) == warned
    assert bool(list(alerts(history))) == warned
