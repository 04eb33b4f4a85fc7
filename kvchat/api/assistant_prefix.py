"""The text and tokens from which a reply is continued."""

from typing import NamedTuple

from kvchat.text.streaming import StreamDecoder
from kvchat.text.tokenizer import Tokenizer


class AssistantPrefix(NamedTuple):
    text: str  # whole characters
    ids: list[int]  # the tokens that the model wrote for it; none if the text has to be tokenized


NO_PREFIX = AssistantPrefix("", [])


def prefix_of(reply: str, written: list[int], tokenizer: Tokenizer) -> AssistantPrefix:
    """Reuses the tokens that the model wrote if they spell `reply`, since tokenizing it anew may give others."""
    decoder = StreamDecoder(tokenizer)
    length = 0
    count = 0
    for token in written:
        text = decoder.push(token)
        if not reply.startswith(text, length):  # a stop string, or an edit
            break
        length += len(text)
        count += 1
    if count == len(written) and reply[length:] == decoder.flush():  # it may have ended inside a character
        return AssistantPrefix(reply[:length], written)
    if length == len(reply):
        return AssistantPrefix(reply, written[:count])
    return AssistantPrefix(reply.rstrip("\ufffd"), [])
