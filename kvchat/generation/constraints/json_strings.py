"""Terminals for strings, in which each character may be written in any of its spellings.

llguidance's own match a pattern against the escaped text, and allow few escapes.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

import regex
from llguidance import regex_to_lark

from kvchat.text.notations import JSON_STRING, Quoting
from kvchat.text.values import can_spell

from .lark import NOTHING, Terminals, UnenforceableError, digit_ranges, either, quoted, repeated

Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends

# Any at all. Of any characters, the lexer could not see that nothing is left without trying every length.
_BYTES = f"(~{NOTHING})"
_LAST = 0x10FFFF
_ALL: Ranges = ((0, _LAST),)
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, _LAST))
_CHARACTERS: Ranges = ((0, 0xD7FF), (0xE000, _LAST))
_BASIC_PLANE: Ranges = ((0, 0xD7FF), (0xE000, 0xFFFF))
_SHORT_ESCAPES = {"\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}  # a quote is itself
_PIECE = regex.compile(
    r"""
      (?P<flags>\(\?[a-zA-Z-]+\))
    | (?P<open>\((?:\?P?<\w+>|\?[a-zA-Z-]*:)?)
    | (?P<close>\)) | (?P<bar>\|) | (?P<start>\^|\\A) | (?P<end>\$|\\z)
    | (?P<repeat>[*+?]|\{\ *\d+\ *(?:,\ *\d*\ *)?\})\??
    | (?P<set>\[\^?\]?(?:\\.|(?&set)|[^\]])*\])
    | (?P<character>\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\.|.)
    """,
    regex.VERBOSE | regex.DOTALL,
)


class _Branch(NamedTuple):
    """One way for a part of a pattern to match."""

    body: str
    at_start: bool = False
    at_end: bool = False


class Strings:
    """Each method but `enclosed` gives a pattern for what stands between the quotes."""

    def __init__(self, terminals: Terminals, quoting: Quoting, allows_raw_breaks: bool) -> None:
        self._terminal = terminals.add
        self._quoting = quoting
        if quoting == JSON_STRING:
            self._unescaped = ((9, 10), (13, 13), *_UNESCAPED) if allows_raw_breaks else _UNESCAPED
        else:  # `enclosed` sees to its quotes
            self._unescaped = ((0, 0x5B), (0x5D, 0xD7FF), (0xE000, _LAST)) if quoting.escapes else _CHARACTERS

    def enclosed(self, *contents: str) -> str:
        """A string that matches all of `contents`."""
        quoting = self._quoting
        if quoting.inside:
            contents += (f"/{quoting.inside}/",)
        inside = " & ".join(f"({each or quoted('')})" for each in contents or [self.of_length()])
        opening, padding, closing = map(quoted, (quoting.opening, quoting.padding, quoting.closing))
        if quoting.padding:
            inside = f"({inside}) {padding} | ({inside}) & ~({_BYTES} {padding})"
        if not quoting.inside and not quoting.escapes:
            inside = f"({inside}) & ~({_BYTES} {closing} {_BYTES})"
        return self._terminal(f"{opening} ({inside}) {closing}")

    def literal(self, text: str) -> str:
        if not can_spell(text, self._quoting):
            raise UnenforceableError(f"this model's calls have no way to spell {text!r:.60}")
        return " ".join(self._character(((code, code),)) for code in map(ord, text))

    def of_length(self, least: int = 0, most: int | None = None) -> str:
        return repeated(self._character(_ALL), least, most)

    def matching(self, pattern: str) -> str:
        """As in a schema, the match may lie anywhere unless the pattern is anchored."""
        anything = self.of_length()
        branches = self._group(_PIECE.finditer(regex_to_lark(pattern, "dw")), flags="")
        return self._any_of(
            f"{anything * (not each.at_start)} {each.body} {anything * (not each.at_end)}" for each in branches
        )

    def _character(self, ranges: Ranges) -> str:
        return self._terminal(_spellings(ranges, self._unescaped, self._quoting.escapes))

    def _any_of(self, bodies: Iterable[str]) -> str:
        return self._terminal(" | ".join(body.strip() or '""' for body in bodies))

    def _group(self, pieces: Iterator[regex.Match[str]], flags: str) -> list[_Branch]:
        """Reads to the closing bracket. llguidance has checked the syntax."""
        branches: list[_Branch] = []
        items: list[list[_Branch]] = []
        for piece in pieces:
            match piece.lastgroup:
                case "close":
                    break
                case "bar":
                    branches += _joined(items)
                    items = []
                case "flags":
                    flags = _with_flags(flags, piece[0])
                case "open":
                    items.append(self._group(pieces, _with_flags(flags, piece[0])))
                case "start":
                    items.append([_Branch("", at_start=True)])
                case "end":
                    items.append([_Branch("", at_end=True)])
                case "repeat":
                    items[-1] = self._repeated(items[-1], piece["repeat"].replace(" ", ""))
                case _:
                    items.append([_Branch(self._character(_code_points(piece[0], flags)))])
        branches += _joined(items)
        anchorings = sorted({each[1:] for each in branches})
        return [_Branch(self._any_of(each.body for each in branches if each[1:] == own), *own) for own in anchorings]

    def _repeated(self, branches: list[_Branch], count: str) -> list[_Branch]:
        if count == "?":
            is_plain = len(branches) == 1 and not any(branches[0][1:])
            return [_Branch(f"({branches[0].body})?")] if is_plain else [*branches, _Branch("")]
        if any(each.at_start or each.at_end for each in branches):
            raise UnenforceableError("in a pattern, ^ or $ is repeated")
        body = self._any_of(each.body for each in branches)
        return [_Branch("" if count in ("{0}", "{0,0}") else body + count)]


def _joined(items: list[list[_Branch]]) -> list[_Branch]:
    if sum(len(item) > 1 for item in items) > 4:
        raise UnenforceableError("a pattern has too many anchors")
    branches = []
    for sequence in product(*items):
        for place, part in enumerate(sequence):
            before = sequence[:place] if part.at_start else ()
            after = sequence[place + 1 :] if part.at_end else ()
            if any(other.body for other in before + after):
                raise UnenforceableError("in a pattern, ^ or $ stands in the middle")
        body = " ".join(part.body for part in sequence).strip()
        branches.append(_Branch(body, any(part.at_start for part in sequence), any(part.at_end for part in sequence)))
    return branches


def _with_flags(flags: str, opening: str) -> str:
    if not (changes := re.fullmatch(r"\(\?([a-zA-Z]*)-?([a-zA-Z]*)[:)]", opening)):
        return flags
    if unknown := set(changes[1]) - set("isuU"):
        raise UnenforceableError(f"in a pattern, the flag {min(unknown)} is not supported")
    return "".join(flag for flag in "is" if flag in flags + changes[1] and flag not in changes[2])


@lru_cache(maxsize=1024)
def _code_points(atom: str, flags: str) -> Ranges:
    """Those that one character or class of a pattern matches."""
    if len(atom) == 1 and atom != "." and "i" not in flags:
        return ((ord(atom), ord(atom)),)
    atom = re.sub(r"\\[xuU]\{(\w+)\}|\\.", lambda hit: rf"\U{hit[1]:0>8}" if hit[1] else hit[0], atom)
    # A scan of all Unicode is slow. For most classes, the first character after ASCII stands for the rest.
    is_simple = atom.isascii() and "i" not in flags and not re.search(r"\\[a-zA-Z]|\[:", atom)
    last = 0x80 if is_simple else _LAST
    try:
        runs = regex.finditer(f"(?V1{flags}-f)(?:{atom})+", _characters_to(last))
    except regex.error as error:
        raise UnenforceableError(f"in a pattern, {error.msg}") from None
    return tuple((run.start(), _LAST if run.end() > last else run.end() - 1) for run in runs)


@cache
def _characters_to(last: int) -> str:
    return "".join(map(chr, range(last + 1)))


@lru_cache(maxsize=4096)
def _spellings(ranges: Ranges, unescaped: Ranges, escaped: str) -> str:
    spellings = []
    if plain := "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in _overlap(ranges, unescaped)):
        spellings.append(f"[{plain}]")
    escapes = [_SHORT_ESCAPES.get(each, each) for each in escaped if _overlap(ranges, ((ord(each),) * 2,))]
    escapes += [f"u{_hex(low, high)}" for low, high in _overlap(ranges, _BASIC_PLANE)]
    for low, high in _overlap(ranges, ((0x10000, _LAST),)):
        escapes += _surrogate_pairs(low - 0x10000, high - 0x10000)
    if escaped and escapes:
        spellings.append(rf"\\{either(escapes)}")
    return f"/{'|'.join(spellings)}/" if spellings else NOTHING


def _overlap(ranges: Ranges, others: Ranges) -> list[tuple[int, int]]:
    pairs = ((max(one[0], other[0]), min(one[1], other[1])) for one, other in product(ranges, others))
    return [(low, high) for low, high in pairs if low <= high]


def _surrogate_pairs(low: int, high: int) -> list[str]:
    """`low` and `high` count from the end of the basic plane."""
    first, start = divmod(low, 0x400)
    last, end = divmod(high, 0x400)
    if first != last and start:
        return _surrogate_pairs(low, low | 0x3FF) + _surrogate_pairs((low | 0x3FF) + 1, high)
    if first != last and end != 0x3FF:
        return _surrogate_pairs(low, high - end - 1) + _surrogate_pairs(high - end, high)
    return [rf"u{_hex(0xD800 + first, 0xD800 + last)}\\u{_hex(0xDC00 + start, 0xDC00 + end)}"]


def _hex(low: int, high: int) -> str:
    return either(map("".join, digit_ranges(f"{low:04x}", f"{high:04x}", 16)))
