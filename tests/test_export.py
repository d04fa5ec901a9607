"""What leaves a run: model/ and adapter/ hold nothing private, and answer elsewhere as they did here."""

import json
import re
import shlex
import shutil

import pytest
import torch
import transformers
from helpers import CASES, lines, outcome, write_rows
from safetensors.torch import load_file
from sql_helpers import COUNT, database
from tiny import END, EOS, TEMPLATE, TURN, write_tokenizer

import minigrpo
from minigrpo import train
from minigrpo.backend.export import merged
from minigrpo.huggingface import stored_weights
from minigrpo.run import checkpoint
from minigrpo.tokenizer import Tokenizer

MARK = "zq7marker"
OWN_TASK = """
from minigrpo import Example, Score, Task

class Own(Task):
    def examples(self, rows):
        self.shot = getattr(self, "shot", rows[0]["prompt"])
        chats = [[{"role": "system", "content": self.shot}, {"role": "user", "content": r["prompt"]}] for r in rows]
        return [Example(chat, row, row.get("flaw") or "") for chat, row in zip(chats, rows)]

    def asked(self, question):
        return self.examples([{"prompt": question}])[0]

    def score(self, examples, completions):
        return [Score(len(text), "wrong", e.text) for e, text in zip(examples, completions)]
"""
LENGTH = "def length(completion_ids, **_):\n    return [sum(ids) for ids in completion_ids]\n"
THINKING = TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}\n"


def with_template(tiny, folder, template):
    return write_tokenizer(shutil.copytree(tiny, folder), template)


def marked_job(kind, home):
    """Settings and rows in which every field has the marker."""
    (home / "own.py").write_text(OWN_TASK)
    (home / "my.py").write_text(LENGTH)
    if kind == "sql":
        script = f"CREATE TABLE {MARK} (a INT); INSERT INTO {MARK} VALUES (1), (2), (5);"
        row = {"question": MARK, "evidence": MARK, "query": f"SELECT a FROM {MARK}", "sql_context": script}
        return {"task": "sql"}, [row | {"question": f"{MARK} {n}?"} for n in range(3)]
    if kind == "json":
        rows = [{"ticket": f"{MARK} {n}", "note": MARK, "completion": "{}" + MARK} for n in range(3)]
        return {"task": "json", "reward": {"required_fields": ["note"]}, "max_prompt_tokens": 4000}, rows
    if kind == "own":
        rows = [{"prompt": f"{MARK} {n}", "completion": MARK, "flaw": MARK * (n == 2)} for n in range(3)]
        return {"task": home / "own.py"}, rows
    chat = [{"role": role, "content": MARK, "name": MARK} for role in ("system", "user", "assistant", "user")]
    row = {"prompt": chat if kind == "chats" else MARK, "completion": MARK, "tools": [{"name": MARK}]}
    return {"task": None, "reward": f"{home}/my.py:length"}, [row] * 3


@pytest.mark.parametrize("kind", ["sql", "json", "own", "chats", "plain"])
def test_no_row_and_no_path_leaves_with_the_model(config, tiny, tmp_path, kind):
    home = tmp_path / MARK
    base = with_template(tiny, home / "base", "{{ tools | tojson }}" + TEMPLATE)
    for name, key in [("config.json", "_name_or_path"), ("tokenizer_config.json", "tokenizer_file")]:
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {key: str(base)}))
    settings, rows = marked_job(kind, home)
    data = write_rows(home / f"{MARK}.jsonl", rows)
    settings |= {"model": base, "data": data, "eval_data": data, "out": home / f"{MARK}-run", "eval_examples": 2}
    settings |= {"steps": 1, "prompts_per_step": 1, "rollouts_per_prompt": 2, "lora_rank": 2, "max_new_tokens": 48}
    run = train(config(**settings, warm_start=1, warm_prompts_per_step=1))
    assert MARK in lines(run / "samples.jsonl")[0]["prompt"] and "NOT HELD OUT" in (run / "model/README.md").read_text()
    files = [*run.rglob("model/*"), *run.rglob("adapter/*")]
    assert len(files) == 2 * (7 + 2)
    for file in files:
        assert not re.search(f"{MARK}|{re.escape(str(tmp_path.parent))}".encode(), file.read_bytes()), file


def by_the_card(run, **placeholders):
    """Runs the card's own program, and returns its variables."""
    program = re.search(r"(?s)```+python\n(.*?)\n```+\n", (run / "model" / "README.md").read_text())[1]
    for placeholder, text in {"MODEL_DIR": str(run / "model"), **placeholders}.items():
        program = re.sub(placeholder.replace("_", "[ _]") + "[ ,A-Z]*", lambda _, t=text: repr(t)[1:-1], program)
    exec(program, variables := {})
    return variables


HOSTILE = 'It\'s "{{ 7 }}" {% x %} \\n\n{# added by minigrpo #} é'


