"""Strict JSON, the ladder's rungs, and the built-in ticket protocol."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

MAX_DEPTH = 64

Place = tuple[str | int, ...]  # the keys and indices that lead to a value


@dataclass(frozen=True)
class Faults:
    """What is wrong with an object, rung by rung. "" is nothing."""

    keys: str = ""
    types: str = ""
    values: str = ""
    obeying: float = 1.0  # the share of values that obey their other rules
    enums_valid: bool = True


def parse_strict(text: str) -> Any:
    """`json.loads`, less what it allows beyond JSON. Raises ValueError."""

    def no_constant(name: str) -> NoReturn:
        raise ValueError(f"{name} is not JSON")

    def finite(digits: str) -> float:
        return number if math.isfinite(number := float(digits)) else no_constant(digits[:20])

    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            raise ValueError("a key appears twice")
        return result

    try:
        value = json.loads(text, parse_constant=no_constant, parse_float=finite, object_pairs_hook=no_repeats)
        if all(len(place) <= MAX_DEPTH for place, _ in walk(value)):
            return value
    except RecursionError:
        pass
    raise ValueError(f"nested more than {MAX_DEPTH} deep")


def walk(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """A value and everything inside it."""
    yield place, value
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from walk(inner, (*place, key))


def leaves(value: Any) -> dict[Place, Any]:
    return {place: inner for place, inner in walk(value) if not (isinstance(inner, dict | list) and inner)}


def spell(place: Sequence[str | int]) -> str:
    return ".".join(map(str, place)) or "the object"


@dataclass(frozen=True)
class Field:
    kind: type
    legal: tuple[Any, ...] | None  # None allows any value of the kind
    weight: float


TICKET_FIELDS = {
    "category": Field(str, ("billing", "technical", "account"), 0.15),
    "priority": Field(int, (1, 2, 3, 4, 5), 0.05),
    "action": Field(str, ("reply", "escalate", "close"), 0.15),
}
FREE_TEXT = Field(str, None, 0.05)


def ticket_faults(answer: dict[str, Any], fields: dict[str, Field]) -> Faults:
    illegal = [
        k for k, f in fields.items() if f.legal and (type(answer.get(k)) is not f.kind or answer[k] not in f.legal)
    ]
    mistyped = [key for key, field in fields.items() if type(answer.get(key)) is not field.kind]  # True is no int
    return Faults(
        keys=f"keys {list(answer)!a:.100}, expected {list(fields)}" if answer.keys() != fields.keys() else "",
        types="; ".join(f"{key} is not {'an integer' if fields[key].kind is int else 'a string'}" for key in mistyped),
        values="; ".join(f"{key} {answer.get(key)!a:.40} is not one of {fields[key].legal}" for key in illegal),
        obeying=1 - sum(fields[key].weight for key in illegal) / sum(field.weight for field in fields.values()),
        enums_valid=not any(fields[key].kind is str for key in illegal),
    )
