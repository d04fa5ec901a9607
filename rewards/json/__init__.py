"""Text to strict JSON. An answer climbs a ladder of format to 1, and only then earns up to 1 more for being right."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from minigrpo.config import Config, read_options, setting
from minigrpo.errors import read_text, say
from minigrpo.task import Answer, Example, Probes, Prompt, Score, Task, data
from minigrpo.task.contract import after_thinking
from minigrpo.task.data import Row, read_rows

from .labels import LabelReader, aligned, fold, survey, ticket_labels
from .probes import near_misses, some_valid_answer
from .protocol import FREE_TEXT, TICKET_FIELDS, Faults, Place, leaves, parse_strict, spell, ticket_faults, walk
from .schemas import flattened, parts, read_schema, rules_at, schema_faults

HERE = Path(__file__).parent
SPLITS = ("train", "test", "paraphrase", "combinations", "edge")
FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


@dataclass
class Options:
    """What `reward:` may set."""

    schema: str | None = setting(None, "a JSON Schema file, in place of the ticket protocol")
    policy: str | None = setting(None, "a text file that says how to label, in place of the built-in policy")
    required_fields: list[str] = setting((), "the keys of an answer (default: category, priority, action)")
    reject_markdown_fence: bool = setting(True, "if false, one fence around the whole answer is ignored")
    filler_penalty: float = setting(0.0, "taken off for an empty string or a repeated item", least=0, most=0.25)
    parser: str = setting("json", "selects this task in an experiment file", choices=("json",))


class JsonTask(Task):
    option_fields = Options
    learning_rate = 2e-6
    fp32_learning_rate = 4e-7
    cpu_prompts_per_step = 8
    recipe = {  # benchmarks/search.yaml has its trials
        "lora_rank": 32,
        "learning_rate": 2e-4,
        "algorithm": "tail",
        "rollouts_per_prompt": 32,  # there are few answers, and identical completions are computed once
        "token_budget": 1400,  # lets the prompts share their long opening
    }
    max_new_tokens = 64
    has_labels = False  # in any row that it has read
    text_columns: Sequence[str] = ("ticket", "text", "prompt")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.options = options = read_options(Options, config)
        self.faults: Callable[[dict[str, Any]], Faults]
        self.labels: Callable[[Row], dict[str, Any]]
        policy = read_text(Path(options.policy)).strip() if options.policy else ""
        if options.schema:
            self.schema, validator = read_schema(Path(options.schema), options.required_fields)
            self.faults = partial(schema_faults, validator, self.schema)
            keys = [key for key in flattened(self.schema, self.schema).get("properties", {}) if key != "prompt"]
            self.labels = LabelReader(keys, validator)
            self.max_new_tokens = 160
            self.recipe = {key: value for key, value in self.recipe.items() if key != "rollouts_per_prompt"}
            request = "Extract the data from the text as one JSON object that follows this JSON Schema:"
            self.opening = f"{request}\n{json.dumps(self.schema, ensure_ascii=False)}\n\n{policy}".strip() + "\n\nText:"
            self.closing = "Answer with the JSON object alone, with no Markdown."
        else:
            fields = {key: TICKET_FIELDS.get(key, FREE_TEXT) for key in options.required_fields or TICKET_FIELDS}
            self.faults = partial(ticket_faults, fields=fields)
            keys, self.labels = list(fields), partial(ticket_labels, fields=fields)
            self.schema = {
                "properties": {k: {"enum": f.legal} if f.legal else {"type": "string"} for k, f in fields.items()}
            }
            if not policy:  # the worked examples answer with the usual keys, so they would mislead about any others
                files = ["policy.txt", "examples.txt"] if fields == TICKET_FIELDS else ["policy.txt"]
                policy = "\n\n".join(read_text(HERE / name).strip() for name in files)
            self.opening = f"{policy}\n\nTicket:"
            listed = ", ".join(map(json.dumps, fields))
            self.closing = f"Answer with one JSON object with the keys {listed}, and no other text."
        self.other_columns = keys
        # A column that holds a label is never the text, or the model would be shown its answer.
        self.text_columns = [name for name in self.text_columns if name not in map(data.fold, keys)]

    def splits(self) -> dict[str, list[Example]]:
        splits = super().splits()
        rows = [example.row for example in splits["train"] or splits["test"]]
        say(survey(rows, self.other_columns, [*self.text_columns, "completion"]))
        return splits

    def built_in(self) -> dict[str, list[Row]]:
        if self.options.schema:
            return {}
        rows = [row for path in sorted(HERE.glob("tickets/*.jsonl")) for row in read_rows(path)]
        for row in rows:
            row.source = row.source.replace(str(HERE / "tickets"), "built-in tickets")
        return {split: [row for row in rows if row["split"] == split] for split in SPLITS}

    def examples(self, rows: list[Row]) -> list[Example]:
        examples = []
        for row in rows:
            self.has_labels |= bool(self.labels(row))  # an illegal label stops the run now
            examples.append(Example(self.prompt(row.text(*self.text_columns)), row))
        return examples

    def prompt(self, text: str) -> Prompt:
        return [{"role": "user", "content": f"{self.opening}\n{text}\n\n{self.closing}"}]

    def score(self, examples: list[Example], completions: list[str]) -> list[Score]:
        pairs = zip(completions, (self.labels(example.row) for example in examples), strict=True)
        return [replace(self.judge(text, labels), graded=bool(labels)) for text, labels in pairs]

    def json_in(self, completion: str) -> str:
        text = after_thinking(completion).strip()
        fenced = None if self.options.reject_markdown_fence else FENCED.fullmatch(text)
        return fenced[1].strip() if fenced else text

    def judge(self, completion: str, labels: dict[str, Any]) -> Score:
        text = self.json_in(completion)
        rates = ("json_parse", "required_fields", "type_valid", "enum_valid", "schema_valid", "extra_text")
        metrics = {f"{rate}_rate": 0.0 for rate in rates} | {f"{key}_accuracy": 0.0 for key in labels}
        metrics |= {"field_accuracy": 0.0} if labels else {}
        try:
            answer = parse_strict(text)
        except ValueError as error:
            metrics["extra_text_rate"] = extra = has_extra_text(text)
            reason = "a fence or other text beside the JSON" if extra else f"not JSON: {error}"
            return Score(0.0, "syntax", reason, metrics)
        metrics["json_parse_rate"], standard = 1.0, json.dumps(answer, sort_keys=True)
        if not isinstance(answer, dict):
            return Score(0.1, "shape", "JSON, but not an object", metrics, standard)

        faults = self.faults(answer)
        metrics |= {
            "required_fields_rate": not faults.keys,
            "type_valid_rate": not (faults.keys or faults.types),
            "enum_valid_rate": faults.enums_valid,
            "schema_valid_rate": not (faults.keys or faults.types or faults.values),
        }
        # An item that the label lacks counts as a mistake, or a long list of guesses would pay.
        wanted, given = leaves(labels), leaves(aligned({key: answer[key] for key in labels if key in answer}, labels))
        places = [place for place in wanted | given if place]
        wrong = [p for p in places if p not in wanted or p not in given or self.differ(p, wanted[p], given[p])]
        if labels:
            metrics |= {f"{key}_accuracy": all(place[0] != key for place in wrong) for key in labels}
            metrics["field_accuracy"] = 1 - len(wrong) / len(places)

        penalty = self.options.filler_penalty * has_filler(answer)
        if faults.keys:
            return Score(0.2, "keys", faults.keys, metrics, standard)
        if faults.types:
            return Score(0.4, "type", faults.types, metrics, standard)
        if faults.values or penalty:
            reward = round(0.65 + 0.35 * faults.obeying - penalty, 9)
            return Score(reward, "value", faults.values or "an empty string or a repeated item", metrics, standard)
        mistakes = "; ".join(f"{spell(p)} is {given.get(p)!a:.40}, expected {wanted.get(p)!a:.40}" for p in wrong[:3])
        reason = mistakes or ("valid and right" if labels else "valid; the row has no labels")
        verdict = "wrong" if wrong else "valid" if self.has_labels and not labels else "correct"
        return Score(1 + metrics.get("field_accuracy", 0), verdict, reason, metrics, standard)

    def differ(self, place: Place, label: Any, value: Any) -> bool:
        if fold(label, is_numeric=False) == fold(value, is_numeric=False):
            return False
        kinds = str([part.get("type") for part in parts(rules_at(place, self.schema), self.schema, set())])
        return not re.search("number|integer", kinds) or fold(label, is_numeric=True) != fold(value, is_numeric=True)

    def usable(self, examples: list[Example], completions: list[str]) -> list[Answer]:
        def answer(completion: str) -> Answer:
            if not (score := self.judge(completion, {})).metrics["schema_valid_rate"]:
                return Answer(None, score.reason)
            value = parse_strict(self.json_in(completion))
            return Answer(json.dumps(value), value=value)

        return list(map(answer, completions))

    def card_prompt(self, example: Example) -> Prompt:
        return self.prompt("YOUR TEXT")

    def probes(self, example: Example) -> Probes:
        labels, filler = self.labels(example.row), some_valid_answer(self.schema)
        filler = filler if isinstance(filler, dict) else {}
        right = filler | labels
        if self.judge(json.dumps(right), labels).verdict not in ("correct", "valid"):  # too strict to fill in
            return Probes(super().probes(example).right, cheats=["{}"])
        misses = [json.dumps(right | miss) for miss in near_misses(labels, self.schema)]
        return Probes(json.dumps(right), misses, ["{}"])

    def right_answer(self, example: Example) -> str | None:
        """The labels, if they are a whole answer: a made-up value must not be taught."""
        labels = self.labels(example.row)
        text = json.dumps(labels, ensure_ascii=False)
        return text if labels and self.judge(text, labels).verdict == "correct" else super().probes(example).right


def has_extra_text(text: str) -> bool:
    """Whether text that is not strict JSON holds more than one attempt at it. A cut-off object does not."""
    try:
        return json.JSONDecoder().raw_decode(text)[1] < len(text)
    except (ValueError, RecursionError):
        return not text.startswith(("{", "[")) and bool(text)


def has_filler(answer: Any) -> bool:
    return any(
        (isinstance(value, str) and not value.strip())
        or (isinstance(value, list) and len({json.dumps(item, sort_keys=True) for item in value}) < len(value))
        for _, value in walk(answer)
    )
