"""Narrows a JSON schema for llguidance. What obeys the result obeys the schema."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from kvchat.core.errors import UsageError

from .string_formats import narrow_format

_MAPS = ("properties", "patternProperties", "$defs", "definitions")  # of names to schemas
_LISTS = ("prefixItems", "items", "anyOf", "oneOf", "allOf")  # `items` is a list in draft 7's tuples
_SINGLES = ("items", "additionalItems", "additionalProperties")
_BOUNDS = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
_ALTERNATIVES = {"anyOf", "$ref", "const", "enum"}
_ON_CONTENTS = {"properties", "patternProperties", "required", "minProperties", "prefixItems", *_SINGLES}


def narrowed(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    result = copy.deepcopy(dict(schema))
    parts = list(_parts(result))
    can_close = not any(map(_combines, parts))  # each of several combined parts may name only some properties
    for part in parts:
        _refuse_inexact(part)
        _round_bounds_inwards(part)
        narrow_format(part)
        if can_close:
            _close(part)
    return result


def _required(part: dict[str, Any]) -> set[str]:
    names = part.get("required")
    return set(map(str, names)) if isinstance(names, list) else set()


def _close(part: dict[str, Any]) -> None:
    """Forbids properties that are not named. A small model would invent some, and might never finish."""
    named = part.get("properties")
    if isinstance(named, dict) and named and _required(part) <= named.keys() and "minProperties" not in part:
        part.setdefault("additionalProperties", False)


def _refuse_inexact(part: dict[str, Any]) -> None:
    """Refuses what llguidance accepts but would not enforce."""
    for keyword in ("const", "enum", "multipleOf"):
        if _has_large_integer(part.get(keyword)):
            raise UsageError(f"Cannot enforce a schema's {keyword} with an integer beyond 2^53. Make that a string.")
    least = part.get("minProperties")
    if isinstance(least, int | float) and least > len(_required(part)) + 1:
        raise UsageError("Cannot enforce a schema's minProperties, since a key could repeat. Use required instead.")


def _has_large_integer(value: object) -> bool:
    """llguidance holds numbers as floats."""
    if isinstance(value, dict | list):
        return any(map(_has_large_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53


def _round_bounds_inwards(part: dict[str, Any]) -> None:
    """llguidance holds bounds as floats, which would round a common one such as 2^63 - 1 outwards."""
    for keyword, inwards in _BOUNDS.items():
        bound = part.get(keyword)
        if isinstance(bound, int) and 2**53 < abs(bound) < 1e308:
            part[keyword] = int(math.nextafter(bound, inwards))


def _combines(part: dict[str, Any]) -> bool:
    if "allOf" in part or "oneOf" in part:
        return True
    alternatives = len(_ALTERNATIVES & part.keys())
    return alternatives + bool(_ON_CONTENTS & part.keys()) > 1


def _parts(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema and all that it holds or refers to, once each. What is malformed is left for llguidance to refuse."""
    seen = set()
    pending: list[object] = [root]
    while pending:
        part = pending.pop()
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending.extend(_inside(part))
            pending.append(_target_of(part.get("$ref"), root))


def _inside(part: dict[str, Any]) -> Iterator[object]:
    for keyword, value in part.items():
        if keyword in _MAPS and isinstance(value, dict):
            yield from value.values()
        elif keyword in _LISTS and isinstance(value, list):
            yield from value
        elif keyword in _SINGLES:
            yield value


def _target_of(reference: object, root: dict[str, Any]) -> object:
    """Finds what stands outside `$defs`, such as OpenAPI's #/components/schemas/NAME."""
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target
