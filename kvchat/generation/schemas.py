"""Narrows a JSON schema to the properties that it names. Otherwise a small model invents more, and may never finish."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

_MAPS = ("properties", "patternProperties", "$defs", "definitions")  # of names to schemas
_LISTS = ("prefixItems", "anyOf", "oneOf", "allOf")
_SINGLES = ("items", "additionalProperties")
_ALTERNATIVES = {"anyOf", "$ref", "const", "enum"}
_ON_CONTENTS = {"properties", "patternProperties", "required", "minProperties", "prefixItems", *_SINGLES}


def narrowed(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """What obeys the result obeys the schema. Where schemas combine, each may name some, so nothing is narrowed."""
    result = copy.deepcopy(dict(schema))
    parts = list(_parts(result))
    if any(map(_combines, parts)):
        return schema
    for part in parts:
        named = part.get("properties")
        required = part.get("required", [])
        if not (isinstance(named, dict) and named and isinstance(required, list)):
            continue
        wants_more = "minProperties" in part or any(not isinstance(name, str) or name not in named for name in required)
        if not wants_more:
            part.setdefault("additionalProperties", False)
    return result


def _combines(part: dict[str, Any]) -> bool:
    if "allOf" in part or "oneOf" in part:
        return True
    alternatives = len(_ALTERNATIVES & part.keys())
    return alternatives + bool(_ON_CONTENTS & part.keys()) > 1


def _parts(schema: object) -> Iterator[dict[str, Any]]:
    """The schema and all inside it. What is malformed is skipped, for llguidance to refuse."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, dict):
            inner = list(value.values())
        elif keyword in _LISTS and isinstance(value, list):
            inner = value
        else:
            inner = [value] if keyword in _SINGLES else []
        for each in inner:
            yield from _parts(each)
