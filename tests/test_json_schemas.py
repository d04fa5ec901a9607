"""Schemas as Pydantic and model APIs write them, and the labels that go with them."""

import datetime
import enum
import json
import random
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from helpers import write_rows

from minigrpo import Config, UserError, load_task
from minigrpo.task.data import Row
from minigrpo.task.scoring import means

PET = {"type": "object", "properties": {"kind": {"enum": ["cat", "dog"]}}, "required": ["kind"]}


@pytest.fixture
def task_for(tmp_path):
    def make(schema):
        (tmp_path / "schema.json").write_text(json.dumps(schema))
        return load_task(Config(task="json", reward={"schema": str(tmp_path / "schema.json")}))

    return make


def example(task, **labels):
    return task.examples([Row({"prompt": "A note."} | labels, "a row")])[0]


def verdicts(task, labels, *answers):
    return [s.verdict for s in task.score([example(task, **labels)] * len(answers), list(map(json.dumps, answers)))]


def random_field(rng, depth):
    """A type, and a value of it."""
    colour = enum.Enum(f"Colour{rng.getrandbits(30)}", {"red": "Red", "blue": "Blue"}, type=str)
    plain = [
        (str, rng.choice(["Zoë", "007", "null", "[draft]", "1,200"])),
        (int, rng.randint(-9, 9)),
        (bool, rng.random() < 0.5),
        (Annotated[float, pydantic.Field(multiple_of=0.01)], rng.randrange(9999) / 100),
        (colour, colour.blue),
        (Literal[1, 2], 2),
        (datetime.date, datetime.date(2024, 2, 29)),
        (datetime.datetime, datetime.datetime(2024, 2, 29, tzinfo=datetime.UTC)),
        (uuid.UUID, uuid.UUID(int=rng.getrandbits(128))),
    ]
    if not depth or rng.random() < 0.3:
        return rng.choice(plain)
    (kind, value), (other, _) = random_field(rng, depth - 1), random_field(rng, depth - 1)
    model = random_model(rng, depth - 1)
    return rng.choice(
        [
            (type(model), model),
            (list[kind], [value] * rng.randint(0, 2)),
            (dict[str, kind], {"key": value}),
            (tuple[kind, int], (value, 1)),
            (kind | None, rng.choice([value, None])),
            (other | kind, value),
        ]
    )


def random_model(rng, depth):
    fields = {name: random_field(rng, depth) for name in rng.sample(["text", "ticket", "a", "b"], rng.randint(1, 3))}
    name, values = f"Model{rng.getrandbits(30)}", {key: value for key, (_, value) in fields.items()}
    kinds = {key: rng.choice([(kind, ...), (kind | None, None)]) for key, (kind, _) in fields.items()}
    if rng.random() < 0.3:  # a model that refers to itself is written as a root $ref
        kinds["next"] = (f"{name} | None", None)
    extra = pydantic.ConfigDict(extra=rng.choice(["forbid", "ignore"]))
    return pydantic.create_model(name, __config__=extra, **kinds)(**values)


def test_a_rows_own_labels_are_always_correct_and_no_near_miss_is(task_for):
    rng, roots = random.Random(0), set()
    for _ in range(150):
        model = random_model(rng, 2)
        task = task_for(schema := model.model_json_schema())
        roots.add("$ref" in schema)
        whole, brief = (model.model_dump(mode="json", exclude_defaults=short) for short in (False, True))
        for labels in (whole, brief):
            assert verdicts(task, labels, whole, brief) == ["correct" if labels else "valid"] * 2, (schema, labels)
        row = example(task, **whole)
        assert "A note." in row.text and json.loads(task.right_answer(row)) == whole
        misses = task.probes(row).near_misses
        assert misses and "correct" not in [s.verdict for s in task.score([row] * len(misses), misses)]
    assert roots == {True, False}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}},
        {"type": "function", "function": {"name": "pet", "parameters": PET}},
        {"tools": [{"toolSpec": {"inputSchema": {"json": PET}}}]},
        {"name": "pet", "input_schema": PET},
        {"allOf": [{"$ref": "#/definitions/Pet"}], "definitions": {"Pet": PET}},
        {"oneOf": [PET, {"properties": {"kind": {"const": "fish"}}, "required": ["kind"]}]},
    ],
)
def test_labels_count_inside_a_wrapper_or_a_union(task_for, schema):
    answers = [{"kind": "dog"}, {"kind": "cat"}, {"kind": "ox"}, {}]
    assert verdicts(task_for(schema), {"kind": " Dog"}, *answers) == ["correct", "wrong", "value", "keys"]


def test_a_file_with_no_schema_or_with_two_is_refused(task_for):
    for document, message in (({"kind": "cat"}, "no JSON Schema"), ([{"parameters": PET}] * 2, "several schemas")):
        with pytest.raises(UserError, match=message):
            task_for(document)


