"""CI runs this file on both `tokenizers` 0.x and 1.x, so it does not use transformers."""

import json

import pytest
from tiny import BOS, END, EOS, SCHEMA, TEMPLATE, TURN, VOCABULARY, write_tokenizer

from minigrpo import Config, UserError
from minigrpo.backend.prompts import RunTokenizer
from minigrpo.huggingface import locate
from minigrpo.tokenizer import Tokenizer


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def tokenizer(tmp_path):
    return RunTokenizer(write_tokenizer(tmp_path), Config())


def test_a_prompt_has_one_start_token_though_template_and_tokenizer_each_add_one(tokenizer):
    assert tokenizer.encode(user("é")) == [BOS, TURN, *"user\né".encode(), END, TURN, *b"assistant\n"]
    assert tokenizer.encode("hi") == [BOS, *b"hi"]


def test_special_tokens_in_a_users_text_stay_text(tokenizer):
    text = "<schema> and <|end|></s>"
    assert tokenizer.encode(user(text)) == [BOS, TURN, *f"user\n{text}".encode(), END, TURN, *b"assistant\n"]
    assert tokenizer.encode(text) == [BOS, *text.encode()]


def test_the_reward_sees_every_token_but_the_final_stop(tokenizer):
    assert tokenizer.decode([SCHEMA, *b"{}", END]) == "<schema>{}"
    assert tokenizer.decode([*b"{}", SCHEMA]) == "{}<schema>"


def test_an_id_that_only_the_head_has_is_never_empty_text(tokenizer):
    assert tokenizer.decode([*"é".encode(), VOCABULARY - 1, VOCABULARY - 2, SCHEMA, END]) == "é\ufffd\ufffd<schema>"


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_metaspace_puts_spaces_where_it_does_in_the_whole_text(tmp_path, scheme, start):
    template = start + "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}a"
    path = write_tokenizer(tmp_path, template) / "tokenizer.json"
    settings = json.loads(path.read_text())
    settings["model"]["vocab"]["▁"] = settings["model"]["vocab"].pop("Ġ")
    settings["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    path.write_text(json.dumps(settings))
    first = b" " * (scheme == "always" or (scheme == "first" and not start))
    later = b" " * (scheme == "always")
    tokenizer, wanted = RunTokenizer(tmp_path, Config()), [BOS] * bool(start) + [*first, *b"a", END, *later, *b"a"]
    assert tokenizer.encode(user("a")) == wanted
    assert list(tokenizer.lengths([user("a")], 100)) == [len(wanted)]


@pytest.mark.parametrize("ending", [[END], []])
def test_a_completion_and_the_next_turn_make_the_longer_chat(tokenizer, ending):
    chat = [*user("?"), {"role": "assistant", "content": "a"}, *user("no <|end|>")]
    completion = [*b"a", *ending]
    assert tokenizer.encode(chat[:1]) + completion + tokenizer.next_turn(completion, "no <|end|>") == tokenizer.encode(
        chat
    )


def test_the_next_turn_closes_a_thought_that_the_template_opens(tmp_path):
    template = TEMPLATE + "{{ '<think>' if add_generation_prompt }}"
    tokenizer = RunTokenizer(write_tokenizer(tmp_path, template), Config(answer_opening="So"))
    assert tokenizer.text(tokenizer.next_turn([END], "Again.")).endswith("assistant\n<think>\n</think>\n\n")


def test_stops_are_the_generation_configs_the_tokenizers_and_the_templates(tmp_path):
    (write_tokenizer(tmp_path) / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert Tokenizer(tmp_path).stop_ids == {7, 9, EOS, END}


def test_template_arguments_reach_the_template(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path), template_arguments={"enable_thinking": False})
    assert tokenizer.decode(tokenizer.encode(user("?"))).endswith("assistant now\n")


def test_a_template_has_the_helpers_of_transformers(tmp_path):
    template = "  {% for m in messages %}\n{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    text = Tokenizer(write_tokenizer(tmp_path, template + "{{ strftime_now('%%') }}")).render(user("<é>") * 2, True)
    assert text == '{"role": "user", "content": "<é>"}%'


@pytest.mark.parametrize("template", ["{{ ''.__class__.__mro__ }}", "{{ raise_exception('no') }}", "{% if %}"])
def test_a_template_that_fails_or_leaves_the_sandbox_is_an_error(tmp_path, template):
    with pytest.raises(UserError, match="chat template"):
        Tokenizer(write_tokenizer(tmp_path, template))


def test_lengths_are_those_of_the_ids_and_huge_prompts_are_over_the_limit(tokenizer):
    prompts = [user("one <schema>"), "plain", user("")]
    assert list(tokenizer.lengths(prompts, 100)) == [len(tokenizer.encode(prompt)) for prompt in prompts]
    assert next(tokenizer.lengths([user("x" * 10**6)], 100)) > 100


@pytest.mark.checkpoint
def test_granites_special_tokens_in_a_question_stay_text():
    tokenizer, text = Tokenizer(locate("ibm-granite/granite-4.0-350m")), "Is <schema> before <|end_of_text|>?"
    special = set(tokenizer.special.values())
    ids = tokenizer.encode(user(text))
    assert [i for i in ids if i in special] == [i for i in tokenizer.encode(user("plain")) if i in special]
    assert text in tokenizer.decode(ids)


def rendered(folder, template, **settings):
    tokenizer = RunTokenizer(write_tokenizer(folder, template), Config(**settings))
    return tokenizer.text(tokenizer.encode(user("?")))


def test_tojson_takes_the_arguments_of_transformers_in_its_order(tmp_path):
    template = "{% set x = dict(b='é', a=1) %}{{ x | tojson }} {{ x | tojson(true, none, (',', ':'), true) }}"
    assert rendered(tmp_path, template) == '{"b": "é", "a": 1} {"a":1,"b":"\\u00e9"}'


@pytest.mark.parametrize(
    "template",
    [
        "{{ dict.update(messages[0], a=1) }}",
        "{{ namespace(__html__=1) }}",
        "{{ namespace({'_a': 1}) }}",
        "{% set n = namespace() %}{% set n._a = 1 %}",
        "{{ folder.exists() }}",
    ],
)
def test_a_template_gets_no_more_than_it_does_in_transformers(tmp_path, template):
    with pytest.raises(UserError, match=r"chat template of .* failed"):
        rendered(tmp_path, template, template_arguments={"folder": tmp_path})


def test_a_template_keeps_the_usual_uses_of_dict_and_namespace(tmp_path):
    template = "{% set n = namespace(self=1) %}{% set n.b = dict.fromkeys('k') %}{{ n.self }}{{ n.b }}"
    assert rendered(tmp_path, template) == "1{'k': None}"


@pytest.mark.parametrize(("opening", "end"), [("So", "\n</think>\n\n"), ("", ""), ("</think>So", "")])
def test_a_thought_that_the_template_opens_is_closed_before_an_opening(tmp_path, opening, end):
    assert rendered(tmp_path, "<think>{{ '\\n' }}", answer_opening=opening) == "<think>\n" + end
