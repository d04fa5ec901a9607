"""Chats as public data has them train the same weights as their plain form, or are refused with the cause."""

import csv
import json
import shutil
from pathlib import Path

import pyarrow
import pytest
import transformers
from helpers import outcome, write_rows
from pyarrow import parquet
from tiny import TEMPLATE, write_tokenizer

import minigrpo
from minigrpo import Config, UserError, load_task, train
from minigrpo.tokenizer import Tokenizer

SHOWS_ALL = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.tool_calls | default('') | tojson }}{% endfor %}" + TEMPLATE
)


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


def plain_row(n):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"ab"[n % 2]: n}}]}
    prompt = [*chat(("system", "S"), ("user", f"first {n}")), call, *chat(("user", f"two\nlines {n}"))]
    return {"prompt": prompt, "completion": f"a{n}", "tools": [{"name": "f", "parameters": {"ab"[n % 2]: "int"}}]}


def as_sharegpt(message):
    names = {"user": "Human", "assistant": "gpt", "system": "system"}
    return {"from": names[message["role"]], "value": message["content"]} if "content" in message else message


def as_parts(message):
    parts = [{"type": "text", "text": text} for text in message.get("content", "").split("\n")]
    return message | {"content": parts}


def whole(row):
    return row["prompt"] + chat(("assistant", row["completion"]))


ROWS = [plain_row(n) for n in range(6)]
LAYOUTS = {
    "parts": lambda row: row | {"prompt": list(map(as_parts, row["prompt"]))},
    "sharegpt": lambda row: {"conversations": list(map(as_sharegpt, whole(row))), "tools": row["tools"]},
    "chat completion": lambda row: row | {"completion": whole(row)[-1:]},
    "messages": lambda row: {"Messages": whole(row), "tools": json.dumps(row["tools"], indent=1)},
    "answer twice": lambda row: {"messages": whole(row)} | {k: row[k] for k in ("completion", "tools")},
    "system column": lambda row: {"system": "S", "messages": whole(row)[1:], "Tools": row["tools"][0]},
    "one by one": lambda row: {"messages": list(map(json.dumps, whole(row))), "tools": [json.dumps(row["tools"][0])]},
    "capitals": lambda row: {"messages": [m | {"role": m["role"].title()} for m in whole(row)], "tools": row["tools"]},
    "messages and completion": lambda row: {"messages": row["prompt"]} | {k: row[k] for k in ("completion", "tools")},
}


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    """Makes the config of a run that reads a warm start's answers, and whose template shows every field."""
    home = tmp_path_factory.mktemp("chats")
    (home / "my.py").write_text("def total(completion_ids, **_):\n    return list(map(sum, completion_ids))\n")
    model = write_tokenizer(shutil.copytree(tiny, home / "model"), SHOWS_ALL)
    usual = {"model": model, "reward": f"{home}/my.py:total", "precision": "fp32", "eval_examples": 0, "steps": 1}
    usual |= {"max_new_tokens": 4, "warm_start": 1, "warm_prompts_per_step": 4, "rollouts_per_prompt": 2}
    usual |= {"device": "cpu"}  # the weights are compared bit for bit, and a GPU sums in no fixed order
    return lambda data, **settings: Config(**usual | {"data": data, "out": tmp_path_factory.mktemp("run")} | settings)


@pytest.fixture(scope="module")
def plain(job):
    return learnt(train(job(ROWS)))


def learnt(run):
    return outcome(run)[2]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_trains_the_weights_of_its_plain_form(job, plain, layout):
    assert learnt(train(job(list(map(LAYOUTS[layout], ROWS))))) == plain


