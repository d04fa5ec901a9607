"""A row's labels: reading them, and making the audit's answers from them."""

import copy
from collections.abc import Iterator
from typing import Any

from minigrpo.task.data import CsvRow, Row, make_row

from .protocol import leaves


def fold(value: Any) -> tuple[bool, Any]:
    """A value as it is compared with its label: text whatever its case and outer spaces, and true unequal to 1."""
    return isinstance(value, bool), value.strip().casefold() if isinstance(value, str) else value


def read_labels(row: Row, schema: dict[str, Any]) -> dict[str, Any]:
    """The row's filled-in columns that are named after the schema's top-level keys."""
    labels: dict[str, Any] = {}
    for key, rules in schema.get("properties", {}).items():
        rules = rules if isinstance(rules, dict) else {}
        types = allowed_types(rules)
        if row.get(key) is None or not str(row[key]).strip():
            if key in row and row[key] is None and "null" in types and not isinstance(row, CsvRow):
                labels[key] = None  # in JSON a null is a label; an empty cell is the lack of one
            continue
        labels[key] = typed(row, key, types)
        if "enum" in rules:
            spellings = {str(legal).casefold(): legal for legal in rules["enum"]}
            spelt = str(labels[key]).strip().casefold()
            if not {spelt, spelt.removesuffix(".0")} & spellings.keys():
                raise row.error(f"{key} is {row[key]!r}, which is not one of {', '.join(map(str, rules['enum']))}")
            labels[key] = spellings[spelt if spelt in spellings else spelt.removesuffix(".0")]
    return labels


def allowed_types(rules: Any) -> set[str]:
    """The types that a schema names, itself or in its alternatives."""
    rules = rules if isinstance(rules, dict) else {}
    named, alternatives = rules.get("type", []), [*rules.get("anyOf", []), *rules.get("oneOf", [])]
    return {*([named] if isinstance(named, str) else named)}.union(*map(allowed_types, alternatives))


def typed(row: Row, key: str, types: set[str]) -> Any:
    """A label in a type that a valid answer can have: 90210 as text where text is wanted, and "2" as a number."""
    if "string" in types and types <= {"string", "null"}:
        return None if "null" in types and row[key] == "null" else row.text(key)
    if types and "string" not in types and isinstance(row[key], str):
        return make_row({key: row[key].strip()}, row.source, CsvRow).value(key)
    return row.value(key)


def some_valid_answer(rules: Any) -> Any:
    """A value that obeys a schema's common rules, made without reading any text."""
    rules = rules if isinstance(rules, dict) else {}
    if legal := rules.get("enum") or [rules[key] for key in ("const", "default") if key in rules]:
        return legal[0]
    if "properties" in rules:
        return {key: some_valid_answer(inner) for key, inner in rules["properties"].items()}
    if rules.get("type") == "array":
        return [some_valid_answer(rules.get("items"))] * rules.get("minItems", 0)
    least = rules.get("minimum", 1)
    return {"integer": least, "number": least, "boolean": False, "null": None}.get(str(rules.get("type")), "unknown")


def near_misses(labels: dict[str, Any], schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The labels with one value changed, for each value."""
    for place, value in leaves(labels).items() if labels else ():
        miss = copy.deepcopy(labels)
        holder: Any = miss
        rules: Any = schema
        for key in place:
            rules = rules.get("items") if isinstance(key, int) else rules.get("properties", {}).get(key)
            rules = rules if isinstance(rules, dict) else {}
        for key in place[:-1]:
            holder = holder[key]
        if "enum" in rules:
            other = next((legal for legal in rules["enum"] if legal != value), value)
        else:
            other = (
                not value if isinstance(value, bool) else value + 1 if isinstance(value, int | float) else f"{value}x"
            )
        holder[place[-1]] = other
        yield miss
