"""How a reply is sampled and when it ends. Checked at once, before any model is loaded."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from kvchat.core.errors import (
    ModelError,
    UsageError,
    require_at_least,
    require_characters,
    suggestion,
    without_backticks,
)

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
}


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

    def __post_init__(self) -> None:
        for name, (expected, allows) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and allows(value)):
                raise UsageError(f"`{name}` must be {expected}; got {value!r}.")
        require_at_least("`top_k`", self.top_k, 0)
        require_at_least("`seed`", self.seed, 0)
        require_at_least("`max_tokens`", self.max_tokens, 1)
        if self.ignore_eos not in (True, False, None):
            raise UsageError(f"ignore_eos must be true or false; got {self.ignore_eos!r}.")
        object.__setattr__(self, "stop", stop_strings(self.stop))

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
        if isinstance(value, bool) and name != "ignore_eos":  # Python would take it for a number
            raise UsageError(f"The option {name} does not take true or false. Correct it.")
    try:
        return replace(options, **given)
    except UsageError as error:
        raise UsageError(f"In the options, {without_backticks(error)}") from error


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
