"""The flags that shape a reply."""

from dataclasses import dataclass, make_dataclass
from typing import Annotated, Any

from kvchat import Options, UsageError, internals
from kvchat.core.naming import argument
from kvchat.internals import DECLARED

from .flags import option
from .inputs import as_text
from .json_inputs import read_json, read_schema
from .output import explained, notice

FLAGGED = {name: declared for name, declared in DECLARED.items() if declared.heading}
# For each kind of option: the type that typer parses, and the placeholder in --help.
_KINDS: dict[type, tuple[Any, str | None]] = {
    float: (float | None, "X"),
    int: (int | None, "N"),
    bool: (bool, None),
    str: (str | None, "TEXT"),
    list: (list[str] | None, "TEXT"),
    dict: (list[str] | None, "KEY=VALUE"),
    object: (str | None, "FILE|JSON"),
}


def _flag(name: str) -> tuple[str, Any, object]:
    """A field for make_dataclass()."""
    declared = DECLARED[name]
    kind = declared.values.kind
    parsed, metavar = _KINDS[kind]
    help = f"{declared.help} Repeatable." if kind in (list, dict) else declared.help
    if declared.fallback is not None:
        help += f" Default: the checkpoint's, or {declared.fallback:g}."
    flag = option(declared.flags or explained(argument(name)), declared.metavar or metavar, help)
    return name, Annotated[parsed, flag], getattr(Options, name) if kind is bool else None


def numbers_by_key(pairs: list[str], name: str) -> dict[str, float]:
    numbers = {}
    for pair in pairs:
        key, _, number = pair.partition("=")
        if key in numbers:
            raise UsageError(f"{name} has {key!r:.40} twice. Keep one.")
        try:
            numbers[key] = float(number)
        except ValueError:
            raise UsageError(f"{name} takes pairs such as 42=-100; got {pair!r:.40}.") from None
    return numbers


def _read(name: str, typed: Any) -> Any:
    flag = explained(argument(name))
    kind = DECLARED[name].values.kind
    if kind is object:
        return read_schema(typed, flag) if name == "schema" else read_json(typed, flag)
    if kind is dict:
        return numbers_by_key(typed, flag) or None
    if kind is list:
        return [as_text(text, flag) for text in typed] or None
    return as_text(typed, flag) if kind is str else typed


_OptionFlags: Any = make_dataclass("_OptionFlags", map(_flag, FLAGGED), frozen=True)


@dataclass(frozen=True)
class ReplyFlags(_OptionFlags):  # type: ignore[misc]
    hide_reasoning: Annotated[bool, option("--hide-reasoning", None, "Print the answer alone.")] = False

    def options(self, as_json: bool, is_batch: bool = False, saved_tools: Any = None) -> Options:
        """Refuses what it can before a model is loaded. --tool-choice may name one of a chat's `saved_tools`."""
        prints_json = as_json or is_batch
        if not prints_json and (self.top_logprobs is not None or self.prompt_logprobs):
            raise UsageError("Log-probabilities are printed only as JSON. Add --json.")
        if prints_json and self.hide_reasoning:
            notice("--hide-reasoning does not change JSON, whose `answer` has no reasoning.")
        if any(stop.startswith("\\n") for stop in self.stop or ()):
            notice("--stop takes \\n as a backslash and an n. For a line break, write $'\\n' in bash.")
        typed = {name: value for name, value in vars(self).items() if name in FLAGGED and value is not None}
        options = Options(**{"tools": saved_tools} | {name: _read(name, value) for name, value in typed.items()})
        internals.require_enforceable(options)
        if not (self.parallel_tool_calls or options.tools or is_batch):  # a batch's lines may bring their own tools
            notice("--one-tool-call changes nothing without tools. Give them with --tools.")
        return options
