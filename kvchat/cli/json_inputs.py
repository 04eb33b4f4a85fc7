"""Schemas and tools, given as a file or as JSON itself."""

import json
from pathlib import Path
from typing import Any

from kvchat import UsageError
from kvchat.core.strict_json import parse_json

from .inputs import as_text, read_filled_file
from .output import notice

_TYPING_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "not", "if", "$ref"}


def read_json(given: str, flag: str) -> Any:
    if not given.strip():
        raise UsageError(f"{flag} is empty. Give a file, or JSON.")
    is_inline = given.lstrip().startswith(("{", "["))
    source = flag if is_inline else given
    text = as_text(given, flag) if is_inline else read_filled_file(Path(given))
    try:
        value = parse_json(text)
    except UsageError as error:
        raise UsageError(f"In {source}: {error}") from error
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise UsageError(f"{source} is not JSON ({error.msg}, {place}). Correct it.") from error
    if value is None:
        raise UsageError(f"{source} holds only null. Correct it.")
    return value


def read_schema(given: str, flag: str) -> Any:
    schema = read_json(given, flag)
    if isinstance(schema, dict) and schema and _TYPING_KEYWORDS.isdisjoint(schema):
        notice("The schema has no type or properties at its top level, as if it were an example or a wrapper.")
    return schema
