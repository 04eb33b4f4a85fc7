"""How a reply is sampled, what it must obey, and when it ends. Checked at once, before any model is loaded."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from kvchat.core.errors import (
    ModelError,
    UsageError,
    require_at_least,
    require_characters,
    suggestion,
    without_backticks,
)
from kvchat.core.strict_json import as_json
from kvchat.text.tools import Tool, ToolChoice, callable_tools, check_tools, requires_call

SAMPLING_DEFAULTS: dict[str, Any] = {
    "temperature": 0.6,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.05,
    "repetition_penalty": 1.0,
}
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("0 or more", lambda value: 0 <= value < math.inf),
    "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("from 0.01 to 100", lambda value: 0.01 <= value <= 100),
    "frequency_penalty": ("from -2 to 2", lambda value: -2 <= value <= 2),
    "presence_penalty": ("from -2 to 2", lambda value: -2 <= value <= 2),
}
_SWITCHES = ("ignore_eos", "prompt_logprobs", "parallel_tool_calls")
_CONSTRAINTS = ("schema", "regex", "choice")


@dataclass(frozen=True, kw_only=True)
class Options:
    """A sampling option left at None comes from the checkpoint's generation_config.json, or else from kvchat."""

    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 is off
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None  # None: to EOS or the context's end; 256 for a raw prompt
    stop: Sequence[str] | None = ()  # always a tuple once it is checked
    ignore_eos: bool = False
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    # The answer obeys at most one of these three.
    schema: Mapping[str, Any] | None = field(default=None, hash=False)
    regex: str | None = None
    choice: Sequence[str] | None = None
    tools: Sequence[Tool] | None = field(default=None, hash=False)  # in OpenAI's form
    tool_choice: ToolChoice | None = field(default=None, hash=False)  # "auto", "none", "required", or a tool's name
    parallel_tool_calls: bool = True  # False allows at most one call
    top_logprobs: int | None = None
    prompt_logprobs: bool = False
    cache_salt: str | None = field(default=None, repr=False)  # only requests with the same salt share cached tokens

    def __post_init__(self) -> None:
        for name, (expected, allows) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and allows(value)):
                raise UsageError(f"`{name}` must be {expected}; got {value!r}.")
        require_at_least("`top_k`", self.top_k, 0)
        require_at_least("`seed`", self.seed, 0)
        require_at_least("`max_tokens`", self.max_tokens, 1)
        require_at_least("`top_logprobs`", self.top_logprobs, 0)
        for name in _SWITCHES:
            if getattr(self, name) not in (True, False, None):
                raise UsageError(f"{name} must be true or false; got {getattr(self, name)!r:.40}.")
        object.__setattr__(self, "stop", stop_strings(self.stop))
        checks: dict[str, Callable[[Any], object]] = {
            "schema": _checked_schema,
            "regex": _checked_regex,
            "choice": _checked_choice,
        }
        checks |= {"tools": check_tools, "cache_salt": _checked_salt}
        for name, check in checks.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check(getattr(self, name)))
        if self.tool_choice is not None:
            callable_tools(self.tools or (), self.tool_choice)
        self._refuse_conflicts()

    def _refuse_conflicts(self) -> None:
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise UsageError(f"An answer obeys either `{given[0]}` or `{given[1]}`. Drop one.")
        if requires_call(self.tool_choice):
            given.append("tool_choice")
        if given and self.ignore_eos:
            raise UsageError(f"A reply ends once it obeys `{given[0]}`, so `ignore_eos` cannot hold. Drop one.")

    def with_defaults(self, generation: Mapping[str, Any]) -> "Options":
        published = {name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None}
        if generation.get("do_sample") is False:
            published["temperature"] = 0
        if published.get("top_k") == -1:  # vLLM's spelling of "off"
            published["top_k"] = 0
        unset = {name: value for name, value in (SAMPLING_DEFAULTS | published).items() if getattr(self, name) is None}
        try:
            return replace(self, **unset)
        except UsageError as error:
            problem = f"In generation_config.json or the GGUF file's keys, {without_backticks(error)}"
            raise ModelError(f"{problem} Correct it, or set that option yourself.") from error


def overridden(options: Options, given: object) -> Options:
    """With a prompt's own options, which are JSON. Null gives the checkpoint's or kvchat's default."""
    if not isinstance(given, Mapping):
        raise UsageError(f'"options" must be an object, such as {{"temperature": 0}}; got {given!r:.40}.')
    names = [option.name for option in fields(Options)]
    for name, value in given.items():
        if name not in names:
            hint = suggestion(str(name), names, f"Choose from: {', '.join(names)}.")
            raise UsageError(f"There is no option {name!r:.40}. {hint}")
        if isinstance(value, bool) and name not in _SWITCHES:  # Python would take it for a number
            raise UsageError(f"The option {name} does not take true or false. Correct it.")
    try:
        return replace(options, **without_rivals(given, vars(options)))
    except UsageError as error:
        raise UsageError(f"In the options, {without_backticks(error)}") from error


def without_rivals(changes: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """A new constraint takes the place of an earlier one, so that is set to None."""
    is_constraining = any(changes.get(name) is not None for name in _CONSTRAINTS)
    rivals = [name for name in _CONSTRAINTS if is_constraining and earlier.get(name) is not None]
    return dict.fromkeys(rivals) | dict(changes)


def _checked_schema(given: object) -> Any:
    """Returns a copy, so that later changes by the caller do not reach the options."""
    if not isinstance(given, Mapping):
        raise UsageError(f'`schema` must be a JSON object, such as {{"type": "object"}}; got {given!r:.40}.')
    return json.loads(as_json(given, "`schema`"))


def _checked_regex(given: object) -> str:
    if not isinstance(given, str) or not given:
        raise UsageError(f"`regex` must be a pattern that is not empty; got {given!r:.40}.")
    if (len(given) - len(given.rstrip("\\"))) % 2:  # llguidance would drop it
        raise UsageError("`regex` ends with a lone backslash. Double it, or drop it.")
    require_characters(given, "`regex`")
    return given


def _checked_choice(given: object) -> tuple[str, ...]:
    if not (isinstance(given, list | tuple) and given and all(isinstance(text, str) and text for text in given)):
        raise UsageError(f"`choice` takes a list of texts, none of them empty; got {given!r:.40}.")
    require_characters("".join(given), "`choice`")
    return tuple(given)


def _checked_salt(given: object) -> str:
    if not isinstance(given, str) or not given:
        raise UsageError("`cache_salt` must be a text that is not empty.")
    require_characters(given, "`cache_salt`")
    return given


def stop_strings(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        given = [given]
    stops = []
    for stop in given:
        if not isinstance(stop, str):
            raise UsageError(f"`stop` takes a stop string or a list of them; got {stop!r}.")
        if not stop:
            raise UsageError("A stop string cannot be empty. Give it some text, or drop it.")
        require_characters(stop, "A stop string")
        stops.append(stop)
    return tuple(stops)
