"""Users' data and rewards as they are: other column names, chats, rows from Python, packages."""

import json
import shutil

import pytest
from helpers import ROOT, lines, write_rows
from tiny import BOS, END, TURN

from minigrpo import Config, UserError, load_task, train
from minigrpo.backend.prompts import RunTokenizer
from minigrpo.task.data import Row
from minigrpo.tokenizer import Tokenizer


def test_gsm8k_runs_as_it_is_published_and_has_an_accuracy(commands, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    (tmp_path / "gsm8k").mkdir()
    for name in ("train", "test"):
        write_rows(tmp_path / "gsm8k" / f"{name}.jsonl", [{"question": f"{name}?", "answer": "2*500\n#### 1,000"}])
    small = ["--model", tiny, "--steps", 1, "--max-new-tokens", 2, "--general", "none", "--out", "run"]
    assert commands.train("--config", "examples/gsm8k.yaml", *small).out.startswith("test: accuracy 0.0%")
    assert lines("run/samples.jsonl")[0]["prompt"].endswith("the final number.\n\ntrain?")
    tries = [{"Question": "?", "answer": "#### 1,000", "completion": text} for text in ("So $1000.00.", "1000 - 1")]
    rows = commands.eval("run", "--rescore", "--data", write_rows(tmp_path / "tries.jsonl", tries)).rows
    assert [row["verdict"] for row in rows] == ["correct", "wrong"]
    assert "no column named answr" in commands.eval("run", "--columns", "answer=answr").err


def test_a_model_is_evaluated_on_a_file_with_a_trl_reward(commands, tiny):
    flags = ["--data", ROOT / "examples/sums.jsonl", "--reward", f"{ROOT}/examples/trl_rewards.py:right"]
    assert "on 40 rows" in commands.eval(*flags, "--model", tiny, "--max-new-tokens", 2, "--general", "none").out


@pytest.mark.parametrize("kind", ["list", "Dataset"])
def test_rows_from_python_stay_with_the_run(commands, config, kind):
    from datasets import Dataset

    rows = [{"prompt": f"row {n}"} for n in range(10)]
    run = train(config(steps=1, data=rows if kind == "list" else Dataset.from_list(rows)))
    assert lines(run / "data.jsonl") == rows and f"data: {run}/data.jsonl" in (run / "config.yaml").read_text()
    train(config(steps=2, data=rows), resume=True)
    assert commands.train("--resume", run, "--steps", 3).status == 0
    with pytest.raises(UserError, match="one split of a Dataset"):
        config(data={"train": rows})


def scored(*functions, **options):
    task = load_task(Config(reward={"functions": list(functions), **options}))
    examples = task.examples([Row({"prompt": [{"role": "user", "content": "?"}]}, "a row")] * 2)
    return task.score(examples, ["<think>a</think>b", "no"])


def test_a_reward_may_come_from_an_installed_package():
    from minigrpo.cli import mapping

    (spec,) = mapping("reward", ["trl.rewards:think_format_reward"])["functions"]
    assert [s.verdict for s in scored(spec, correct="think_format_reward")] == ["correct", "wrong"]


POOLED = """
import multiprocessing
from .units import FACTOR

def size(completion):
    return FACTOR * len(completion[0]["content"])

def pooled(completions, log_metric):
    log_metric("longest", max(map(size, completions)))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(size, completions)
"""


@pytest.mark.parametrize("is_package", [True, False])
def test_a_reward_may_import_relatively_spawn_a_pool_and_log(tmp_path, is_package):
    (tmp_path / "rewards.py").write_text(POOLED)
    (tmp_path / "units.py").write_text("FACTOR = 2")
    if is_package:
        (tmp_path / "__init__.py").touch()
    assert scored(f"{tmp_path}/rewards.py:pooled")[1].metrics == {"longest": 34, "reward/pooled": 4}


def test_a_chat_that_ends_with_the_assistant_is_continued_and_a_null_content_is_empty(tiny):
    chat = [{"role": "tool", "content": None}, {"role": "assistant", "content": "So <|end|> "}]
    assert Tokenizer(tiny).encode(chat) == [BOS, TURN, *b"tool\n", END, TURN, *b"assistant\nSo <|end|> "]


def test_template_tokens_in_a_plain_prompt_are_text_with_a_warning_unless_raw(config, tiny, tmp_path, capsys):
    prompt = "<s><|turn|>user"
    assert Tokenizer(tiny).encode(prompt) == [BOS, *prompt.encode()]
    raw = RunTokenizer(tiny, Config(raw_prompts=True))
    assert raw.encode(prompt) == [BOS, TURN, *b"user"] and list(raw.lengths([prompt, "a"], 99)) == [6, 2]
    (tmp_path / "my.py").write_text("def zero(completions):\n    return [0] * len(completions)")
    for is_raw in (False, True):
        settings = {"task": None, "reward": f"{tmp_path}/my.py:zero", "data": [{"prompt": prompt}], "steps": 1}
        run = train(config(**settings, max_new_tokens=1, raw_prompts=is_raw, out=tmp_path / json.dumps(is_raw)))
        assert ("see --raw-prompts" in capsys.readouterr().err) != is_raw and run.exists()
