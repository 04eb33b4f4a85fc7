"""Has jsonschema judge a finished answer or call. It runs in a child process, since a pattern can hang it."""

import json
import logging
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from kvchat.core.errors import UsageError
from kvchat.core.naming import naming
from kvchat.text.call_reader import StringFinder
from kvchat.text.calls import ToolCall
from kvchat.text.sandbox import judge

from .string_formats import FORMATS

log = logging.getLogger(__name__)


def require_valid(answer: str, schema: Mapping[str, Any]) -> None:
    """What cannot be checked here has been enforced."""
    if flaw := judge.validate(answer, schema, FORMATS).get("flaw"):
        raise UsageError(naming("The answer breaks {schema}: {}. Ask again, or simplify the schema.", flaw))


def string_finder(schemas: Mapping[str, Mapping[str, Any]]) -> StringFinder:
    """`schemas` are by the tool's name."""
    return lambda call, texts: judge.find_strings(json.dumps(call.arguments), texts, schemas[call.name], FORMATS)


def call_checker(schemas: Mapping[str, Mapping[str, Any]]) -> Callable[[ToolCall], bool]:
    """It warns of a call that is not valid, or may not be. `schemas` are by the tool's name."""

    @cache  # a reply is read twice, and one warning will do
    def is_valid(name: str, arguments: str) -> bool:
        verdict = judge.validate(arguments, schemas[name], FORMATS)
        if "flaw" in verdict:
            log.warning("A call of %s breaks its schema, so it stays in the answer: %s.", name, verdict["flaw"])
        elif "unchecked" in verdict:
            log.warning("A call of %s could not be checked in full: %s.", name, verdict["unchecked"])
        return "flaw" not in verdict

    return lambda call: is_valid(call.name, json.dumps(call.arguments))
