"""Where later prompts are likely to part from this one. Recurrent and sliding layers keep checkpoints there."""

from contextlib import suppress

from kvchat.cache.marks import guessed_mark
from kvchat.cache.sequence import common_prefix
from kvchat.core.errors import KvchatError
from kvchat.text.messages import is_wrapped_result

from .transcript import Messages
from .window import Encode, OpeningLengths, openings

SOON_COMPUTED = 32  # tokens, for which a checkpoint would cost more than it saves
MARGIN = 192  # tokens at the end of a long text, which may be a question that the next prompt changes
_PROBE = {"role": "user", "content": "§"}


def marks_of_text(ids: list[int]) -> tuple[int, ...]:
    """The same prompt may come again, and its last token is then computed for its logits."""
    return (len(ids) - 1, *guessed_mark(len(ids) - MARGIN, before=0)) if len(ids) > SOON_COMPUTED else ()


def marks_of_continued_chat(
    ids: list[int],
    messages: Messages,
    encode: Encode,
    encode_bare: Encode,
    lengths: OpeningLengths,
) -> tuple[int, ...]:
    """`ids` end with the beginning of a reply."""
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    with suppress(KvchatError):
        unanswered = encode(asked)
        shared = min(common_prefix(ids, unanswered), len(ids) - 1)
        marks = marks_of_chat(unanswered, asked, encode, encode_bare, lengths)
        return (*(min(mark, shared) for mark in marks), len(ids) - 1)
    return marks_of_text(ids)


def marks_of_chat(
    ids: list[int],
    messages: Messages,
    encode: Encode,
    encode_bare: Encode,
    lengths: OpeningLengths,
) -> tuple[int, ...]:
    """The likeliest first. `encode_bare` leaves out the system prompt and the tools.

    A template may rewrite all that follows the last question, such as reasoning and the reply's opening. So a mark lies
    where a message's text ends. That is counted from the prompt's end, which spares tokenizing all before it.
    """

    def end_of(place: int) -> int:
        with suppress(KvchatError):  # a template may refuse a part of a chat
            following = encode_bare([_PROBE, *messages[place + 1 :]])
            return min(len(ids) - common_prefix(ids[::-1], following[::-1]), len(ids) - 1)
        return 0

    def end_of_opening(place: int, files: str) -> int:
        with suppress(KvchatError):
            return lengths.of(ids, messages[:place], files, encode)
        return 0

    questions = [each for each in openings(messages) if not is_wrapped_result(messages[each[0]])]
    if not questions:
        return marks_of_text(ids)
    places = [place for place, _ in questions]
    latest = map(end_of, dict.fromkeys((places[-1], len(messages) - 1)))
    with_files = [question for question in dict.fromkeys((questions[0], questions[-1])) if question[1]]
    shared = [end_of_opening(*opening) for opening in ((places[0], ""), *with_files)]
    earlier = [*(end for end in shared if end >= SOON_COMPUTED), *map(end_of, places[-2:-1])]
    if places[-1] == len(messages) - 1:
        earlier += guessed_mark(len(ids) - MARGIN, before=max(earlier, default=0))
    return (*latest, *earlier)
