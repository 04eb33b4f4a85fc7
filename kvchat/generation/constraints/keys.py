"""Keeps a key from coming twice in a JSON object, which no grammar can.

It follows the reply, and tries on a copy of its place those few tokens that could repeat a key.
"""

import json
import re
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvchat.core.tags import REASONING_TAGS
from kvchat.text.notations import JSON
from kvchat.text.parsing import Layout

from .mask import Mask

Ids = NDArray[np.intp]
Followers = Callable[[bytes], set[int]]  # the bytes that the grammar allows after a text

_QUOTE, _BACKSLASH, _COMMA, _BRACE = b'"\\,{'
_STRUCTURE = re.compile(rb'["\\\\,\[\]{}]')
_UNIT = re.compile(rb"\\u....|\\?.", re.DOTALL)
_WHOLE_ESCAPE = re.compile(rb"\\([^u]|u(?![dD][89abAB])....|u....\\u....)")


class KeyTokens:
    """Finds tokens by what they could add to a key."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens
        self._sorted = sorted(range(len(tokens)), key=tokens.__getitem__)
        self._after_quote: dict[bytes, list[int]] = defaultdict(list)
        self.quotes = self._having(rb'"', range(len(tokens)))
        for token in self.quotes:
            for quote in re.finditer(b'"', tokens[token]):
                for end in range(quote.end() + 1, len(tokens[token]) + 1):
                    self._after_quote[tokens[token][quote.end() : end]].append(token)
        self.commas = self._having(rb",", range(len(tokens)))
        self.commas_after_quote = self._having(rb'".*,', self.quotes)
        self.whole_values = self._having(rb":.*[\d\"\]}el]\s*,", self.commas)
        self.unforeseeable: list[int] = self._having(rb'\\[u/].*"|".*":.*,\s*"', self.quotes).tolist()
        self.escapes = self._having(rb"\\[u/]|\\\Z", range(len(tokens)))
        self.escape_ends = self._having(rb"\A[u/]?[0-9a-fA-F]{0,4}\Z", range(len(tokens)))

    def _having(self, pattern: bytes, among: Iterable[int]) -> Ids:
        search = re.compile(pattern, re.DOTALL).search
        return np.array([token for token in among if self.tokens[token] and search(self.tokens[token])], dtype=np.intp)

    def starting_with(self, data: bytes) -> list[int]:
        start, end = (bisect_left(self._sorted, each, key=self.tokens.__getitem__) for each in (data, data + b"\xff"))
        return self._sorted[start:end]

    def opening(self, key: bytes) -> list[int]:
        """Those that have a quote, and then `key`."""
        return self._after_quote.get(key, [])


@dataclass(frozen=True)
class _Object:
    """Keys are held in their shortest spelling, with the closing quote."""

    opening: bytes  # the reply up to its brace
    spent: frozenset[bytes] = frozenset()  # used keys, and beginnings that only used keys have
    left: dict[bytes, set[bytes]] = field(
        default_factory=dict
    )  # what may still follow a beginning that is partly spent
    suspects: tuple[int, ...] = ()  # tokens that hold an opening quote and something spent


@dataclass
class _Place:
    containers: tuple[_Object | None, ...] = ()  # None is an array
    outside: bytes = b""  # the text since the last JSON value
    is_first: bool = True  # there has been none
    in_string: bool = False
    expects_key: bool = False
    key: bytes | None = None  # what there is of the one that is being written
    escape: bytes = b""  # one that is not yet whole


class KeyGuard:
    def __init__(self, tokens: KeyTokens, layout: Layout, has_schema: bool, followers: Followers | None) -> None:
        """With `followers`, it also keeps the reply from a place where only used keys are left."""
        self._tokens = tokens
        self._layout = layout
        form = layout.call_form
        self._form = form if form and form.notation == JSON else None  # it cannot follow the calls of any other
        self._may_begin_with_json = has_schema or bool(self._form and self._form.may_be_unmarked)
        tags = layout.channels.tags if layout.channels else ()
        self._markup = [token for tag in tags for token in tokens.starting_with(tag.encode())]
        self._followers = followers
        self._text = bytearray()
        self._place = _Place()

    def push(self, data: bytes) -> bool:
        """Whether the reply may go on so."""
        place = self._place
        is_plain = place.containers and place.key is None and not place.escape and not _STRUCTURE.search(data)
        is_allowed = bool(is_plain) or self._read(place, data)
        self._text += data
        return is_allowed

    def restrict(self, allowed: Mask) -> bool:
        """Returns whether it forbade any token."""
        tokens = self._tokens.tokens
        suspects = [token for token in self._few_suspects() if allowed[token]]
        for group in self._many_suspects() if self._followers or self._place.escape else ():
            suspects += allowed.among(group)
        forbidden = [token for token in suspects if not self._read(copy(self._place), tokens[token])]
        if self._place.in_string:  # a grammar sees only bytes, and would take these for a part of the string
            forbidden += [token for token in self._markup if allowed[token]]
        for token in forbidden:
            allowed[token] = False
        return bool(forbidden)

    def _few_suspects(self) -> list[int]:
        """The tokens that would write something spent."""
        suspects = self._tokens.unforeseeable.copy()
        for each in self._place.containers:
            suspects += each.suspects if each else ()
        for rest in self._rests():
            suspects += self._tokens.starting_with(rest)
        return suspects

    def _many_suspects(self) -> Iterator[Ids]:
        place = self._place
        tokens = self._tokens
        if any(each and b"" in each.spent for each in place.containers):
            yield tokens.commas_after_quote if place.in_string else tokens.commas
        if self._followers and (place.key is not None or not place.in_string):
            yield tokens.whole_values
        if place.escape and self._rests():
            yield tokens.quotes
        if self._followers and self._rests():
            yield tokens.escape_ends if place.escape else tokens.escapes

    def _rests(self) -> list[bytes]:
        """What would make the present key a spent one."""
        key = self._place.key
        if key is None or (inner := self._place.containers[-1]) is None:
            return []
        return [spent[len(key) :] for spent in inner.spent if spent.startswith(key)]

    def _read(self, place: _Place, data: bytes) -> bool:
        """Moves `place` over `data`. False if that repeats a key, or leaves no other way."""
        for position, byte in enumerate(data):
            if place.in_string:
                if not self._read_in_string(place, byte):
                    return False
            elif not place.containers and not (byte in b"{[" and self._opens_json(place, byte)):
                place.outside += data[position : position + 1]
            elif byte == _QUOTE:
                place.in_string = True
                place.key = b"" if place.expects_key else None
                place.expects_key = False
            elif byte in b"{[":
                place.expects_key = byte == _BRACE
                opening = bytes(self._text) + data[: position + 1] if self._followers else b""
                place.containers += (_Object(opening) if byte == _BRACE else None,)
            elif byte in b"]}":
                place.containers = place.containers[:-1]
                place.expects_key = False
                place.outside = b""
                place.is_first = False
            elif byte == _COMMA and (inner := place.containers[-1]):
                place.expects_key = True
                if b"" in inner.spent:
                    return False
        return True

    def _read_in_string(self, place: _Place, byte: int) -> bool:
        if byte == _QUOTE and not place.escape:
            place.in_string = False
        elif place.key is None:
            place.escape = b"\\" if byte == _BACKSLASH and not place.escape else b""
        if place.key is None:
            return True
        inner = place.containers[-1]
        assert inner
        data = bytes([byte])
        if place.escape or byte == _BACKSLASH:
            place.escape += data
            if not _WHOLE_ESCAPE.fullmatch(place.escape):
                return place.key not in inner.left or _may_spell(place.escape, inner, place.key)
            data = _shortest(place.escape)
            place.escape = b""
        elif byte < 0x20:
            data = _shortest(data)
        place.key += data
        if place.key in inner.spent:
            return False
        if not place.in_string:
            place.containers = (*place.containers[:-1], self._with_key(inner, place.key))
            place.key = None
        return True

    def _with_key(self, inner: _Object, key: bytes) -> _Object:
        spent = {key, *inner.spent}
        left = dict(inner.left)
        starts = [key[: unit.start()] for unit in _UNIT.finditer(key)] if self._followers else []
        for start in reversed(starts):
            left[start] = {
                unit for unit in self._units_after(inner.opening + b'"' + start) if start + unit not in spent
            }
            if left[start]:
                break
            spent.add(start)
        suspects = inner.suspects + tuple(token for each in spent - inner.spent for token in self._tokens.opening(each))
        return _Object(inner.opening, frozenset(spent), left, suspects)

    def _units_after(self, text: bytes) -> Iterator[bytes]:
        """The bytes and shortest escapes with which a key may go on."""
        assert self._followers
        yield from (bytes([byte]) for byte in self._followers(text) - {_BACKSLASH})
        for start in (b"\\", b"\\u000", b"\\u001"):
            yield from (_shortest(start + bytes([byte])) for byte in self._followers(text + start) - set(b"u"))

    def _opens_json(self, place: _Place, byte: int) -> bool:
        """Brackets also stand in reasoning, in free text and in the markers of calls."""
        text = place.outside.decode(errors="replace")
        if self._layout.headers:
            return self._follows_header_of_json(text)
        if place.is_first:
            for tag in self._layout.reasoning_tags:
                if text.lstrip().startswith(tag):
                    _, closing, text = text.partition(REASONING_TAGS[tag])
                    if not closing:
                        return False
                    break
            if not text.strip() and (byte == _BRACE or not self._form or self._layout.is_exact):
                return self._may_begin_with_json
        if self._form is None or byte != _BRACE:
            return False
        if self._layout.is_exact:
            return not place.is_first or text.lstrip().startswith(self._form.markers[0])
        return (not place.is_first and text.strip() == ",") or self._form.markers[0] in text

    def _follows_header_of_json(self, text: str) -> bool:
        channels = self._layout.channels
        assert channels and channels.headers
        if not text.endswith(channels.headers.body):
            return False
        header = text.rpartition(channels.end)[2]
        return bool(channels.recipient_in(header)) or (self._may_begin_with_json and not channels.is_reasoning(header))


def _shortest(spelling: bytes) -> bytes:
    try:
        return json.dumps(json.loads(b'"' + spelling + b'"', strict=False), ensure_ascii=False)[1:-1].encode()
    except ValueError:  # free text after a call, which only looks like one more
        return spelling


def _may_spell(escape: bytes, inner: _Object, key: bytes) -> bool:
    """Whether an escape that begins so may stand for a character that is left after `key`."""
    digits = escape.decode().lower().replace("\\", "").replace("u", "")
    for low, high in _characters_left(inner, key, b""):
        first, last = (chr(code).encode("utf-16-be", "surrogatepass").hex()[: len(digits)] for code in (low, high))
        if first <= digits <= last:
            return True
    return False


def _characters_left(inner: _Object, key: bytes, begun: bytes) -> Iterator[tuple[int, int]]:
    """Ranges of code points. `begun` is the first bytes of a character."""
    for unit in inner.left[key + begun] - {b'"'}:
        data = begun + unit
        if data.isascii():
            code = ord(json.loads(b'"' + data + b'"'))
            yield code, code
            continue
        length = 2 + (data[0] >= 0xE0) + (data[0] >= 0xF0)  # of its UTF-8
        if len(data) < length and key + data in inner.left:
            yield from _characters_left(inner, key, data)
            continue
        code = data[0] & 0x7F >> length
        for byte in data[1:]:
            code = code << 6 | byte & 0x3F
        unknown_bits = 6 * (length - len(data))
        least = (0x80, 0x800, 0x10000)[length - 2]
        yield max(code << unknown_bits, least), min(((code + 1) << unknown_bits) - 1, sys.maxunicode)
