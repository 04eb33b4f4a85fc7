"""How a reply is sampled, what it must obey, and when it ends. Checked at once, before any model is loaded.

Each option is declared here alone. The flags, /set, batch lines and the server's bodies are made from DECLARED.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from kvchat.core.errors import ModelError, UsageError, require_characters, suggestion
from kvchat.core.naming import argument, naming, spelled
from kvchat.core.strict_json import as_json
from kvchat.text.tools import Tool, ToolChoice, callable_tools, check_tools, requires_call

# The headings of --help.
LENGTH = "Length"
SAMPLING = "Sampling"
CONSTRAINTS = "Constraints and tools"
OUTPUT = "Output"  # these change no reply

_RIVALS = ("schema", "regex", "choice")  # the answer obeys at most one


class Values(NamedTuple):
    """What an option takes."""

    kind: type  # as it is typed: float, int, bool, str, list for several texts, dict for KEY=VALUE, or object for JSON
    expected: str = ""
    allows: Callable[[Any], object] = lambda value: True
    kept: Callable[[Any], object] = lambda value: value  # may refuse it too, in words of its own
    is_secret: bool = False


class Declaration(NamedTuple):
    values: Values
    heading: str = ""  # without one, it has no flag
    help: str = ""
    metavar: str = ""  # by default, after its kind
    flags: str = ""  # by default, after its name
    fallback: float | None = None  # with one, a checkpoint may publish its own


def _option(*declaration: Any, default: object = None, hash: bool = True, repr: bool = True, **more: Any) -> Any:
    return field(default=default, hash=hash, repr=repr, metadata={Declaration: Declaration(*declaration, **more)})


def _number(expected: str, allows: Callable[[float], bool]) -> Values:
    return Values(float, expected, lambda value: isinstance(value, int | float) and allows(value))


def _between(least: float, most: float) -> Values:
    return _number(f"from {least} to {most}", lambda value: least <= value <= most)


def _whole(least: int) -> Values:
    return Values(int, f"a whole number, at least {least}", lambda value: isinstance(value, int) and value >= least)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _are_texts(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(_is_text, value))


def _copied_schema(schema: Mapping[str, Any]) -> Any:
    """So that later changes by the caller do not reach the options."""
    return json.loads(as_json(schema, argument("schema")))


def _whole_pattern(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise UsageError(naming("{regex} ends with a lone backslash. Double it, or drop it."))
    return pattern


def stop_strings(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        given = [given]
    stops: tuple[Any, ...] = tuple(given)
    for stop in stops:
        if not isinstance(stop, str):
            raise UsageError(naming("{stop} takes a stop string or a list of them; got {!r:.40}.", stop))
        if not stop:
            raise UsageError("A stop string cannot be empty. Give it some text, or drop it.")
        require_characters(stop, "A stop string")
    return stops


def _biases(given: Mapping[object, object]) -> dict[int, float]:
    """JSON has the ids as strings."""
    biases: dict[int, float] = {}
    for token, bias in given.items():
        if not re.fullmatch("[0-9]{1,9}", str(token)):
            raise UsageError(naming("{logit_bias} takes token ids, such as 42; got {!r:.40}.", token))
        if isinstance(bias, bool) or not isinstance(bias, int | float) or not -100 <= bias <= 100:
            raise UsageError(naming("Each {logit_bias} must be from -100 to 100; got {!r:.40}.", bias))
        biases[int(str(token))] = float(bias)
    return biases


_SWITCH = Values(bool, "true or false", lambda value: value in (True, False))


@dataclass(frozen=True, kw_only=True)
class Options:
    """A sampling option left at None comes from the checkpoint's generation_config.json, or else from kvchat."""

    max_tokens: int | None = _option(
        _whole(1), LENGTH, "The longest reply. Default: -c or 8192; 256 with --raw.", flags="-n --max-tokens"
    )
    reasoning_budget: int | None = _option(
        _whole(0), LENGTH, "Close the reasoning after N tokens. 0 asks the template for none."
    )
    stop: Sequence[str] | None = _option(
        Values(list, kept=stop_strings), LENGTH, "End the reply before this text.", default=()
    )
    ignore_eos: bool = _option(_SWITCH, LENGTH, "Go on where the model would end.", default=False)
    temperature: float | None = _option(
        _number("0 or more", lambda value: 0 <= value < math.inf),
        SAMPLING,
        "Higher is more varied, 0 is greedy.",
        flags="--temperature --temp",
        fallback=0.6,
    )
    seed: int | None = _option(_whole(0), SAMPLING, "Makes sampling repeatable.")
    top_k: int | None = _option(_whole(0), SAMPLING, "Draw from the N likeliest tokens. 0 is off.", fallback=0)
    top_p: float | None = _option(
        _number("above 0 and at most 1", lambda value: 0 < value <= 1),
        SAMPLING,
        "Draw from the likeliest that add up to X. 1 is off.",
        fallback=1.0,
    )
    min_p: float | None = _option(_between(0, 1), SAMPLING, "Skip tokens under X times the likeliest.", fallback=0.05)
    repetition_penalty: float | None = _option(
        _between(0.01, 100), SAMPLING, "Lowers tokens that the text has already. 1 is off.", fallback=1.0
    )
    frequency_penalty: float | None = _option(
        _between(-2, 2), SAMPLING, "Lowers a token's logit for each time that the reply has it."
    )
    presence_penalty: float | None = _option(_between(-2, 2), SAMPLING, "Lowers a token's logit once the reply has it.")
    logit_bias: Mapping[int, float] | None = _option(
        Values(dict, 'an object, such as {"42": -100}', lambda value: isinstance(value, Mapping), _biases),
        SAMPLING,
        "Adds -100 to 100 to a token's logit.",
        "ID=VALUE",
        hash=False,
    )
    schema: Mapping[str, Any] | None = _option(
        Values(object, 'a JSON object, such as {"type": "object"}', lambda it: isinstance(it, Mapping), _copied_schema),
        CONSTRAINTS,
        "The answer is JSON that obeys this schema.",
        hash=False,
    )
    regex: str | None = _option(
        Values(str, "a pattern that is not empty", _is_text, _whole_pattern),
        CONSTRAINTS,
        "The whole answer matches this.",
        "PATTERN",
    )
    choice: Sequence[str] | None = _option(
        Values(list, "a list of texts, none of them empty", _are_texts, tuple),
        CONSTRAINTS,
        "The answer is one of these.",
    )
    tools: Sequence[Tool] | None = _option(
        Values(object, kept=check_tools),
        CONSTRAINTS,
        "In OpenAI's form. Calls are reported, and never run.",
        hash=False,
    )
    tool_choice: ToolChoice | None = _option(
        Values(str), CONSTRAINTS, "Whether a tool must be called, or which.", "auto|none|required|NAME", hash=False
    )
    parallel_tool_calls: bool = _option(
        _SWITCH,
        CONSTRAINTS,
        "Whether a reply may have several calls.",
        flags="--parallel-tool-calls/--one-tool-call",
        default=True,
    )
    top_logprobs: int | None = _option(_whole(0), OUTPUT, "With --json: the K likeliest tokens at each place.", "K")
    prompt_logprobs: bool = _option(_SWITCH, OUTPUT, "With --json: score the prompt too.", default=False)
    # Only requests with the same salt share cached tokens.
    cache_salt: str | None = _option(Values(str, "a text that is not empty", _is_text, is_secret=True), repr=False)

    def __post_init__(self) -> None:
        for name, declared in DECLARED.items():
            value = getattr(self, name)
            if value is not None:
                object.__setattr__(self, name, _checked(argument(name), value, declared.values))
        object.__setattr__(self, "stop", self.stop or ())
        if self.tool_choice is not None:
            callable_tools(self.tools or (), self.tool_choice)
        self._refuse_conflicts()

    def _refuse_conflicts(self) -> None:
        given = [argument(name) for name in _RIVALS if getattr(self, name) is not None]
        if len(given) > 1:
            raise UsageError(naming("An answer obeys either {} or {}. Drop one.", *given[:2]))
        if requires_call(self.tool_choice):
            given.append(argument("tool_choice"))
        if given and self.ignore_eos:
            raise UsageError(naming("A reply ends once it obeys {}, so {ignore_eos} cannot hold. Drop one.", given[0]))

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
            problem = f"In generation_config.json or the GGUF file's keys, {spelled(error)}"
            raise ModelError(f"{problem} Correct it, or set that option yourself.") from error


