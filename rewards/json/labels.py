"""A row's labels: reading them as a valid answer would spell them, and comparing an answer with them."""

import copy
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from decimal import Decimal
from functools import reduce
from operator import getitem
from typing import Any

from minigrpo.task.data import CsvRow, Row

from .protocol import Field, Place, parse_strict, spell
from .schemas import alternatives

MISSING = object()


def fold(value: Any, is_numeric: bool) -> tuple[bool, Any]:
    """A value as it is compared with its label: text whatever its case and outer spaces, and true unequal to 1."""
    text = str(value).strip().upper()
    if is_numeric and re.fullmatch(r"[-+]?(0|[1-9]\d*)(\.\d+)?(E[-+]?\d{1,3})?", text):
        return False, Decimal(text)
    if re.match(r"[\d-]{10}T|\d\d:\d\d:", text):
        with suppress(ValueError):
            return False, (datetime if "T" in text else time).fromisoformat(text)
    return isinstance(value, bool), text.casefold() if isinstance(value, str) else value


def aligned(answer: Any, label: Any) -> Any:
    """The answer with its null keys as the label has them: a key that is null says what a missing one says."""
    if isinstance(answer, dict) and isinstance(label, dict):
        kept = {k: aligned(v, label.get(k)) for k, v in answer.items() if v is not None or k in label}
        return {key: None for key in label if label[key] is None} | kept
    if isinstance(answer, list) and isinstance(label, list):
        return [*map(aligned, answer, label), *answer[len(label) :]]
    return answer


def ticket_labels(row: Row, fields: dict[str, Field]) -> dict[str, Any]:
    labels: dict[str, Any] = {}
    for key, field in fields.items():
        if text := row.text(key, required=False):
            spellings = {str(legal): legal for legal in field.legal or ()}
            labels[key] = spellings.get(text.casefold().removesuffix(".0")) if spellings else text
            if labels[key] is None:
                raise row.error(f"{key} is {row[key]!r}, which is not one of {', '.join(spellings)}")
    return labels


@dataclass
class LabelReader:
    """Reads the columns that are named after a schema's top-level keys. The validator says which reading is right."""

    keys: Sequence[str]
    validator: Any

    def __call__(self, row: Row) -> dict[str, Any]:
        labels: dict[str, Any] = {}
        for key in self.keys:
            value = row.get(key)
            if isinstance(value, str) and value.strip():
                labels[key] = value.strip()
                if isinstance(row, CsvRow):
                    with suppress(ValueError):
                        labels[key] = self.cell(row, key)
            elif key in row and not isinstance(value, str) and (value is not None or not isinstance(row, CsvRow)):
                labels[key] = value  # in JSON a null is a label; an empty cell is the lack of one
        while errors := self.errors(labels):
            labels = self.mended(row, labels, errors)
        return labels

    def cell(self, row: Row, key: str) -> Any:
        """A cell has no type. It is the JSON that it spells, unless only text fits."""
        text = row.text(key)
        value = parse_strict(text.lower() if text.lower() in ("true", "false") else text)
        if isinstance(value, str) or (self.errors({key: value}, (key,)) and not self.errors({key: text}, (key,))):
            return text
        return row.number(key) or value if isinstance(value, float) else value

    def errors(self, labels: dict[str, Any], place: Place = ()) -> list[Any]:
        """What is wrong with the labels, or just at one place. A row need not label every key."""
        partial = len(labels) < len(self.keys)

        def nearest(errors: Any) -> Iterator[Any]:
            for error in errors:
                if branches := alternatives(error):
                    faults = (list(nearest(branch)) for branch in branches)  # a `const` tells a union's members apart
                    yield from min(faults, key=lambda some: (sum(e.kind.name == "const" for e in some), len(some)))
                elif error.instance_path and not (partial and {"then", "else"} & {*error.schema_path}):
                    yield error

        return [e for e in nearest(self.validator.iter_errors(labels)) if not place or tuple(e.instance_path) == place]

    def mended(self, row: Row, labels: dict[str, Any], errors: list[Any]) -> dict[str, Any]:
        """The labels with the first faulty value spelt in a way that fits."""
        place = tuple(errors[0].instance_path)
        here = [error for error in errors if tuple(error.instance_path) == place]
        value: Any = reduce(getitem, place, labels)
        as_cell = Row({spell(place): value}, row.source, row.separator)
        for reading in readings(value, here, lambda: as_cell.number(spell(place))):
            other = changed(labels, place, reading)
            opened = isinstance(value, str) and isinstance(reading, list | dict)  # its faults are mended next
            if not self.errors(other, place) and (opened or len(self.errors(other)) < len(errors)):
                return other
        fault = f"{spell(place)} is {value!r:.80}, which no valid answer can match: {here[0].message:.150}"
        if "time" in here[0].message and re.fullmatch(r"([\d-]{10}[T ])?\d\d?:[\d:.]+", str(value)):
            fault += "; it has no time zone, so add one, such as Z or +02:00"
        raise row.error(fault)


def readings(value: Any, errors: list[Any], number: Callable[[], Any]) -> Iterator[Any]:
    """Other values that a label may stand for, given what is wrong with it."""
    details = [error.kind.as_dict() for error in errors]
    if value is None:
        yield MISSING
    elif isinstance(value, dict):
        lacking = {detail["property"]: None for detail in details if "property" in detail}
        unwanted = {key for detail in details for key in detail.get("unexpected", ()) if value[key] is None}
        yield {key: inner for key, inner in (value | lacking).items() if key not in unwanted}
    elif not isinstance(value, list):
        text = value.strip() if isinstance(value, str) else json.dumps(value)
        legal = [option for detail in details for option in detail.get("options", [detail.get("expected_value")])]
        yield from (option for option in legal if str(option).casefold() == text.casefold() and option is not None)
        yield from (text, text.lower(), text.upper(), text.title())
        if isinstance(value, str) and (shown := number()) is not None:
            yield shown
        with suppress(ValueError):
            yield parse_strict(text.lower() if text.lower() in ("true", "false") else text)


def changed(labels: dict[str, Any], place: Place, value: Any) -> dict[str, Any]:
    """A copy with this value at that place. MISSING removes a key."""
    labels = copy.deepcopy(labels)
    holder: Any = reduce(getitem, place[:-1], labels)  # type: ignore[arg-type]
    if value is not MISSING:
        holder[place[-1]] = value
    elif isinstance(holder, dict):
        del holder[place[-1]]
    return labels


def survey(rows: Sequence[Row], keys: Sequence[str], known: Sequence[str]) -> str:
    """Which fields have labels. If one has none, also the columns that are not read, since one may be misnamed."""
    counts = {key: sum(row.get(key) not in (None, "") for row in rows) for key in keys}
    shares = [f"{key} in {count} of {len(rows)} rows" if count else f"{key} in none" for key, count in counts.items()]
    summary = f"labels: {', '.join(shares) or 'none, since the schema names no properties'}"
    unread = sorted({column for row in rows for column in row} - {*keys, *known})
    return f"{summary}; columns that are not read: {', '.join(unread)}" if unread and 0 in counts.values() else summary
