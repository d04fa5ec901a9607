"""What shape an answer must have: the built-in ticket protocol, or a user's JSON Schema."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from minigrpo.errors import UserError, read_json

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


def spell(place: Place) -> str:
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


def read_schema(path: Path, required: list[str]) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Faults]]:
    """The schema, with any `required` keys in place of its own, and the function that finds an answer's faults."""
    try:
        import jsonschema
        import referencing.exceptions
        import referencing.jsonschema
    except ImportError as error:
        raise UserError("reward.schema needs: pip install jsonschema") from error
    schema = read_json(path)
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise UserError(f"{path} must describe a JSON object")
    schema |= {"required": required} if required else {}
    dialect = jsonschema.validators.validator_for(schema)
    try:
        dialect.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise UserError(f"{path} is not a valid JSON Schema: {error.message}") from error
    registry: Any = referencing.Registry()  # empty, so nothing is ever fetched
    resolver = registry.resolver_with_root(referencing.jsonschema.DRAFT202012.create_resource(schema))
    for place, target in walk(schema):
        if place[-1:] == ("$ref",) and isinstance(target, str):
            try:
                resolver.lookup(target)
            except referencing.exceptions.Unresolvable as error:
                raise UserError(f"{path}: $ref {target} is not in the file, and nothing is fetched") from error
    validator = dialect(schema, registry=registry, format_checker=dialect.FORMAT_CHECKER)

    def faults(answer: dict[str, Any]) -> Faults:
        rungs: dict[str, list[Any]] = {"keys": [], "types": [], "values": []}
        for error in validator.iter_errors(answer):
            error = cause(error)
            rungs[SCHEMA_RUNGS.get(str(error.validator), "values")].append(error)
        broken = {tuple(error.absolute_path) for errors in rungs.values() for error in errors}
        values = leaves(answer)
        obeying = sum(not any(place[:n] in broken for n in range(len(place) + 1)) for place in values)
        first = {
            rung: f"{spell(tuple(e[0].absolute_path))}: {e[0].message:.150}" if e else "" for rung, e in rungs.items()
        }
        enums_valid = not any(e.validator in ("enum", "const", "required") for errors in rungs.values() for e in errors)
        return Faults(first["keys"], first["types"], first["values"], obeying / len(values), enums_valid)

    return schema, faults


SCHEMA_RUNGS = {"type": "types"} | dict.fromkeys(
    ["required", "dependentRequired", "additionalProperties", "unevaluatedProperties"], "keys"
)


def cause(error: Any) -> Any:
    """The fault behind a failed anyOf or oneOf: that of an alternative whose type fits, if there is one."""
    if not error.context:
        return error
    unfit = {e.relative_schema_path[0] for e in error.context if e.validator == "type" and not e.relative_path}
    return cause(next((e for e in error.context if e.relative_schema_path[0] not in unfit), error.context[0]))
