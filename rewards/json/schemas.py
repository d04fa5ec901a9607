"""A user's JSON Schema: reading it, and sorting what jsonschema-rs finds wrong with an answer onto the ladder."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minigrpo.errors import UserError, read_json

from .protocol import Faults, Place, leaves, spell, walk

SHAPES = {"properties", "$ref", "allOf", "anyOf", "oneOf", "additionalProperties", "patternProperties"}
RUNGS = {"type": "types"} | dict.fromkeys(["required", "additionalProperties", "unevaluatedProperties"], "keys")


def library() -> Any:
    try:
        import jsonschema_rs
    except ImportError as error:
        raise UserError("reward.schema needs: pip install jsonschema-rs") from error
    return jsonschema_rs


def read_schema(path: Path, required: list[str]) -> tuple[dict[str, Any], Any]:
    """The schema, with any `required` keys in place of its own, and its validator."""
    schema = unwrapped(read_json(path), path) | ({"required": required} if required else {})
    try:
        validator = validator_for(schema)
    except ValueError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} is not a valid JSON Schema on its own (nothing is fetched): {cause}") from error
    if "object" not in flattened(schema, schema).get("type", "object"):
        raise UserError(f"{path} must describe a JSON object")
    return schema, validator


def unwrapped(document: Any, path: Path) -> dict[str, Any]:
    """The one schema in a document, which may be a response format or a tool, as a model API takes it."""

    def is_schema(value: Any) -> bool:
        return isinstance(value, dict) and bool(SHAPES & value.keys() or value.get("type") in ("object", "array"))

    found = {place: value for place, value in walk(document) if is_schema(value)}
    outermost = [place for place in found if not any(place[:n] in found for n in range(len(place)))]
    if len(outermost) > 1:
        raise UserError(f"{path} holds several schemas, such as at {spell(outermost[1])}; keep one")
    is_bare = isinstance(document, dict) and (not document or {"type", "required"} & document.keys())
    if not (outermost or is_bare):
        raise UserError(f"{path} holds no JSON Schema: it needs `type` or `properties`")
    return found[outermost[0]] if outermost else document


def validator_for(schema: dict[str, Any]) -> Any:
    """It fetches nothing, checks every format whatever the draft, and takes OpenAPI's `nullable`."""
    rs, schema = library(), json.loads(json.dumps(schema))
    if "json-schema.org" not in str(schema.get("$schema")):
        schema.pop("$schema", None)
    for _, rules in list(walk(schema)):
        if isinstance(rules, dict) and rules.get("nullable") is True:
            either = [{key: rules.pop(key) for key in list(rules)}, {"type": "null"}]
            rules["anyOf"] = either
    formats = {
        name: rs.validator_for({"format": name}, validate_formats=True).is_valid
        for name in rs.known_formats(rs.Draft202012)
    }
    return rs.validator_for(schema, formats=formats, validate_formats=True, offline=True)


def schema_faults(validator: Any, schema: dict[str, Any], answer: dict[str, Any]) -> Faults:
    answer = json.loads(json.dumps(answer, ensure_ascii=False).encode(errors="replace"))  # Rust takes no lone surrogate
    errors = [cause(error, schema) for error in validator.iter_errors(answer)]
    first = dict.fromkeys(("keys", "types", "values"), "")
    for error in reversed(errors):
        first[RUNGS.get(error.kind.name, "values")] = f"{spell(error.instance_path)}: {error.message:.150}"
    broken, values = {tuple(error.instance_path) for error in errors}, leaves(answer)
    obeying = sum(not any(place[:n] in broken for n in range(len(place) + 1)) for place in values)
    enums_valid = not any(error.kind.name in ("enum", "const", "required") for error in errors)
    return Faults(first["keys"], first["types"], first["values"], obeying / len(values), enums_valid)


def alternatives(error: Any) -> list[list[Any]]:
    """The errors of each branch of a failed anyOf or oneOf; only of those whose type fits, if any does."""

    def misfit(inner: Any) -> bool:
        return inner.kind.name in ("type", "falseSchema") and inner.instance_path == error.instance_path

    branches = getattr(error.kind, "context", [])
    return [branch for branch in branches if not any(map(misfit, branch))] or branches if all(branches) else []


def cause(error: Any, schema: dict[str, Any]) -> Any:
    """The fault behind a failed anyOf or oneOf: the first, as the schema is written, of the first branch that fits."""

    def position(error: Any) -> list[int]:
        rules: Any = schema
        order, items = [], (step for step in error.instance_path if isinstance(step, int))
        for key in error.evaluation_path:
            keys = list(rules) if isinstance(rules, dict) else range(len(rules)) if isinstance(rules, list) else []
            if key not in keys:
                break
            order += [keys.index(key), next(items, 0) if key in ("items", "prefixItems") else 0]
            rules = target(rules[key], schema) if key == "$ref" else rules[key]
        return order

    branches = alternatives(error)
    return cause(min(branches[0], key=position), schema) if branches else error


def flattened(rules: Any, root: dict[str, Any]) -> dict[str, Any]:
    """The rules that hold at one place, gathered from behind each $ref, allOf and alternative. The first found wins."""
    result: dict[str, Any] = {}
    for part in parts(rules, root, set()):
        properties = result.get("properties", {})
        result = part | result
        if "properties" in part:
            result["properties"] = properties | {k: v for k, v in part["properties"].items() if k not in properties}
    return result


def rules_at(place: Place, schema: dict[str, Any]) -> Any:
    rules: Any = schema
    for key in place:
        outer = flattened(rules, schema)
        inner = outer.get("properties", {}).get(key, outer.get("additionalProperties"))
        items = dict(enumerate(outer.get("prefixItems", [])))
        rules = items.get(key, outer.get("items")) if isinstance(key, int) else inner
    return rules


def parts(rules: Any, root: dict[str, Any], followed: set[str]) -> Iterator[dict[str, Any]]:
    if not isinstance(rules, dict):
        return
    yield rules
    inner = [part for key in ("allOf", "anyOf", "oneOf") for part in rules.get(key, [])]
    if (reference := rules.get("$ref")) and reference not in followed:
        followed.add(reference)
        inner.insert(0, target(reference, root))
    for part in inner:
        yield from parts(part, root, followed)


def target(reference: str, root: dict[str, Any]) -> Any:
    """What a $ref points at, or None if it is relative to an inner $id."""
    rs = library()
    try:
        found = rs.Registry([("urn:root", root)]).resolver("urn:root").lookup(reference).contents
    except (rs.ReferencingError, ValueError):
        return None
    return next((rules for _, rules in walk(root) if rules == found), found)  # the library's copy has sorted keys