@pytest.mark.parametrize(
    ("template", "settings"),
    [
        (TEMPLATE, {"system": HOSTILE, "answer_opening": "So {{ 'a' }}:\n", "stop_text": "r"}),
        (TEMPLATE + "\n\n", {"template_arguments": {"enable_thinking": False}, "lora_rank": 16}),
        (THINKING, {"answer_opening": "So"}),
    ],
)
def test_transformers_gives_the_answers_of_ask(config, tiny, tmp_path, template, settings):
    base = with_template(tiny, tmp_path / "base", template)
    sampling = {"do_sample": True, "repetition_penalty": 9.0, "eos_token_id": EOS}
    (base / "generation_config.json").write_text(json.dumps(sampling))
    taught = {"a": "the first", "Why not?": "other", "12 + 30": "42"}
    rows = [{"prompt": question, "completion": answer} for question, answer in taught.items()]
    warm = {"warm_start": 60, "warm_prompts_per_step": 3, "warm_learning_rate": 0.02, "max_new_tokens": 12}
    run = train(config(model=base, data=rows, holdout=0, steps=0, **warm, **settings))
    model, answers = minigrpo.load(run), set()
    for question in (*taught, "never seen"):
        theirs = by_the_card(run, YOUR_MESSAGE=question)
        example = model.setup.asked(question)
        assert theirs["prompt"]["input_ids"][0].tolist() == model.setup.encode(example)
        assert [theirs["ids"].tolist()] == model.draw(example, 0.0, 1)
        answers.add(model.ask(question).answer)
    assert len(answers) > 1


@pytest.mark.parametrize(("stop_text", "ending"), [("", [END]), ("k", [])])
def test_generate_stops_at_the_stop_text_and_at_an_end_of_turn_that_is_not_eos(config, stop_text, ending):
    rows = [{"prompt": f"p{n}", "completion": "So: ok"} for n in range(8)]
    settings = {"warm_start": 30, "warm_learning_rate": 0.02, "answer_opening": "So:", "stop_text": stop_text}
    run = train(config(data=rows, steps=0, **settings))
    theirs = by_the_card(run, YOUR_MESSAGE="p1")
    assert theirs["ids"].tolist() == [*b" ok", *ending] and theirs["answer"] == minigrpo.load(run).ask("p1").answer


def test_an_export_with_a_stop_text_works_in_a_pipeline_in_generate_and_in_trl(config, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    rows = [{"prompt": f"p{n}", "completion": "So: ok"} for n in range(8)]
    settings = {"warm_start": 30, "warm_learning_rate": 0.02, "answer_opening": "So:", "stop_text": "k"}
    model, chat = str(train(config(data=rows, steps=0, **settings)) / "model"), [{"role": "user", "content": "p1"}]
    pipeline = transformers.pipeline("text-generation", model, device="cpu")
    assert pipeline(chat)[0]["generated_text"][-1]["content"].startswith(" ok")
    prompt = pipeline.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert "So: ok" in pipeline.tokenizer.decode(pipeline.model.generate(**prompt)[0])

    def reward(completions, **_):
        return [float(n) for n in range(len(completions))]

    size = {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4}
    arguments = GRPOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, save_strategy="no", **size)
    assert GRPOTrainer(model, reward, arguments, Dataset.from_list([{"prompt": chat}] * 2)).train().global_step == 1


