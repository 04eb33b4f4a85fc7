"""The one place that decides where a reply ends, and what its text is."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvchat.core.tags import any_of
from kvchat.text.channels import Channels, MarkupFinder
from kvchat.text.streaming import StopFilter, StreamDecoder
from kvchat.text.tokenizer import Tokenizer

_FIRST_SURROGATE = 0xD800


@dataclass(frozen=True)
class Ending:
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    stop_strings: Sequence[str]
    max_tokens: int
    text_before: Sequence[int] = ()  # the ids of a text that the reply continues
    channels: Channels | None = None


class _OutsideMarkup:
    """A StopFilter that passes over a channel's markup, except for stop strings that name one of its tags."""

    def __init__(self, stops: Sequence[str], channels: Channels, is_at_start: bool) -> None:
        with_tags = [stop for stop in stops if any(tag in stop for tag in channels.tags)]
        self._anywhere = StopFilter(with_tags)
        self._in_text = StopFilter([stop for stop in stops if stop not in with_tags])
        self._markup = MarkupFinder(channels, is_at_start)

    @property
    def found(self) -> str:
        return self._anywhere.found or self._in_text.found

    def push(self, text: str) -> str:
        is_markup = self._markup.is_markup(text) and not self.found
        return self._anywhere.push(self._in_text.flush() + text if is_markup else self._in_text.push(text))

    def flush(self) -> str:
        return self._anywhere.push(self._in_text.flush()) + self._anywhere.flush()


class ReplyText:
    def __init__(self, ending: Ending) -> None:
        self.finish_reason: str | None = None
        self._ending = ending
        self._length = 0
        self._decoder = StreamDecoder(ending.tokenizer, ending.text_before)
        self._stand_ins, stops = _with_stand_ins(ending.stop_strings, ending.tokenizer)
        self._stops = (
            _OutsideMarkup(stops, ending.channels, not ending.text_before) if ending.channels else StopFilter(stops)
        )

    def push(self, token: int, completes: bool = False) -> str:
        """The text that this token makes certain. It `completes` a constrained reply if nothing can follow."""
        self._length += 1
        if token in self._ending.eos_ids:
            return self.finish("stop")
        text = self._shown(self._stops.push(self._stand_ins.get(token) or self._decoder.push(token)))
        if self._stops.found or completes:
            return text + self.finish("stop")
        if self._length == self._ending.max_tokens:
            return text + self.finish("length")
        return text

    def finish(self, reason: str) -> str:
        """Returns what was held back."""
        text = self._stops.push(self._decoder.flush()) + self._stops.flush()
        self.finish_reason = "stop" if self._stops.found else reason
        return self._shown(text)

    @property
    def stop_string(self) -> str | None:
        names = {ord(stand_in): self._ending.tokenizer.hidden[token] for token, stand_in in self._stand_ins.items()}
        return self._stops.found.translate(names) or None

    def _shown(self, text: str) -> str:
        for stand_in in self._stand_ins.values():
            text = text.replace(stand_in, "")
        return text


def _with_stand_ins(stops: Sequence[str], tokenizer: Tokenizer) -> tuple[dict[int, str], list[str]]:
    """A control token has no text. If a stop string names one, both get a surrogate, which no text can hold."""
    named = [text for text in tokenizer.hidden.values() if any(text in stop for stop in stops)]
    if not named:
        return {}, list(stops)
    stand_ins = {text: chr(_FIRST_SURROGATE + place) for place, text in enumerate(named)}
    controls = any_of(named)
    with_tokens = [controls.sub(lambda hit: stand_ins[hit[0]], stop) for stop in stops]
    return {tokenizer.added[text]: stand_in for text, stand_in in stand_ins.items()}, [*stops, *with_tokens]
