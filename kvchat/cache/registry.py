"""Finds strategies by entry point, and parses `NAME[:key=value,...]`."""

import dataclasses
import typing
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from kvchat.core.errors import ModelError, UsageError, suggestion

if TYPE_CHECKING:
    from .strategy import Strategy

GROUP = "kvchat.strategies"
_SPELLINGS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def registered() -> dict[str, EntryPoint]:
    """Imports nothing, so that a broken plugin breaks only itself."""
    return {entry.name: entry for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name)}


def entry_named(name: str) -> EntryPoint:
    entries = registered()
    if name not in entries:
        hint = suggestion(name, entries, f"Choose from: {', '.join(entries)}.")
        raise UsageError(f"Unknown strategy {name!r:.40}. {hint}")
    return entries[name]


def strategy_class(name: str) -> type["Strategy"]:
    entry = entry_named(name)
    from .strategy import Strategy

    try:
        found = entry.load()
        if not (isinstance(found, type) and issubclass(found, Strategy)):
            raise TypeError("it is not a subclass of kvchat.plugin.Strategy")
    except (Exception, SystemExit) as error:
        raise ModelError(
            f"The strategy {name} ({entry.value}) failed to load: {error!r}. Repair or uninstall its package."
        ) from error
    return found


def option_types(cls: type["Strategy"]) -> dict[str, type]:
    """The options that can be written as text."""
    hints = typing.get_type_hints(cls)
    kinds: dict[str, type] = {}
    for option in dataclasses.fields(cls):
        for kind in _SPELLINGS:
            if option.init and hints[option.name] in (kind, kind | None):
                kinds[option.name] = kind
    return kinds


def _parse_value(text: str, kind: type) -> Any:
    if kind is bool:
        return {"true": True, "false": False}[text.lower()]
    return kind(text)


def parse_strategy(spec: "str | Strategy") -> "Strategy":
    if not isinstance(spec, str):
        return spec
    name, _, listed = spec.partition(":")
    cls = strategy_class(name)
    kinds = option_types(cls)
    options: dict[str, Any] = {}
    for item in filter(None, listed.split(",")):
        key, _, text = (part.strip() for part in item.partition("="))
        if key not in kinds:
            raise UsageError(f"{name} has no option {key!r:.40}. Its options: {', '.join(kinds) or 'none'}.")
        if key in options:
            raise UsageError(f"{name} was given {key} twice. Keep one.")
        try:
            options[key] = _parse_value(text, kinds[key])
        except (ValueError, KeyError):
            raise UsageError(f"{name}'s option {key} takes {_SPELLINGS[kinds[key]]}, not {text!r:.40}.") from None
    try:
        strategy = cls(**options)
    except TypeError as error:
        raise UsageError(f"Cannot create {name}: {error}. See `kvchat strategies`.") from error
    strategy.name = name
    return strategy
