"""Every message names the cause and the remedy, in one or two lines.

An argument is written as `context` or `quantize='q8'`, which the command line turns into its flag.
"""

from collections.abc import Iterable


class KvchatError(Exception):
    """The base of all that kvchat raises on purpose."""


class UsageError(KvchatError, ValueError):
    """A wrong call or bad input."""


class CacheFullError(UsageError):
    """The context, or the number of sequences, is exhausted. Nothing has changed."""


class ModelError(KvchatError):
    """A model cannot be loaded or run."""


def without_backticks(error: Exception) -> str:
    """For a bad value that came from a file. Without backticks, the command line does not turn its name into a flag."""
    return str(error).replace("`", "")


def require_at_least(name: str, value: int | None, least: int) -> None:
    if value is not None and (not isinstance(value, int) or value < least):
        raise UsageError(f"{name} must be a whole number, at least {least}; got {value!r}.")


def require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")


def require_characters(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{name} cannot hold a lone surrogate, which is not a character. Remove it.") from None


def suggestion(typed: str, known: Iterable[str], otherwise: str) -> str:
    import difflib

    close = difflib.get_close_matches(typed, known, n=1)
    if close:
        return f"Did you mean {close[0]}?"
    return otherwise
