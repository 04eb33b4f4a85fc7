"""Splits a reply into reasoning, answer and tool calls as it arrives. How it is cut into pieces changes nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import TypeAlias

from kvchat.core.tags import REASONING_TAGS

from .call_reader import CallReader, StringFinder
from .calls import CallForm, ToolCall
from .channels import Channels, Headers
from .streaming import before_markers

GAP = 2  # the most line breaks between reasoning and a constrained answer


@dataclass(frozen=True)
class Layout:
    """What a reply may consist of."""

    reasoning_tags: tuple[str, ...] = tuple(REASONING_TAGS)  # that it may begin with
    before: str = ""  # its beginning, which is in the prompt: a tag that the template wrote, or a text to continue
    call_form: CallForm | None = None
    tool_names: frozenset[str] = frozenset()
    is_exact: bool = False  # it is either calls or a constrained answer, whose white space counts
    is_valid: Callable[[ToolCall], bool] = lambda call: True  # by its tool's schema
    find_strings: StringFinder = lambda call, texts: ()  # likewise
    enforced_tools: frozenset[str] = frozenset()  # whose calls a grammar holds to their schemas, up to their end
    channels: Channels | None = None

    @property
    def headers(self) -> Headers | None:
        return self.channels.headers if self.channels else None


@dataclass
class Parts:
    reasoning: str = ""
    answer: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


State: TypeAlias = Callable[[], "State | None"]


class ReplyParser:
    """Each state takes what is certain from the held text. It returns the next state, or None to wait for more."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._held = layout.before
        self._closing_tag = ""
        form = self._form = None if layout.headers else layout.call_form  # whose markers may yet open calls
        self._markup = layout.channels.tags if layout.channels and not layout.is_exact else ()
        self._recipient = ""
        self._begun: set[str] = set()  # the parts that have some text
        self._follows_header = False  # no text has come since
        self._call_in_reasoning = form.markers[:1] if form and form.ends_reasoning else ()
        self._given = len(layout.before)  # how many characters of the held text came from the prompt
        self._state: State = self._start
        self._is_last = False
        self._parts = Parts()

    def push(self, text: str, is_last: bool = False) -> Parts:
        self._held += text
        self._is_last = is_last
        self._parts = Parts()
        while following := self._state():
            self._state = following
        return self._parts

    @property
    def held(self) -> str:
        """The text whose part is not certain yet."""
        return self._held

    @property
    def awaited_tag(self) -> str:
        """The one that would close the reasoning, while that goes on."""
        if self._state == self._calls_or_draft:
            return self._closing_tag if self._goes_on_after_calls() else ""
        return self._closing_tag if self._state in (self._before_reasoning, self._reasoning) else ""

    def begun_calls(self) -> list[ToolCall]:
        """Those in the held text, as far as they are certain, if a grammar is at work on them."""
        if self._given or not self._layout.enforced_tools or self._state not in (self._calls, self._arguments):
            return []
        reader = self._reader()
        enforced_form = replace(reader.form, markers=reader.form.markers[:1], kin=())
        reader = replace(reader, form=enforced_form, is_open=True)
        if self._state == self._arguments:
            return reader.read_body(self._recipient, self._held)[0]
        return reader.read(self._held)[1]

    def _goes_on_after_calls(self) -> bool:
        assert self._form
        _, closer, after = self._held.rpartition(self._form.closers[0])
        has_text = before_markers(after.lstrip(), self._form.markers, may_go_on=True) > 0
        is_in_call = self._form.markers[0] in after
        return bool(closer) and has_text and not is_in_call and self._closing_tag not in self._held

    def _give(self, part: str, length: int) -> str:
        """As _take(). An empty line parts a message from an earlier one of its kind."""
        if not length:
            return ""
        is_another = self._follows_header and part in self._begun and not self._given
        self._follows_header = False
        self._begun.add(part)
        return "\n\n" * is_another + self._take(length)

    def _take(self, length: int) -> str:
        """Removes `length` characters from the held text. Returns those that did not come from the prompt."""
        taken = self._held[self._given : length]
        self._held = self._held[length:]
        self._given = max(self._given - length, 0)
        return taken

    def _drop_space(self) -> bool:
        """Drops leading white space. Returns whether any text is left."""
        self._take(len(self._held) - len(self._held.lstrip()))
        return bool(self._held)

    def _certain(self, markers: Sequence[str]) -> int:
        """How much can be given out: all before a marker or the start of one, less the white space before that."""
        end = before_markers(self._held, markers, may_go_on=not self._is_last)
        return len(self._held[:end].rstrip())

    def _start(self) -> State | None:
        text = self._held if self._layout.is_exact else self._held.lstrip()
        for tag in self._layout.reasoning_tags:
            if text.startswith(tag):
                self._take(self._held.index(tag) + len(tag))
                self._closing_tag = REASONING_TAGS[tag]
                return self._before_reasoning
            if tag.startswith(text) and not self._is_last:
                return None
        return self._header

    def _header(self) -> State | None:
        channels = self._layout.channels
        if channels is None:
            return self._before_answer
        if not self._is_last and channels.header_may_grow(self._held):
            return None
        header = channels.header_of(self._held)
        if not header:
            return self._before_answer
        self._take(len(header))
        self._follows_header = True
        self._recipient = channels.recipient_in(header)
        if self._recipient:
            return self._arguments
        if channels.is_reasoning(header):
            self._closing_tag = channels.end
            return self._before_reasoning
        return self._before_answer if self._layout.is_exact else self._after_header

    def _after_header(self) -> State | None:
        return self._before_answer if self._drop_space() else None

    def _arguments(self) -> State | None:
        """The text of a message to a tool. If that is no call, it stays in the answer, after its recipient."""
        if self._layout.call_form:
            if not self._is_last:
                return None
            calls, end = self._reader().read_body(self._recipient, self._held)
            if calls:
                self._parts.tool_calls += calls if self._take(end) else []
                return self._header
        if not self._given:
            self._held = f"to={self._recipient} {self._held}"
        return self._answer

    def _before_reasoning(self) -> State | None:
        return self._reasoning if self._drop_space() else None

    def _reasoning(self) -> State | None:
        ends = [self._closing_tag, *self._call_in_reasoning, *self._markup]
        self._parts.reasoning += self._give("reasoning", self._certain(ends))
        if self._held.lstrip().startswith(self._markup):
            return self._header
        if self._held.lstrip().startswith(self._call_in_reasoning):
            return self._calls_or_draft
        if self._closing_tag not in self._held:
            return None
        self._take(self._held.index(self._closing_tag) + len(self._closing_tag))
        return self._gap

    def _calls_or_draft(self) -> State | None:
        """If the reasoning is closed after all, the calls in it were only drafts."""
        if not self._is_last:
            return None
        if self._closing_tag in self._reader().read(self._held)[0]:
            self._call_in_reasoning = ()
            return self._reasoning
        self._drop_space()
        return self._calls

    def _gap(self) -> State | None:
        if not self._layout.is_exact:
            return self._header if self._drop_space() else None
        breaks = len(self._held) - len(self._held.lstrip("\n"))
        if breaks == len(self._held) < GAP:
            return None
        self._take(min(breaks, GAP))
        return self._header

    def _before_answer(self) -> State | None:
        form = self._form
        if form is None:
            return self._answer
        text = self._held.lstrip()
        unmarked_openings = form.unmarked_openings(self._layout.tool_names)
        if text.startswith(unmarked_openings):
            return self._calls
        if not self._is_last and (not text or any(opening.startswith(text) for opening in unmarked_openings)):
            return None
        if not self._layout.is_exact:
            return self._answer
        if self._held.startswith(form.markers):
            return self._calls
        may_become_calls = any(marker.startswith(self._held) for marker in form.markers)
        return None if may_become_calls and not self._is_last else self._plain_answer

    def _plain_answer(self) -> State | None:
        self._parts.answer += self._give("answer", len(self._held))
        return None

    def _answer(self) -> State | None:
        markers = self._form.markers if self._form else ()
        if not markers and not self._markup:
            return self._plain_answer
        self._parts.answer += self._give("answer", self._certain([*markers, *self._markup]))
        if self._held.lstrip().startswith(self._markup):
            return self._header
        if any(marker in self._held for marker in markers):
            return self._calls
        return self._plain_answer if self._is_last else None

    def _calls(self) -> State | None:
        """Only at the end is it known what was a call."""
        if not self._is_last:
            return None
        rest, calls = self._reader().read(self._held)
        given_rest, given_calls = self._reader().read(self._held[: self._given])
        self._parts.tool_calls = calls[len(given_calls) :]
        self._held = rest
        self._given = len(commonprefix([rest, given_rest]))  # noqa: RUF071 (these are no paths)
        self._form = None
        self._call_in_reasoning = ()
        return self._answer

    def _reader(self) -> CallReader:
        layout = self._layout
        assert layout.call_form
        return CallReader(layout.call_form, layout.tool_names, layout.find_strings)
