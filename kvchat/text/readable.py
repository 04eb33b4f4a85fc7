"""A reply as people are shown it. Headers are for the model, so one that has them is shown as other models write."""

from collections.abc import Iterable, Iterator
from itertools import chain

from kvchat.core.tags import REASONING_TAGS

from .calls import FORMS
from .parsing import Layout, Parts, ReplyParser

_OPENING, _CLOSING = next(iter(REASONING_TAGS.items()))
_CHANNELS = [form.channels for form in FORMS if form.channels]
_BEGINNINGS = [opening for each in _CHANNELS if each.headers for opening in each.headers.openings]


def readable(pieces: Iterable[str], before: str = "") -> Iterator[str]:
    """`before` is the reply's beginning, which has been shown already."""
    pieces = iter(pieces)
    held = ""
    for piece in pieces:
        held += piece
        if not any(beginning.startswith(before + held) for beginning in _BEGINNINGS):
            break
    rest = chain([held] if held else [], pieces)
    channels = next((each for each in _CHANNELS if each.has_headers(before + held)), None)
    if channels is None:
        yield from rest
        return
    parser = ReplyParser(Layout(reasoning_tags=(), before=before, channels=channels))
    shown = "".join(readable([before])) if before else ""
    is_open = shown.count(_OPENING) > shown.count(_CLOSING)
    for parts in _parsed(parser, rest):
        if parts.reasoning:
            yield parts.reasoning if is_open else f"{_OPENING}\n{parts.reasoning}"
            is_open = True
        if parts.answer:
            yield f"\n{_CLOSING}\n\n{parts.answer}" if is_open else parts.answer
            is_open = False


def _parsed(parser: ReplyParser, pieces: Iterable[str]) -> Iterator[Parts]:
    yield from map(parser.push, pieces)
    yield parser.push("", is_last=True)
