"""Walks a JSON schema: its parts, what they refer to, and the cases into which they split a value."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from .lark import UnenforceableError

Part = dict[str, Any]
Case = tuple[Part, ...]  # a value obeys the own keywords of all of these

MAX_CASES = 5_000
_MAPS = ("properties", "patternProperties")  # of names to schemas
_LISTS = ("prefixItems", "items", "anyOf", "oneOf", "allOf")  # `items` is a list in draft 7's tuples
_SINGLES = ("items", "additionalItems", "additionalProperties")
_NEUTRAL = {"$ref", "allOf", "anyOf", "oneOf", "title", "description", "default", "discriminator"}  # say nothing alone
_BASE = "http://schema.invalid/"  # for a schema without an $id. Nothing is ever fetched.


class Schema:
    """What is malformed is skipped here, and left for llguidance to refuse."""

    def __init__(self, root: Part) -> None:
        self.root = root
        self.is_draft_4 = "draft-04" in str(root.get("$schema"))
        self._bases: dict[int, str] = {}
        self._named: dict[str, object] = {_BASE: root}
        self._index(root, _BASE)

    def _index(self, value: object, base: str) -> None:
        if isinstance(value, dict):
            name = value.get("$id", value.get("id") if self.is_draft_4 else None)
            if isinstance(name, str):
                self._named.setdefault(urljoin(base, name).rstrip("#"), value)
                base = urldefrag(urljoin(base, name)).url
            if isinstance(value.get("$anchor"), str):
                self._named[f"{base}#{value['$anchor']}"] = value
            self._bases[id(value)] = base
            value = list(value.values())
        for each in value if isinstance(value, list) else ():
            self._index(each, base)

    def target_of(self, part: Part) -> object:
        """None if it has no $ref, or one that points outside."""
        reference = part.get("$ref")
        if not isinstance(reference, str):
            return None
        address, fragment = urldefrag(reference)
        address = urljoin(self._bases[id(part)], address)
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{address}#{fragment}")
        target = self._named.get(address)
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(target, list):
                target = {str(place): each for place, each in enumerate(target)}
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target

    def parts(self, start: object) -> Iterator[Part]:
        """`start` and all that it holds or refers to, once each."""
        seen = set()
        pending = [start]
        while pending:
            part = pending.pop()
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                for keyword, value in part.items():
                    pending += _inside(keyword, value)
                pending.append(self.target_of(part))

    def cases(self, parts: Sequence[object], within: tuple[int, ...] = ()) -> list[Case]:
        """The ways to obey all of `parts`. llguidance has checked that the branches of a oneOf do not overlap."""
        cases: list[Case] = [()]
        for part in parts:
            cases = _combined(cases, self._cases_of(part, within))
        return cases

    def _cases_of(self, part: object, within: tuple[int, ...]) -> list[Case]:
        if not isinstance(part, dict):
            return [()] if part else []
        if id(part) in within:
            raise UnenforceableError("a $ref leads back to itself")
        within = (*within, id(part))
        also = list(part.get("allOf", ()))
        if "$ref" in part:
            if (target := self.target_of(part)) is None:
                raise UnenforceableError("a $ref points outside the schema")
            also.append(target)
        cases = _combined([() if part.keys() <= _NEUTRAL else (part,)], self.cases(also, within))
        for keyword in ("anyOf", "oneOf"):
            if keyword in part:
                cases = _combined(cases, [case for each in part[keyword] for case in self._cases_of(each, within)])
        return cases


def _combined(cases: list[Case], others: list[Case]) -> list[Case]:
    if len(cases) * len(others) > MAX_CASES:
        raise UnenforceableError(f"its alternatives combine in over {MAX_CASES:,} ways")
    return [tuple({id(part): part for part in case + other}.values()) for case in cases for other in others]


def _inside(keyword: str, value: object) -> list[object]:
    if keyword in _MAPS and isinstance(value, dict):
        return list(value.values())
    if keyword in _LISTS and isinstance(value, list):
        return value
    return [value] if keyword in _SINGLES else []


def own_keywords(part: Part) -> Part:
    """Without the schemas that it holds or refers to."""
    own = {key: value for key, value in part.items() if key not in (*_LISTS, *_SINGLES, "$ref", "properties")}
    if isinstance(own.get("patternProperties"), dict):
        own["patternProperties"] = dict.fromkeys(own["patternProperties"], True)
    return own
