"""Has jsonschema judge a finished answer or call. It runs in a child process, since a pattern can hang it."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from kvchat.core.errors import UsageError
from kvchat.text.calls import ToolCall
from kvchat.text.sandbox import judge

from .string_formats import FORMATS

log = logging.getLogger(__name__)


def require_valid(answer: str, schema: Mapping[str, Any]) -> None:
    """What cannot be checked here has been enforced."""
    if flaw := judge.validate(answer, schema, FORMATS).get("flaw"):
        raise UsageError(f"The answer breaks `schema`: {flaw}. Ask again, or simplify the schema.")


def is_valid_call(call: ToolCall, schema: Mapping[str, Any]) -> bool:
    """Warns of a call that is not valid, or may not be."""
    verdict = judge.validate(json.dumps(call.arguments), schema, FORMATS)
    if "flaw" in verdict:
        log.warning("A call of %s breaks its schema, so it stays in the answer: %s.", call.name, verdict["flaw"])
    elif "unchecked" in verdict:
        log.warning("A call of %s could not be checked in full: %s.", call.name, verdict["unchecked"])
    return "flaw" not in verdict