def test_inside_an_alternative_the_first_broken_rule_decides_the_rung(task_for):
    for rules, verdict in (({"enum": [1], "type": "integer"}, "value"), ({"type": "integer", "enum": [1]}, "type")):
        task = task_for({"properties": {"v": {"anyOf": [rules, {"type": "null"}]}}})
        assert verdicts(task, {}, {"v": "x"}) == [verdict]


def test_nullable_and_newer_formats_hold_in_an_old_draft(task_for):
    rules = {"type": "string", "format": "uuid", "nullable": True}
    task = task_for({"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"id": rules}})
    assert verdicts(task, {}, {"id": None}, {"id": "7"}, {"id": "\ud800"}) == ["correct", "value", "value"]


def test_a_null_stands_for_a_missing_key_but_not_for_a_value_or_an_item(task_for):
    task, label = task_for({"properties": {"v": {}}}), {"v": [{"a": 1, "b": None}]}
    answers = [[{"a": 1}], [{"a": 1, "c": None}], [{"a": None}], [{"a": 1, "b": {"c": None}}], [{"a": 1}, {"b": None}]]
    assert verdicts(task, label, *({"v": v} for v in answers)) == ["correct"] * 2 + ["wrong"] * 3


@pytest.mark.parametrize(
    ("rules", "label", "read"),
    [
        ({"type": "number"}, "$1,200.50", 1200.5),
        ({"type": "string", "pattern": "^[A-Z]+$"}, "nok", "NOK"),
        ({"items": PET}, [{"kind": "DOG"}], [{"kind": "dog"}]),
        ({"properties": {"n": {"type": "integer"}}}, {"n": None}, {}),
        ({"type": "integer", "maximum": 5}, 6, "v is 6, which no valid answer can match"),
        ({"type": "number"}, "1,200", "could mean 1.2 or 1200"),
        ({"format": "date"}, "29/02/2024", "is not a .date"),
        ({"format": "date-time"}, "2024-02-29 10:00:00", "it has no time zone"),
        ({"items": PET}, [{}], 'v.0 is {}.*"kind" is a required'),
        (False, 1, "no valid answer can match"),
    ],
)
def test_a_label_is_spelt_as_a_valid_answer_would_or_else_named(task_for, rules, label, read):
    task, row = task_for({"properties": {"v": rules}}), Row({"v": label}, "line 7")
    if isinstance(read, str) and " " in read:
        with pytest.raises(UserError, match=f"line 7: .*{read}"):
            task.labels(row)
    else:
        assert task.labels(row) == {"v": read}


def test_a_label_is_never_shown_as_the_text(task_for, tmp_path):
    task = task_for({"properties": {"Text": {"type": "string"}}})
    (row,) = task.examples(task.read(write_rows(tmp_path / "a.jsonl", [{"text": "the label", "prompt": "A note."}])))
    assert "A note." in row.text and "the label" not in row.text
    with pytest.raises(UserError, match="no column named ticket or prompt"):
        task.read(write_rows(tmp_path / "a.jsonl", [{"text": "the label"}]))


def test_the_start_says_which_fields_have_labels_and_which_columns_are_not_read(commands, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"ticket": "Help.", "category": "billing", "prio": 2, "id": 1}])
    said = commands.eval("--task", "json", "--data", data, "--audit").err
    assert "category in 1 of 1 rows, priority in none" in said
    assert "columns that are not read: id, prio" in said


@pytest.mark.parametrize(
    ("rules", "label", "same", "other"),
    [
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "12.50", [12.5, "12.5", "1.25e1"], [12.51, "012.5"]),
        ({"items": {"type": ["number", "string"]}}, [3], [["3.0"], [3.0]], [["3x"]]),
        ({"type": "string"}, "1.10", [" 1.10"], ["1.1"]),
        (
            {"format": "date-time"},
            "2024-05-01T10:00:00Z",
            ["2024-05-01t12:00:00.0+02:00"],
            ["2024-05-01T10:00:00+02:00"],
        ),
        ({"format": "time"}, "10:00:00Z", ["11:00:00+01:00"], ["11:00:00Z"]),
    ],
)
def test_equal_values_match_in_any_spelling_that_the_schema_allows(task_for, rules, label, same, other):
    got = verdicts(task_for({"properties": {"v": rules}}), {"v": label}, *({"v": v} for v in (*same, *other)))
    assert got == ["correct"] * len(same) + ["wrong"] * len(other)


def test_thinking_is_dropped_and_a_row_with_no_labels_is_never_counted_as_right(task_for):
    task = task_for(PET)
    examples = [example(task, kind="dog"), example(task, kind="cat"), example(task)]
    scores = task.score(examples, ['<think>{"kind": "dog"}?</think>\n{"kind": "cat"}'] * 3)
    assert [s.verdict for s in scores] == ["wrong", "correct", "valid"]
    assert means(scores)["accuracy"] == means(scores)["kind_accuracy"] == 0.5
    unlabelled = task_for(PET)
    assert "accuracy" not in means(unlabelled.score([example(unlabelled)], ['{"kind": "cat"}']))
