"""Answers with which the audit tests the reward."""

from collections.abc import Iterator
from typing import Any

from .labels import changed
from .protocol import leaves
from .schemas import flattened, rules_at

MAX_DEPTH = 6  # a schema may refer to itself


def some_valid_answer(rules: Any, root: dict[str, Any] | None = None, depth: int = 0) -> Any:
    """A value that obeys a schema's common rules, made without reading any text."""
    root = root or rules
    rules = flattened(rules, root)
    if legal := rules.get("enum") or [rules[key] for key in ("const", "default") if key in rules]:
        return legal[0]
    if depth > MAX_DEPTH:
        return None
    if "properties" in rules:
        wanted = [key for key in rules["properties"] if depth < 2 or key in rules.get("required", ())]
        return {key: some_valid_answer(rules["properties"][key], root, depth + 1) for key in wanted}
    if rules.get("type") == "array":
        return [some_valid_answer(rules.get("items"), root, depth + 1) for _ in range(rules.get("minItems", 0))]
    least = rules.get("minimum", 1)
    return {"integer": least, "number": least, "boolean": False, "null": None}.get(str(rules.get("type")), "unknown")


def near_misses(labels: dict[str, Any], schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The labels with one value changed, for each value."""
    for place, value in leaves(labels).items() if labels else ():
        rules = flattened(rules_at(place, schema), schema)
        if "enum" in rules:
            other = next((legal for legal in rules["enum"] if legal != value), value)
        elif isinstance(value, bool):
            other = not value
        else:
            other = value + 1 if isinstance(value, int | float) else f"{value}x"
        yield changed(labels, place, other)
