"""Every message names the cause and the remedy, in one or two lines.

An argument is written as `context` or `quantize='q8'`, which the command line turns into its flag.
"""

import re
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
    """Guesses only at a misspelling. A name that is merely similar may mean the opposite, as redo and undo do."""
    names = list(known)
    respelled = [name for name in names if "".join(_words(name)) == "".join(_words(typed))]
    meant = respelled or [name for name in names if _is_misspelling(typed, name)]
    return f"Did you mean {meant[0]}?" if len(meant) == 1 else otherwise


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.casefold())


def _is_misspelling(typed: str, name: str) -> bool:
    """One letter in a short word, or one digit, makes another name: top_k and top_p, trip1 and trip2."""
    typed_words = _words(typed)
    words = _words(name)
    keeps_short_words = all(word in typed_words for word in words if len(word) < 4)
    keeps_numbers = re.findall(r"\d+", typed) == re.findall(r"\d+", name)
    return keeps_short_words and keeps_numbers and _is_one_slip("".join(typed_words), "".join(words))


def _is_one_slip(typed: str, name: str) -> bool:
    """A letter is wrong, missing or extra, or two neighbours are swapped."""
    while typed and name and typed[0] == name[0]:
        typed, name = typed[1:], name[1:]
    is_swap = typed[:2] == name[:2][::-1] and typed[2:] == name[2:]
    return is_swap or typed[1:] == name[1:] or typed == name[1:] or typed[1:] == name
