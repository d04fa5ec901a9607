"""Reward functions written for TRL."""

import threading

import pytest
from helpers import lines, write_rows

from minigrpo import Config, Example, Task, UserError, train
from minigrpo.task.data import Row
from minigrpo.task.functions import RewardFunctions
from minigrpo.task.scoring import checked_scores

CHAT = [{"role": "user", "content": "hi"}]


def scores(*functions, **options):
    task = RewardFunctions(Config(reward=options), *functions)
    rows = [Row({"prompt": "plain", "answer": 1}, "row 1"), Row({"prompt": CHAT}, "row 2")]
    return checked_scores(task, task.examples(rows), ["a", "b"])


def test_a_function_gets_trls_arguments_for_plain_and_chat_prompts():
    seen = {}
    scores(lambda **arguments: seen.update(arguments) or [0, 0])
    assert seen.pop("log_metric") and seen.pop("log_extra") and seen.pop("trainer_state")
    assert seen == {
        "prompts": ["plain", CHAT],
        "completions": ["a", [{"role": "assistant", "content": "b"}]],
        "completion_ids": [[], []],
        "answer": [1, None],
    }


def test_the_reward_is_the_weighted_sum_of_the_functions_that_apply():
    async def first(completions):
        return [2, None]

    def second(answer, **_):
        return answer

    both, neither = scores(first, second, weights=[0.25, 3])
    assert (both.reward, neither.reward) == (3.5, None) and sorted(both.metrics.values()) == [1, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, environments: [], "needs `environments`"),
        (lambda log_extra: log_extra("a", [1, 2, 3]) or [0, 0], "log_extra got 3 values of a for 2 completions"),
        (lambda answer: [1 / value for value in answer], r"<lambda> raised TypeError.*at row 2"),
        (lambda answer: [value or float("nan") for value in answer], r"<lambda> returned nan.*at row 2"),
        (lambda answer: [1], r"<lambda> returned 1 values for 2 completions.*row"),
    ],
)
def test_a_faulty_function_is_named_with_its_row(function, message):
    with pytest.raises(UserError, match=message):
        scores(function)


def test_a_function_named_by_a_flag_trains_on_the_sampled_ids(commands, tiny, tmp_path):
    (tmp_path / "my.py").write_text("def first(completion_ids, **_):\n    return [ids[0] for ids in completion_ids]\n")
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "plain"}, {"prompt": CHAT}])
    small = ["--model", tiny, "--steps", 1, "--max-new-tokens", 1, "--general", "none", "--out", tmp_path / "run"]
    result = commands.train("--data", data, "--reward", f"{tmp_path / 'my.py'}:first", *small)
    assert result.status == 0 and result.out.startswith("test: reward")
    plain = [sample for sample in lines(tmp_path / "run" / "samples.jsonl") if sample["reward"] < 128]
    assert plain and all(sample["completion"] == chr(int(sample["reward"])) for sample in plain)


def test_a_function_gets_the_step_counts_and_logs_columns_of_its_own(config):
    def by_step(completions, completion, trainer_state, log_extra):
        log_extra("wanted", completion)
        log_extra("step", [{1}] * len(completions))
        return [10 * trainer_state.max_steps + trainer_state.global_step] * len(completions)

    rows = [{"prompt": f"p{n}", "completion": f"p{n}"} for n in range(10)]
    settings = config(task=None, data=rows, steps=2, max_new_tokens=1, eval_examples=1, eval_every=1)
    run = train(settings, RewardFunctions(settings, by_step))
    assert [(line["reward"], line["eval_reward"]) for line in lines(run / "metrics.jsonl")] == [(20, 22), (21, 22)]
    assert all(
        line["wanted"] == line["prompt"] and line["logged/step"] == "{1}" for line in lines(run / "samples.jsonl")
    )


def test_a_function_that_edits_its_arguments_changes_no_row_and_no_other_completion(config):
    seen = set()

    def editing(prompts, completions, tags):
        for chat, reply, own in zip(prompts, completions, tags, strict=True):
            seen.add((len(chat), chat[0]["content"], len(reply), len(own)))
            chat += reply
            chat[0]["content"] += "!"
            own.append(reply.pop())
        return [0] * len(prompts)

    settings = config(task=None, data=[{"prompt": CHAT, "tags": []}], steps=3)
    run = train(settings, RewardFunctions(settings, editing, editing))
    assert seen == {(1, "hi", 1, 0)} and {line["prompt"] for line in lines(run / "samples.jsonl")} == {"hi"}


def test_a_task_that_edits_its_examples_changes_no_row(config):
    lock, seen = threading.Lock(), set()

    class Editing(Task):
        def splits(self):
            return {"train": [Example([{"role": "user", "content": "hi"}], {"tries": [], "lock": lock})]}

        def score(self, examples, completions):
            first = examples[0]
            seen.add((first.text, len(first.row["tries"]), first.row["lock"] is lock, first is examples[1]))
            first.messages[0]["content"] += "!"
            first.row["tries"] += completions
            return [0] * len(examples)

    train(config(task=None, steps=2), Editing())
    assert seen == {("hi", 0, True, True)}
