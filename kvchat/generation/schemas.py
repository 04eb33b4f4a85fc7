"""Narrows a JSON schema for llguidance. What obeys the result obeys the schema."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

from kvchat.core.errors import UsageError

_MAPS = ("properties", "patternProperties", "$defs", "definitions")  # of names to schemas
_LISTS = ("prefixItems", "anyOf", "oneOf", "allOf")
_SINGLES = ("items", "additionalProperties")
_BOUNDS = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
_ALTERNATIVES = {"anyOf", "$ref", "const", "enum"}
_ON_CONTENTS = {"properties", "patternProperties", "required", "minProperties", "prefixItems", *_SINGLES}

# llguidance's formats allow 29 February in any year, and what parsers reject: the year 0000 and a 60th second.
# These patterns exclude only that, and leave the rest of the shape to the format.
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_DAY = f"([0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29"
_OTHER_DAY = "0*[1-9][0-9]*-((0[13-9]|1[0-2])-[0-9]{2}|02-([01][0-9]|2[0-8]))"
_DAY = f"({_LEAP_DAY}|{_OTHER_DAY})"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_FORMAT_LIMITS: dict[str, dict[str, Any]] = {
    "date": {"pattern": f"^{_DAY}"},
    "time": {"pattern": f"^{_TIME}"},
    "date-time": {"pattern": f"^{_DAY}[Tt]{_TIME}"},
    "hostname": {"maxLength": 253},
}


def narrowed(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    result = copy.deepcopy(dict(schema))
    parts = list(_parts(result))
    can_close = not any(map(_combines, parts))  # each of several combined parts may name only some properties
    for part in parts:
        _refuse_inexact(part)
        _round_bounds_inwards(part)
        _limit_format(part)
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


def _limit_format(part: dict[str, Any]) -> None:
    """The limit goes under allOf, so that the part's own pattern or length holds too."""
    limit = _FORMAT_LIMITS.get(str(part.get("format")))
    others = part.get("allOf", [])
    lists_its_values = "const" in part or "enum" in part
    if limit and isinstance(others, list) and not lists_its_values:
        part["allOf"] = [*others, limit]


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
