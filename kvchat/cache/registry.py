"""Finds strategies by entry point, module or file, and parses `NAME[:key=value,...]`."""

import dataclasses
import importlib
import itertools
import re
import sys
import typing
import uuid
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kvchat.core.errors import KvchatError, ModelError, UsageError, concerning, suggestion
from kvchat.system.storage import expanded

from .class_path import is_class_path

if TYPE_CHECKING:
    from .strategy import Strategy

GROUP = "kvchat.strategies"
_CLASS_PATH = re.compile(r"(?P<name>(?:.+?\.py|\w+(?:\.\w+)*):(?!\d)\w+)(?::(?P<options>.*))?")
_SPELLINGS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def registered() -> dict[str, EntryPoint]:
    """Imports nothing, so that a broken plugin breaks only itself."""
    return {entry.name: entry for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name)}


@concerning("strategy")
def split_spec(spec: str) -> tuple[str, str]:
    """The name, and the options. Imports nothing."""
    entries = registered()
    name, _, options = spec.partition(":")
    if name in entries:
        return name, options
    if match := _CLASS_PATH.fullmatch(spec):
        return match["name"], match["options"] or ""
    if name.endswith(".py"):
        raise UsageError(f"Name the class too, as in {name}:MyStrategy.")
    hint = suggestion(name, entries, f"Choose from: {', '.join(entries)}; or give file.py:Class.")
    if "," in name or "|" in name:
        hint = "Give one name at a time, with any options after a colon: NAME:key=value,key=value."
    raise UsageError(f"Unknown strategy {name!r:.40}. {hint}")


def swept(spec: str) -> list[tuple[str, str]]:
    """A spec for each combination of the values that `|` separates, and the name of the curve that it lies on.

    A curve runs along the option with the most values.
    """
    name, listed = split_spec(spec)
    if "|" not in listed:
        return [(spec, "")]
    items = listed.split(",")
    choices = []
    for item in items:
        key, equals, values = item.partition("=")
        choices.append([key + equals + value for value in values.split("|")])
    along = choices.index(max(choices, key=len))
    points = []
    for chosen in itertools.product(*choices):
        curve = [*chosen[:along], items[along], *chosen[along + 1 :]]
        points.append((f"{name}:{','.join(chosen)}", f"{name}:{','.join(curve)}"))
    return points


def strategy_class(name: str) -> type["Strategy"]:
    from .strategy import Strategy

    entry = None if is_class_path(name) else registered()[name]
    try:
        found = entry.load() if entry else _class_at(name)
        if not (isinstance(found, type) and issubclass(found, Strategy)):
            raise TypeError("it is not a subclass of kvchat.plugin.Strategy")
    except _NotThereError as error:
        raise UsageError(str(error)) from None
    except (Exception, SystemExit) as error:
        if entry:
            problem = f"{name} ({entry.value}) failed to load: {error!r}. Repair or uninstall its package."
        else:
            problem = f"{name} failed to load: {error!r}. Run it with python to see where."
        raise ModelError(f"The strategy {problem}") from error
    return found


class _NotThereError(Exception):
    """The user named a file, module or class that does not exist. No plugin is broken."""


def _class_at(class_path: str) -> object:
    source, _, name = class_path.rpartition(":")
    module = _run_file(source) if source.endswith(".py") else _import(source)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise _NotThereError(f"{source} has no class {name}. {suggestion(name, own, 'Check its spelling.')}")
    return getattr(module, name)


def _import(source: str) -> ModuleType:
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):  # the module exists, but one that it imports does not
            raise
        hint = suggestion(source, registered(), "Install it, or give its file as file.py:Class.")
        raise _NotThereError(f"There is no strategy or module {source}. {hint}") from None


def _run_file(source: str) -> ModuleType:
    """Runs the file anew each time, so that a chat can switch to the file as it is now."""
    path = expanded(source)
    if not path.is_file():
        raise _NotThereError(f"There is no file {source}. Check the path.")
    module = ModuleType(f"kvchat_strategy_{uuid.uuid4().hex}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses look for it
    sys.path.insert(0, folder := str(path.resolve().parent))  # as Python does for a script
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        sys.path.remove(folder)
    return module


def option_types(cls: type["Strategy"]) -> dict[str, type]:
    """The options that can be written as text."""
    try:
        hints = typing.get_type_hints(cls)
    except Exception as error:
        raise ModelError(f"Cannot read the annotations of {cls.__name__}: {error!r:.200}. Correct them.") from error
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


@concerning("strategy")
def parse_strategy(spec: "str | Strategy") -> "Strategy":
    if not isinstance(spec, str):
        return spec
    name, listed = split_spec(spec)
    cls = strategy_class(name)
    kinds = option_types(cls)
    options: dict[str, Any] = {}
    for item in filter(None, listed.split(",")):
        key, _, text = (part.strip() for part in item.partition("="))
        if key not in kinds:
            remedy = f"Its options: {', '.join(kinds) or 'none'}."
            if key in cls.__annotations__ and key not in cls.__dataclass_fields__:
                remedy = "Mark its class with @dataclass(eq=False)."
            elif kinds and "=" not in item:
                remedy += " Write each as key=value."
            raise UsageError(f"{name} has no option {key!r:.40}. {remedy}")
        if key in options:
            raise UsageError(f"{name} was given {key} twice. Keep one.")
        if "|" in text and kinds[key] is not str:
            raise UsageError(f"{name}'s option {key} takes one value. Only `kvchat compare` sweeps over {text!r:.40}.")
        try:
            options[key] = _parse_value(text, kinds[key])
        except (ValueError, KeyError):
            raise UsageError(f"{name}'s option {key} takes {_SPELLINGS[kinds[key]]}, not {text!r:.40}.") from None
    try:
        strategy = cls(**options)
    except TypeError as error:
        raise UsageError(f"Cannot create {name}: {error}. See `kvchat strategies`.") from error
    except KvchatError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot create {name}: {error!r:.200}. Check its options and its code.") from error
    strategy.name = name
    return strategy
