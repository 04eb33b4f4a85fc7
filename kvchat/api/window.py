"""Which of a chat's messages the model sees, when not all fit the context."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvchat.cache.sequence import common_prefix
from kvchat.core.attachments import typed_part
from kvchat.core.errors import CacheFullError
from kvchat.text.messages import check_messages

from .transcript import Messages, Overflow, Transcript

log = logging.getLogger(__name__)

Encode = Callable[[Messages], list[int]]


class Window(NamedTuple):
    ids: list[int]
    messages: Messages
    overflows: list[Overflow]  # for the transcript, once the reply has joined it


def fit(transcript: Transcript, encode: Encode, context: int, max_tokens: int | None, continues: bool) -> Window:
    """`transcript` ends with the question. What precedes its first question is always kept.

    Turns that were dropped stay hidden, since showing them again would mean computing everything again.
    """
    messages = transcript.messages
    overflows = [each for each in transcript.standing_overflows() if each.context >= context]
    if not continues:  # an earlier reply to this question may have overflowed, and is gone
        overflows = [each for each in overflows if each.texts < transcript.text_count]
    hidden = overflows[-1].hidden if overflows else 0
    first_question = next(_questions(messages, 0))
    first_seen = next(_questions(messages, first_question + hidden))

    def seen_from(start: int) -> Messages:
        return messages[:first_question] + messages[start:]

    def encode_from(start: int) -> list[int]:
        return encode(seen_from(start))

    ids = within(encode_from, first_seen, prompt_limit(context, max_tokens))
    if ids:
        return Window(ids, seen_from(first_seen), overflows)
    starts = list(_questions(messages, first_seen))
    # Dropping a turn means computing all later ones again. Free half the context, so that this happens seldom.
    dropped = _first_turn_that_fits(encode_from, starts, limit=context // 2)
    ids = encode_from(starts[dropped])
    seen = seen_from(starts[dropped])
    if not dropped:
        return Window(ids, seen, overflows)
    if len(ids) < context:
        log.warning(
            "The context of %d tokens is full: the model no longer sees the oldest %s. The transcript keeps all.",
            context,
            _describe(dropped, transcript.files_in(messages[starts[0] : starts[dropped]])),
        )
    return Window(ids, seen, [*overflows, transcript.overflow(starts[dropped] - first_question, context)])


def visible(transcript: Transcript) -> Messages:
    """The messages that the model still sees. `transcript` ends with a question."""
    first_question = next(_questions(transcript.messages, 0))
    return transcript.messages[:first_question] + transcript.messages[first_question + transcript.hidden :]


def length_before_question(ids: list[int], messages: Messages, encode: Encode, opening: str = "") -> int:
    """How many of the first `ids` belong to `messages`, or to the `opening` of a question that follows them.

    A template may write a system prompt into the question, and one question alone might begin as `ids` go on.
    So two are rendered: what both have in common with `ids` comes before any question.
    """
    questions = ({"role": "user", "content": opening + text} for text in "a0")
    return min(common_prefix(ids, encode([*messages, question])) for question in questions)


def openings(messages: Messages) -> Iterator[tuple[int, str]]:
    """Each question's place, and the files that it begins with."""
    for place in _questions(messages, 0):
        (question,) = check_messages([messages[place]])
        yield place, question["content"].removesuffix(typed_part(question["content"]))


class OpeningLengths:
    """Finds where a question's files end. That tokenizes all before it twice, so a chat remembers the answers."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, int]] = {}  # by a hash of the texts: the length, and a hash of those ids

    def of(self, ids: list[int], before: Messages, files: str, encode: Encode) -> int:
        texts = hash((ascii(before), files))
        length, tokens = self._known.get(texts, (0, 0))
        if hash(tuple(ids[:length])) != tokens:  # the system prompt or the tools may have changed
            length = length_before_question(ids, before, encode, files)
            self._known[texts] = length, hash(tuple(ids[:length]))
        return length

    def file_ends(self, ids: list[int], messages: Messages, encode: Encode, least: int) -> tuple[int, ...]:
        """Of the questions whose files have at least so many tokens."""
        attached = [(messages[:place], files) for place, files in openings(messages) if files]
        spans = [(self.of(ids, before, "", encode), self.of(ids, before, files, encode)) for before, files in attached]
        return tuple(end for start, end in spans if end - start >= least)


def _questions(messages: Messages, start: int) -> Iterator[int]:
    """Their places. It checks only the messages that it passes, so that a turn need not look at the whole chat."""
    for index in range(start, len(messages)):
        (message,) = check_messages([messages[index]])
        if message["role"] == "user":
            yield index


def _describe(turns: int, files: list[str]) -> str:
    description = "turn" if turns == 1 else f"{turns} turns"
    if files:
        description += f", nor {', '.join(files)}"
    return description


def prompt_limit(context: int, max_tokens: int | None) -> int:
    """It leaves room for a reply."""
    return context - min(max_tokens or context, context // 16)


def within(encode: Callable[[int], list[int]], start: int, limit: int) -> list[int] | None:
    try:
        ids = encode(start)
    except CacheFullError:
        return None
    return ids if len(ids) <= limit else None


def _first_turn_that_fits(encode: Callable[[int], list[int]], starts: list[int], limit: int) -> int:
    """An index into `starts`: the last, if none fits."""

    def fits(start: int) -> bool:
        return within(encode, start, limit) is not None

    return bisect_left(starts[:-1], True, key=fits)
