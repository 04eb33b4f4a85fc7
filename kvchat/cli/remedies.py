"""What to do about a command line that is refused."""

from typing import Any

import typer

from kvchat import KvchatError
from kvchat.core.errors import suggestion

from .output import excerpt


def explain_refusal(error: typer.TyperException) -> str:
    context = getattr(error, "ctx", None)
    flag = getattr(error, "option_name", None)
    if context and getattr(error, "possibilities", None):  # typer's guesses include opposites
        message = f"There is no flag {excerpt(str(flag), 40)}. {suggestion(str(flag), _flags_of(context.command), '')}"
    else:
        message = error.format_message()
    message = message.rstrip(". ")
    message += "" if message.endswith("?") else "."
    if context is None:
        return f"{message} See `kvchat --help`."
    commands = context.find_root().command.commands
    owners = [name for name, command in commands.items() if flag in _flags_of(command)]
    if context.parent is None and owners:
        message = f"{flag} goes after the command, as in `kvchat {owners[0]} {flag} ...`."
    elif context.parent is None and not flag:
        message += f" The commands are {', '.join(commands)}."
    elif owners and context.info_name not in owners:
        message = f"{flag} is not a flag of {context.info_name}, but of {', '.join(owners)}."
    return f"{message} See `{context.command_path} --help`."


def explain_stray_words(words: list[str], context: Any) -> str:
    """For arguments that belong to no flag."""
    flags = _flags_of(context.command)
    remedy = "Drop that, or put its flag before it."
    if "prompt" in context.params:
        remedy = "Put the whole prompt in quotes, and repeat a flag for each of its values."
    elif f"--{words[0]}" in flags:
        remedy = f"Did you mean --{words[0]}?"
    elif "--model" in flags:
        remedy = "A model goes after -m, and a single question after `kvchat complete`."
    return f"Unexpected {excerpt(' '.join(words), 60)!r}. {remedy} See `{context.command_path} --help`."


def explain_environment(error: KvchatError, context: Any) -> str:
    """For an error about a flag that the user did not type."""
    origins = []
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name)
        if source and source.name == "ENVIRONMENT" and parameter.name in error.arguments:
            origins.append(f"{parameter.opts[-1]} was set by {parameter.envvar}.")
    return " ".join(origins)


def _flags_of(command: Any) -> set[str]:
    return {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
