"""The sandbox's process for validating JSON, since a schema's pattern may take for ever to match."""

import json
import runpy
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import cache
from itertools import chain, combinations, islice
from pathlib import Path
from typing import Any

import referencing
import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from llguidance import regex_to_lark

Check = Callable[[Any, Any, Any, Any], Iterator[Exception]]  # jsonschema's: validator, keyword's value, value, schema

MATCH_SECONDS = 0.1  # other replies wait meanwhile
MAX_READINGS = 64

_formats: dict[str, str] = {}
_unchecked: list[str] = []  # the keywords that could not be applied to the present value


def matching(_: Any, pattern: str, value: Any, part: Any) -> Iterator[Exception]:
    """In the grammar's dialect, which is not Python's: a class may hold a class, as [\\w.] comes to."""
    if isinstance(value, str) and not regex.search(
        regex_to_lark(pattern, "dw"), value, regex.V1, timeout=MATCH_SECONDS
    ):
        yield ValidationError(f"{value!r:.60} does not match {pattern!r}")


def formatted(_: Any, name: str, value: Any, part: Any) -> Iterator[Exception]:
    pattern = None if "enum" in part or "const" in part else _formats.get(name)
    if pattern and isinstance(value, str) and not regex.fullmatch(pattern, value):
        yield ValidationError(f"{value!r:.60} is no {name}")


def multiple(_: Any, step: float, value: Any, part: Any) -> Iterator[Exception]:
    """In decimals: as doubles, 0.07 is no multiple of 0.01."""
    if type(value) in (int, float) and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value!r:.60} is no multiple of {step}")


def exclusive(keyword: str, inclusive: str) -> Check:
    """Draft 4 and OpenAPI 3.0 write true beside the inclusive bound, often without naming their draft."""

    def check(validator: Any, bound: Any, value: Any, part: Any) -> Iterator[Exception]:
        if bound is True and inclusive in part:
            bound = part[inclusive]
        if not isinstance(bound, bool):
            yield from Draft202012Validator.VALIDATORS[keyword](validator, bound, value, part)

    return check


def tolerant(keyword: str, check: Check) -> Check:
    """A keyword that is malformed must not hide a flaw that another finds."""

    def checked(*arguments: Any) -> Iterator[Exception]:
        try:
            yield from check(*arguments) or ()
        except Exception:
            _unchecked.append(keyword)

    return checked


@cache
def judge_for(draft: Any) -> Any:
    checks = draft.VALIDATORS | {"pattern": matching, "format": formatted, "multipleOf": multiple}
    for inclusive in ("minimum", "maximum"):
        keyword = f"exclusive{inclusive.title()}"
        checks |= {inclusive: Draft202012Validator.VALIDATORS[inclusive], keyword: exclusive(keyword, inclusive)}
    return validators.extend(draft, {keyword: tolerant(keyword, check) for keyword, check in checks.items()})


def blamed(errors: Iterable[Any]) -> set[object]:
    """The keys of the outermost object at which anything is wrong, in any branch of the schema."""
    return {key for error in errors for key in (*islice(error.absolute_path, 1), *blamed(error.context))}


def strings_among(texts: dict[str, str], value: dict[str, Any], judge: Any) -> dict[str, str]:
    """As a rule, all that are blamed. It takes a search where a schema's branches differ in them."""
    if not (errors := list(judge.iter_errors(value))):
        return {}
    suspects = [(key, texts[key]) for key in sorted(texts.keys() & blamed(errors) or texts)]
    choices = chain.from_iterable(combinations(suspects, size) for size in range(len(suspects), 0, -1))
    readings = [{}, *map(dict, islice(choices, MAX_READINGS))]
    return min(readings, key=lambda strings: len(list(judge.iter_errors(value | strings))))


def validate(request: dict[str, Any]) -> dict[str, str]:
    _formats.update(request["formats"])
    _unchecked.clear()
    schema = request["schema"]
    # It is taken out, since a $ref to a root that has it would bring back jsonschema's own checks.
    draft = validators.validator_for({"$schema": str(schema.pop("$schema", ""))}, Draft202012Validator)
    judge = judge_for(draft)(schema, registry=referencing.Registry())  # with an empty registry, nothing is fetched
    if "texts" in request:
        return strings_among(request["texts"], json.loads(request["json"]), judge)
    if error := next(judge.iter_errors(json.loads(request["json"])), None):
        return {"flaw": f"at {error.json_path!a:.60}, {error.message:.200}"}
    return {"unchecked": f"the schema's {_unchecked[0]} is malformed, slow or not supported"} if _unchecked else {}


if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).with_name("sandbox_worker.py")))["serve"](validate)
