"""The JSON reward: its ladder, its labels, users' schemas, and the built-in tickets."""

import json
import random
from collections import Counter

import pytest
from helpers import CASES, ROOT, lines, write_rows

from minigrpo import Config, UserError, load_task
from minigrpo.task.data import Row

RIGHT = {"category": "billing", "priority": 3, "action": "reply"}
ORDERS = str(ROOT / "examples" / "orders" / "schema.json")
ORDER = {"customer": {"name": "Ada", "city": "Oslo"}, "items": [{"product": "mug", "quantity": 2}], "express": True}


def score(answer, labels=(), **options):
    task = load_task(Config(task="json", reward=options))
    examples = task.examples([Row({"ticket": "Help.", **dict(labels)}, "a row")])
    return task.score(examples, [answer if isinstance(answer, str) else json.dumps(answer)])[0]


@pytest.fixture(scope="module")
def splits():
    return {name: [e.row for e in examples] for name, examples in load_task(Config(task="json")).splits().items()}


def test_rescore_gives_every_case_its_score(commands):
    result = commands.eval("--task", "json", "--data", CASES / "tickets.jsonl", "--rescore")
    assert [line["reward"] for line in result.rows] == [case["score"] for case in lines(CASES / "tickets.jsonl")]


def test_content_is_added_only_to_a_perfect_format():
    assert (score(RIGHT, RIGHT).reward, score(RIGHT, RIGHT).verdict) == (2, "correct")
    assert score(RIGHT | {"priority": 4}, RIGHT).reward == pytest.approx(1 + 2 / 3)
    assert score(RIGHT | {"priority": 4}, RIGHT).reason == "priority is 4, expected 3"
    assert score(RIGHT | {"priority": 4}, {"category": "billing", "action": "close"}).reward == 1.5
    assert score(RIGHT | {"priority": 9}, RIGHT).reward == 0.95
    assert score(RIGHT, {"category": "account"}).reward == 1


@pytest.mark.parametrize(
    ("answer", "rates"),
    [
        (f"```json\n{json.dumps(RIGHT)}\n```", "extra_text"),
        (f"{json.dumps(RIGHT)} Done.", "extra_text"),
        ('{"category": "bil', ""),
        ([], "json_parse"),
        (RIGHT | {"priority": True}, "json_parse required_fields enum_valid"),
        (RIGHT | {"action": "wait"}, "json_parse required_fields type_valid"),
        (RIGHT, "json_parse required_fields type_valid enum_valid schema_valid"),
    ],
)
def test_each_rate_counts_its_own_rung(answer, rates):
    metrics = score(answer).metrics
    assert len(metrics) == 6 and {name for name in metrics if metrics[name]} == {f"{r}_rate" for r in rates.split()}


def test_the_options_of_an_experiment_file_take_effect():
    assert score(f"```json\n{json.dumps(RIGHT)}\n```", reject_markdown_fence=False).reward == 1
    assert score(RIGHT, required_fields=["category", "summary"]).reward == 0.2
    brief = {"category": "billing", "summary": " "}
    assert score(brief, required_fields=list(brief)).reward == 1
    assert score(brief, required_fields=list(brief), filler_penalty=0.1).reward == 0.9


def test_the_worked_examples_are_valid_and_shown_only_with_the_usual_keys():
    def prompt(**options):
        task = load_task(Config(task="json", reward=options))
        return task.examples([Row({"ticket": "Help."}, "a row")])[0].text

    answers = [line for line in (ROOT / "rewards/json/examples.txt").read_text().splitlines() if line.startswith("{")]
    assert {score(answer).reward for answer in answers} == {1} and all(answer in prompt() for answer in answers)
    assert "Examples:" not in prompt(required_fields=["category", "summary"])


def test_the_experiment_file_runs_and_shows_its_metrics(commands, tiny, tmp_path):
    small = ["--model", tiny, "--steps", 1, "--max-new-tokens", 2, "--eval-examples", 0, "--out", tmp_path / "run"]
    result = commands.train("--config", CASES / "experiment.yaml", *small)
    assert result.status == 0 and "schema_valid_rate=0" in result.err and "warning" not in result.err


def test_labels_are_read_in_any_spelling_and_an_illegal_one_is_named(commands, tmp_path):
    assert score(RIGHT, {"category": " Billing", "priority": "3.0", "action": ""}).reward == 2
    data = write_rows(tmp_path / "rows.jsonl", [{"ticket": "Help.", "priority": 9}])
    assert "line 1: priority is 9, which is not one of 1, 2" in commands.train("--task", "json", "--data", data).err