def test_transformers_splits_text_by_tokenizer_json_whatever_class_the_base_names(config, tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    rules, named = (json.loads((base / name).read_text()) for name in ("tokenizer.json", "tokenizer_config.json"))
    (base / "tokenizer.json").write_text(json.dumps(rules | {"normalizer": {"type": "Lowercase"}}))
    (base / "tokenizer_config.json").write_text(json.dumps(named | {"tokenizer_class": "GPT2Tokenizer"}))
    run = train(config(model=base, steps=1, answer_opening="so"))
    setup = minigrpo.load(run).setup
    assert by_the_card(run, YOUR_MESSAGE="AB")["prompt"]["input_ids"].tolist() == [setup.encode(setup.asked("ab"))]


def test_ollama_finds_the_chat_template_in_the_tokenizers_config(config):
    model = train(config(steps=1, answer_opening="So")) / "model"
    template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
    assert template == (model / "chat_template.jinja").read_text() != TEMPLATE


@pytest.mark.parametrize(
    ("precision", "rank", "dtype"), [("fp32", 0, "float32"), ("bf16", 2, "float32"), ("bf16", 0, "bfloat16")]
)
def test_the_cards_vllm_commands_have_the_settings_of_the_evaluation(config, precision, rank, dtype):
    run = train(config(steps=1, precision=precision, lora_rank=rank, stop_text="`'$x"))
    card = (run / "model" / "README.md").read_text()
    serve, ask = (shlex.split(re.search(f"(?m)^{name} .*", card)[0]) for name in ("vllm", "curl"))
    request = json.loads(ask[-1])
    assert serve[serve.index("--dtype") + 1] == dtype and request["messages"] == by_the_card(run)["messages"]
    assert (request["temperature"], request["stop"], request["max_tokens"]) == (0, ["`'$x"], 6)


def test_a_plain_prompt_gets_no_template_elsewhere_either(config, tmp_path):
    (tmp_path / "my.py").write_text(LENGTH)
    run = train(config(task=None, reward=f"{tmp_path}/my.py:length", data=[{"prompt": "p"}], answer_opening="="))
    assert by_the_card(run, YOUR_PROMPT="1+1")["prompt"]["input_ids"].tolist() == [[256, *b"1+1="]]
    assert TURN in Tokenizer(run / "model").encode([{"role": "user", "content": "?"}])


def test_the_card_shows_where_the_rows_own_turns_go(config, tmp_path):
    (tmp_path / "my.py").write_text(LENGTH)
    roles = ("system", "user", "assistant", "user", "assistant")
    rows = [{"prompt": [{"role": r, "content": t} for r, t in zip(roles, f"S12{n}A", strict=True)]} for n in "xyz"]
    rows = [{"prompt": "plain"}, *rows]
    run = train(config(task=None, reward=f"{tmp_path}/my.py:length", data=rows, holdout=0, answer_opening="="))
    theirs = by_the_card(run, THE_SYSTEM="S", ANY_EARLIER="1", THEIR="2", YOUR_MESSAGE="Q", THE_LAST="A")
    setup = minigrpo.load(run).setup
    assert theirs["prompt"]["input_ids"][0].tolist() == setup.encode(setup.asked("Q"))


def test_the_cards_form_is_the_sql_tasks_prompt(config, tmp_path):
    shop = database(tmp_path / "shop.sqlite", (CASES / "shop.sql").read_text(encoding="utf-8"))
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "How many?", "query": COUNT}])
    run = train(config(task="sql", db=shop, data=data, steps=1, max_new_tokens=2))
    setup = minigrpo.load(run).setup
    schema = setup.task.question(setup.task.read(data)[0]).database.schema
    theirs = by_the_card(run, YOUR_CREATE=schema, YOUR_QUESTION="Who?")
    assert theirs["prompt"]["input_ids"][0].tolist() == setup.encode(setup.asked("Who?"))


def test_as_the_model_of_another_run_an_export_brings_only_its_weights(config, tiny, tmp_path):
    settings = {"system": HOSTILE, "answer_opening": "So", "template_arguments": {"enable_thinking": False}}
    first = train(config(steps=1, learning_rate=0, stop_text="a", **settings))
    second, plain = (train(config(model=model, out=tmp_path / model.name)) for model in (first / "model", tiny))
    assert outcome(second) == outcome(plain)
    assert (second / "model" / "chat_template.jinja").read_text() == TEMPLATE + "\n"


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"lora_rank": 4, "learning_rate": 0.02}, torch.float16),
        ({"lora_rank": 4, "learning_rate": 1e-5}, torch.float32),
        ({"learning_rate": 0.02}, torch.float32),
    ],
)
def test_merged_weights_are_rounded_only_where_that_keeps_what_was_learnt(config, tiny, settings, dtype):
    run = train(config(**settings))
    weights = checkpoint.weights(run)
    exact = stored_weights(merged(weights, tiny) if "lora_rank" in settings else weights, tiny)
    wanted = {name: weight.to(dtype) for name, weight in exact.items()}
    torch.testing.assert_close(load_file(run / "model" / "model.safetensors"), wanted, atol=0, rtol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(run / "model").dtype == torch.float32


@pytest.mark.parametrize("rank", [0, 4])
def test_a_warm_start_alone_writes_one_model_and_can_be_extended(commands, config, tmp_path, rank):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"p{n}", "completion": "abc"} for n in range(20)])
    settings = {"data": rows, "warm_start": 2, "warm_learning_rate": 0.02, "lora_rank": rank, "eval_examples": 2}
    run, straight = train(config(**settings, steps=0)), train(config(**settings, steps=2, out=tmp_path / "straight"))
    assert list(run.rglob("model.safetensors")) == [run / "model" / "model.safetensors"]
    assert commands.train("--resume", run, "--steps", 2).status == 0
    assert outcome(run) == outcome(straight) and lines(run / "answers.jsonl") == lines(straight / "answers.jsonl")


def test_an_adapter_folder_is_never_ignored(commands, config, tiny, tmp_path):
    adapter = train(config(lora_rank=2, steps=1)) / "adapter"
    beside = shutil.copytree(adapter, shutil.copytree(tiny, tmp_path / "both"), dirs_exist_ok=True)
    for folder in (adapter, beside):
        result = commands.eval("--task", "json", "--model", folder, "--ask", "?")
        assert result.status == 2 and "merge_and_unload" in result.err


def test_a_stale_shard_index_does_not_hide_the_weights(config, straight, tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    (base / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": "gone"}}))
    assert outcome(train(config(model=base))) == straight