def test_so_do_parquet_a_dataset_and_csv(job, plain, tmp_path):
    from datasets import Dataset

    table = pyarrow.Table.from_pylist([{"messages": whole(row), "tools": row["tools"]} for row in ROWS])
    assert table.to_pylist()[0]["tools"][0]["parameters"] == {"a": "int", "b": None}
    parquet.write_table(table, tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages", "tools"], *(map(json.dumps, (whole(r), r["tools"])) for r in ROWS)])
    for data in (tmp_path / "rows.parquet", Dataset(table), tmp_path / "rows.csv"):
        assert learnt(train(job(data))) == plain


def test_tools_reach_the_template_as_in_transformers_and_a_null_that_was_typed_stays(job):
    row = ROWS[0] | {"tools": [{"name": "é", "default": None}]}
    config = job([row])
    (example,) = load_task(config).splits()["train"]
    theirs = transformers.AutoTokenizer.from_pretrained(config.model)
    wanted = theirs.apply_chat_template(row["prompt"], tools=row["tools"], add_generation_prompt=True)["input_ids"]
    assert Tokenizer(Path(config.model)).encode(example.messages, example.tools) == wanted


def test_tools_count_toward_a_prompts_length_and_a_template_that_ignores_them_is_named(job, tiny, capsys):
    with pytest.raises(UserError, match="too long"):
        train(job([ROWS[0] | {"tools": [{"name": "f" * 3000}]}]))
    train(job(ROWS, model=tiny))
    assert "has tools, which only a chat shows" in capsys.readouterr().err


def test_prompts_that_end_in_different_answers_must_say_which_is_meant(job, plain):
    rows = [{"prompt": whole(row), "tools": row["tools"]} for row in ROWS]
    with pytest.raises(UserError, match=r"6 of 6 chats end in an assistant's message.*--last-message answer"):
        train(job(rows))
    assert learnt(train(job(rows, last_message="answer"))) == plain
    assert load_task(job(rows, last_message="prompt")).splits()["train"][0].messages == rows[0]["prompt"]


@pytest.mark.parametrize(("column", "end"), [("prompt", "So:"), ("messages", "lines")])
def test_one_ending_for_all_prompts_is_an_opening_but_in_messages_an_answer(job, column, end):
    rows = [{column: row["prompt"] + chat(("assistant", "So:"))} for row in ROWS]
    assert load_task(job(rows)).splits()["train"][0].text.rstrip(" 0123456789").endswith(end)


def test_a_question_with_two_answers_is_held_out_whole(job):
    rows = [{"messages": chat(("user", f"q{n // 4}"), ("assistant", f"a{n}"))} for n in range(16)]
    splits = load_task(job(rows, holdout=0.25)).splits()
    assert [len({example.text for example in examples}) for examples in splits.values()] == [3, 1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": [{"role": "user", "content": [{"type": "image", "url": "a.png"}]}]}, "line 1: .* is not text"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "line 1: a message is from 'narrator'"),
        ({"messages": repr(whole(ROWS[0]))}, "line 1: .* is not valid JSON"),
        ({"prompt": "p", "completion": repr(whole(ROWS[0])[-1:])}, "line 1: .* is not valid JSON"),
        ({"prompt": "p", "tools": repr(ROWS[0]["tools"])}, "line 1: .* is not valid JSON"),
        ({"prompt": "p", "completion": ROWS[0]["prompt"][2:3]}, "line 1: .* not several turns or a tool call"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_row(job, row, cause):
    with pytest.raises(UserError, match=cause):
        train(job([row]))


@pytest.mark.parametrize("answer", ['[{"role": "admin"}]', '[{"from": "USD", "value": 3}]', '[{"role": "cut o'])
def test_an_answer_in_json_is_no_chat(job, answer):
    task = load_task(job([{"prompt": "p", "completion": answer}]))
    assert task.right_answer(task.splits()["train"][0]) == answer


def test_a_chat_completion_is_rescored(commands, tmp_path):
    rows = [{"ticket": "?", "completion": completion} for completion in ("[]", chat(("assistant", "[]")))]
    text, in_chat = commands.eval("--task", "json", "--rescore", "--data", write_rows(tmp_path / "a.jsonl", rows)).rows
    assert text == in_chat and text["verdict"] == "shape"


def test_a_question_gets_what_all_prompts_share_and_no_one_rows_turns(job):
    assert load_task(job(ROWS)).asked("Q") == minigrpo.Example(chat(("system", "S"), ("user", "Q")))
    shots = chat(("user", "1"), ("assistant", "2"))
    rows = [{"prompt": shots + chat(("user", text), ("assistant", "So")), "tools": [{"name": 1}]} for text in "abc"]
    wanted = minigrpo.Example(shots + chat(("user", "Q"), ("assistant", "So")), tools=[{"name": 1}])
    assert load_task(job(rows)).asked("Q") == wanted
    rows = [{"prompt": chat(("system", text), ("user", text))} for text in "abc"]
    assert load_task(job(rows)).asked("Q").text == "Q"