@pytest.mark.parametrize(
    ("change", "reward"),
    [
        ({}, 2),
        ({"note": ""}, 0.2),
        ({"customer": {"name": "Ada"}}, 0.2),
        ({"items": [{"product": "mug", "quantity": True}]}, 0.4),
        ({"items": [{"product": "mug", "quantity": 0}]}, 0.65 + 0.35 * 4 / 5),
        ({"express": False}, 1 + 4 / 5),
        ({"items": ORDER["items"] * 2}, 1 + 5 / 7),  # guessing more items costs
    ],
)
def test_a_nested_schema_has_the_same_ladder(change, reward):
    assert score(ORDER | change, ORDER, schema=ORDERS).reward == pytest.approx(reward)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,zip,count,note\nx,90210,2,null\n"),
        ("a.jsonl", '{"text":"x","zip":90210,"count":"2","note":null}'),
    ],
)
def test_a_label_takes_the_type_of_its_schema_and_null_is_a_label(tmp_path, name, content):
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    properties = {"zip": optional, "count": {"type": "integer"}, "note": {"type": ["string", "null"]}}
    (tmp_path / "schema.json").write_text(json.dumps({"properties": properties}))
    (tmp_path / name).write_text(content)
    task = load_task(Config(task="json", reward={"schema": str(tmp_path / "schema.json")}))
    assert task.labels(task.read(tmp_path / name)[0]) == {"zip": "90210", "count": 2, "note": None}


def test_repeated_items_can_be_penalised():
    assert score(ORDER | {"items": ORDER["items"] * 2}, ORDER, schema=ORDERS, filler_penalty=0.2).reward == 0.8


def test_a_reference_outside_the_schema_is_refused_and_one_inside_is_followed(tmp_path):
    path, other = tmp_path / "schema.json", tmp_path / "other.json"
    other.write_text('{"type": "integer"}')
    path.write_text(json.dumps({"properties": {"a": {"$ref": other.as_uri()}}}))
    with pytest.raises(UserError, match="nothing is fetched"):
        score({"a": 1}, schema=str(path))
    path.write_text(json.dumps({"properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}}))
    assert [score({"a": a}, schema=str(path)).reward for a in (1, "1")] == [1, 0.4]


@pytest.mark.parametrize(("valid", "options"), [(RIGHT, {}), (ORDER, {"schema": ORDERS, "filler_penalty": 0.1})])
def test_scoring_never_raises_on_any_text(valid, options):
    rng, task = random.Random(0), load_task(Config(task="json", reward=options))
    pieces = [*'{}[]",:\\\0\ud800é 0-', "NaN", "1e999", "9" * 5000, "[" * 5000, "null", "true", '"\\ud800"', "[]", "{}"]
    texts = []
    for _ in range(1500):
        text = json.dumps(valid).replace(",", " ,").replace("}", " }").split()
        text[rng.randrange(len(text))] = "".join(rng.choices(pieces, k=rng.randint(0, 2)))
        texts.append(" ".join(text))
    scores = task.score(task.examples([Row({"ticket": "Help."} | valid, "a row")]) * len(texts), texts)
    assert {"syntax", "type", "value"} <= {s.verdict for s in scores}
    assert all(s.reason.encode() and 0 <= s.reward <= 2 for s in scores)


def test_the_tickets_are_many_distinct_and_balanced(splits):
    tickets = [row["ticket"] for rows in splits.values() for row in rows]
    assert len(splits["train"]) >= 1500 and len(set(tickets)) == len(tickets) and all(splits.values())
    for field, values in {"category": 3, "priority": 5, "action": 3}.items():
        counts = Counter(row[field] for row in splits["train"])
        assert len(counts) == values and min(counts.values()) > 0.5 * len(splits["train"]) / values


def test_the_combinations_split_has_only_answers_that_training_lacks(splits):
    train, held_out = ({tuple(row[field] for field in RIGHT) for row in splits[s]} for s in ("train", "combinations"))
    assert len(held_out) > 1 and not train & held_out


def test_the_labels_follow_the_policys_rule_for_actions(splits):
    for row in (row for rows in splits.values() for row in rows):
        assert row["action"] in {1: ["close"], 5: ["escalate"]}.get(row["priority"], ["reply", "escalate"]), row.source
