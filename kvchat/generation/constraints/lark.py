"""Pieces of llguidance's Lark syntax. Names in capitals are terminals, which are regular patterns."""

import hashlib
import json
import time
from collections.abc import Iterable

from kvchat.text.sandbox import GRAMMAR_SECONDS

ANYTHING = "/(?s:.*)/"
NOTHING = r"/[^\s\S]/"


class UnenforceableError(ValueError):
    """The message says why no grammar holds a reply to this."""


class Terminals:
    """Each is named after its body, so the grammars of several schemas share those that they have in common."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # by body
        self._deadline = time.thread_time() + GRAMMAR_SECONDS

    def require_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise UnenforceableError(f"it takes over {GRAMMAR_SECONDS} s to compile")

    def add(self, body: str) -> str:
        if body not in self.names:
            self.require_time()
            self.names[body] = f"T_{fingerprint(body).upper()}"
        return self.names[body]


def fingerprint(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(patterns: Iterable[str]) -> str:
    return f"({'|'.join(patterns)})"


def repeated(item: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"{item}{{{least},{'' if most is None else most}}}"


def digit_ranges(low: str, high: str, base: int = 10) -> list[list[str]]:
    """The numerals from `low` to `high`, which are equally long, as sequences of character classes."""
    if not low:
        return [[]]
    first = int(low[0], base)
    last = int(high[0], base)
    if first == last:
        return [[_digits(first, first), *rest] for rest in digit_ranges(low[1:], high[1:], base)]
    width = len(low) - 1
    bottom = "0" * width
    top = f"{base - 1:x}" * width
    ranges = []
    if low[1:] != bottom:
        ranges += digit_ranges(low, low[0] + top, base)
        first += 1
    if high[1:] != top:
        ranges += digit_ranges(high[0] + bottom, high, base)
        last -= 1
    if first <= last:
        ranges.append([_digits(first, last), *[_digits(0, base - 1)] * width])
    return ranges


def _digits(first: int, last: int) -> str:
    if last < 10:
        return str(first) if first == last else f"[{first}-{last}]"
    digits = "0123456789abcdef"[first : last + 1]
    return f"[{digits}{digits.lstrip('0123456789').upper()}]"