DECLARED: dict[str, Declaration] = {option.name: option.metadata[Declaration] for option in fields(Options)}
SAMPLING_DEFAULTS: dict[str, Any] = {
    name: each.fallback for name, each in DECLARED.items() if each.fallback is not None
}


def _checked(name: str, value: Any, values: Values) -> object:
    if not values.allows(value):
        shown = "" if values.is_secret else f"; got {value!r:.40}"
        raise UsageError(naming("{} must be {}{}.", name, values.expected, shown))
    kept = values.kept(value)
    for text in kept if isinstance(kept, tuple) else [kept]:
        if isinstance(text, str):
            require_characters(text, name)
    return kept


def overridden(options: Options, given: object) -> Options:
    """With a prompt's own options, which are JSON. Null gives the checkpoint's or kvchat's default."""
    if not isinstance(given, Mapping):
        raise UsageError(f'"options" must be an object, such as {{"temperature": 0}}; got {given!r:.40}.')
    for name, value in given.items():
        if name not in DECLARED:
            hint = suggestion(str(name), DECLARED, f"Choose from: {', '.join(DECLARED)}.")
            raise UsageError(f"There is no option {name!r:.40}. {hint}")
        if isinstance(value, bool) and DECLARED[name].values.kind is not bool:  # Python would take it for a number
            raise UsageError(f"The option {name} does not take true or false. Correct it.")
    try:
        return replace(options, **without_rivals(given, vars(options)))
    except UsageError as error:
        raise UsageError(f"In the options, {spelled(error)}") from error


def without_rivals(changes: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """A new constraint takes the place of an earlier one, so that is set to None."""
    is_constraining = any(changes.get(name) is not None for name in _RIVALS)
    rivals = [name for name in _RIVALS if is_constraining and earlier.get(name) is not None]
    return dict.fromkeys(rivals) | dict(changes)
