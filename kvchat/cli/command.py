"""Makes a typer command of a function whose flags come in groups."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from typing import Any

from typer.core import TyperCommand

from kvchat import KvchatError, UsageError
from kvchat.core.naming import naming

from .flags import ModelFlags
from .help import HelpLayout, write_flags
from .output import notice
from .remedies import explain_environment, explain_stray_words

_NAMING_TEXT = (
    *("--system", "--chat-template", "--prompt-cache", "--save", "--resume", "--show", "--search", "--text"),
    *("--schema", "--regex", "--tools", "--output"),
)


class Command(HelpLayout, TyperCommand):
    """As in any program, the last of a repeated flag counts. Where that drops a text or a file, it is said."""

    allow_extra_args = True  # so that parse_args() can refuse them with a remedy

    def format_options(self, ctx: Any, formatter: Any) -> None:
        write_flags(self.get_params(ctx), ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            _, _, given = self.make_parser(ctx).parse_args(list(args))
            names = [flag.opts[-1] for flag in given]
            if names.count("--batch") > 1:
                raise UsageError("--batch takes one file. Join them first: cat a b | kvchat complete --batch -")
            for name in _NAMING_TEXT:
                if names.count(name) > 1:
                    notice(f"{name} is given more than once; the last counts.")
        stray_words = super().parse_args(ctx, args)
        if stray_words and not ctx.resilient_parsing:
            raise UsageError(explain_stray_words(stray_words, ctx))
        return stray_words

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KvchatError as error:
            if origin := explain_environment(error, ctx):
                error.args = (naming("{} {}", error, origin),)
            raise


def with_flag_groups(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Shows typer each field of a dataclass parameter as a flag, and hands the command the dataclass.

    To make a group's flag repeatable, a command has a list of the same name. The group then gets the first value.
    A command may return its exit status.
    """
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}
    plain = {name: each for name, each in own.items() if name not in groups}
    grouped = [each for group in groups.values() for each in inspect.signature(group).parameters.values()]
    flags = [*plain.values(), *(each for each in grouped if each.name not in plain)]

    @functools.wraps(command)
    def flat(**values: Any) -> int | None:
        def take(flag: Field[Any]) -> Any:
            if flag.name in plain:
                return values[flag.name][0] if values[flag.name] else flag.default
            return values.pop(flag.name)

        built = {name: group(**{flag.name: take(flag) for flag in fields(group)}) for name, group in groups.items()}
        if isinstance(model := built.get("model"), ModelFlags):
            model.follow_unless_first()
        return command(**values, **built)

    flat.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    flat.__annotations__ = {each.name: each.annotation for each in flags}
    return flat
