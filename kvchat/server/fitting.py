"""Fits a request to the loaded model. Clients send the same to every model, and often cannot be told otherwise."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

from kvchat import Engine, ModelError, Options, UsageError, internals
from kvchat.core.errors import NoToolsError
from kvchat.internals import OutputSpec

from .notices import tell
from .wire import Json

Result = TypeVar("Result")

MAX_VARIABLES = 64
_MAX_CHARACTERS_PER_TOKEN = 32  # on average over a chat


def fitted(engine: Engine, prompt: Any, options: Options, use: Callable[[Any, Options], Result]) -> Result:
    """`use` encodes the prompt, and so finds out whether the template shows tools."""
    if isinstance(prompt, internals.Gap):
        infill = internals.prompter_of(engine).infill
        return use(infill.encode(prompt), replace(options, stop=[*(options.stop or ()), *infill.stops]))
    if isinstance(prompt, dict):
        prompt = prompt | {"template_variables": _known_variables(engine, prompt["template_variables"])}
    try:
        return use(prompt, options)
    except NoToolsError:
        if not options.tools or OutputSpec(options).requires_call:
            raise
    except ModelError as error:  # the model has not run yet, so the template failed on these messages
        raise UsageError(error) from error
    tell("The chat template does not show tools to the model, so those that clients offer are left out.")
    return fitted(engine, prompt, replace(options, tools=None, tool_choice=None), use)


def _known_variables(engine: Engine, variables: Json) -> Json:
    template = internals.prompter_of(engine).require_template()
    if len(variables) > MAX_VARIABLES:
        raise UsageError(f"chat_template_kwargs has more than {MAX_VARIABLES} variables. Send fewer.")
    unknown = [name for name in variables if not template.takes(name)]
    for name in unknown:
        tell(f"The chat template has no variable {name!r:.60}, so that setting is ignored.")
    return {name: value for name, value in variables.items() if name not in unknown}


def encoded(engine: Engine, prompt: Json, options: Options) -> list[int]:
    return fitted(engine, prompt, options, lambda prompt, options: engine.encode(prompt | {"options": vars(options)}))


def truncated(engine: Engine, prompt: Json, options: Options) -> Json:
    """Without as few of the oldest turns as leave room for a reply. What precedes the first question stays."""
    messages = prompt["messages"]
    questions = [place for place, message in enumerate(messages) if message["role"] == "user"]
    context = engine.strategy.max_text_tokens
    limit = internals.prompt_limit(context, options.max_tokens)

    def from_question(place: int) -> Json:
        return prompt | {"messages": messages[: questions[0]] + messages[place:]}

    def encode_from(place: int) -> list[int]:
        return encoded(engine, from_question(place), options)

    def fits(place: int) -> bool:
        return internals.within(encode_from, place, limit) is not None

    # Tokenizing holds up every reply, so what is hopelessly long is not tried.
    lengths = list(accumulate(len(str(message)) for message in reversed(messages)))[::-1]
    starts = [place for place in questions if lengths[place] <= _MAX_CHARACTERS_PER_TOKEN * context]
    if not starts or (starts[0] == questions[0] and fits(starts[0])):
        return prompt
    tell("Where a prompt is too long and its request allows truncation, the oldest turns are left out.")
    return from_question(starts[bisect_left(starts[:-1], True, key=fits)])
