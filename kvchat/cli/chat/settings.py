"""What /set takes: the reply flags, by the same names. A conversation keeps them, whichever way they were given."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from kvchat import Options, UsageError
from kvchat.cli.json_inputs import read_json
from kvchat.cli.output import excerpt, explained
from kvchat.cli.reply_flags import FLAGGED, numbers_by_key
from kvchat.core.errors import suggestion
from kvchat.core.strict_json import parse_json
from kvchat.internals import OUTPUT, without_rivals

from . import files

REPORTS = [name for name, declared in FLAGGED.items() if declared.heading == OUTPUT]  # they hold for one run
_SET_ELSEWHERE = {name: f"Use /{name}." for name in ("schema", "system", "model", "strategy")} | {
    name: f"Start the chat with --{name}." for name in ("context", "quantize", "kv-dtype", "threads")
}
NAMES = [name.replace("_", "-") for name in FLAGGED if name not in (*REPORTS, *_SET_ELSEWHERE)]


def _texts(text: str) -> list[str]:
    """One text as it is, or JSON for several, or for one with a newline."""
    value = parse_json(text) if text.startswith(('["', '"')) else text
    return value if isinstance(value, list) else [value]


def _pairs(text: str) -> Any:
    """As the flag takes them, or as /set shows them."""
    return parse_json(text) if text.startswith("{") else numbers_by_key(text.split(), "The setting")


# For each kind of option: how its value is read, and what that takes.
_KINDS: dict[type, tuple[Callable[[str], Any], str]] = {
    float: (float, "a number"),
    int: (int, "a whole number"),
    bool: ({"true": True, "on": True, "false": False, "off": False}.__getitem__, "on or off"),
    str: (str, "a text"),
    list: (_texts, "a text, or a JSON list of texts"),
    dict: (_pairs, "pairs such as 42=-100, or JSON"),
    object: (lambda text: read_json(files.json_or_path(text), "The value"), "a file, or JSON"),
}


def split(text: str) -> tuple[str, str]:
    """A field of Options, and what follows it."""
    name, value = (*re.split(r"\s*=\s*|\s+", text, maxsplit=1), "")[:2]
    name = name.lower().lstrip("-").replace("_", "-")
    name = "temperature" if name == "temp" else name
    if name not in NAMES:
        hint = _SET_ELSEWHERE.get(name) or suggestion(name, [*NAMES, "temp"], f"Choose from: {', '.join(NAMES)}.")
        raise UsageError(f"There is no setting {name[:40]!r}. {hint}")
    return name.replace("-", "_"), value


def parse(field: str, value: str) -> Any:
    convert, expected = _KINDS[FLAGGED[field].values.kind]
    try:
        return getattr(Options(), field) if value == "default" else convert(value)
    except UsageError:
        raise
    except (ValueError, KeyError):
        raise UsageError(f"{field.replace('_', '-')} takes {expected}, or `default`; got {value[:40]!r}.") from None


def with_consequences(changes: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """A constraint takes the place of an earlier one, and a choice among tools goes with those tools."""
    drops_choice = "tools" in changes and earlier.get("tool_choice") is not None
    return ({"tool_choice": None} if drops_choice else {}) | without_rivals(changes, earlier)


def overruled(saved: Mapping[str, Any], flagged: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(saved) | with_consequences(flagged, saved)
    try:
        Options(**settings)
    except UsageError as error:
        raise UsageError(
            f"{explained(error)}\nThe conversation has one of them saved. "
            "Open it without the flag, and remove that one with /set NAME default."
        ) from error
    return settings


def describe(settings: Mapping[str, Any], separator: str = ", ") -> str:
    shown = {name: "default" if value is None else excerpt(json.dumps(value), 200) for name, value in settings.items()}
    return separator.join(f"{name.replace('_', '-')} {value}" for name, value in shown.items())
