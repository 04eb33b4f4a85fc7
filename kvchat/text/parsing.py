"""Splits a reply into reasoning, answer and tool calls as it arrives. How it is cut into pieces changes nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import TypeAlias

from kvchat.core.tags import REASONING_TAGS

from .call_reader import CallReader, StringFinder
from .calls import CallForm, ToolCall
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
        form = layout.call_form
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
        return self._before_answer

    def _before_reasoning(self) -> State | None:
        return self._reasoning if self._drop_space() else None

    def _reasoning(self) -> State | None:
        self._parts.reasoning += self._take(self._certain([self._closing_tag, *self._call_in_reasoning]))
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
        if self._closing_tag in self._read_calls(self._held)[0]:
            self._call_in_reasoning = ()
            return self._reasoning
        self._drop_space()
        return self._calls

    def _gap(self) -> State | None:
        if not self._layout.is_exact:
            return self._before_answer if self._drop_space() else None
        breaks = len(self._held) - len(self._held.lstrip("\n"))
        if breaks == len(self._held) < GAP:
            return None
        self._take(min(breaks, GAP))
        return self._before_answer

    def _before_answer(self) -> State | None:
        form = self._layout.call_form
        if form is None:
            return self._plain_answer
        text = self._held.lstrip()
        unmarked_openings = form.unmarked_openings(self._layout.tool_names)
        if text.startswith(unmarked_openings):
            return self._calls
        if not self._is_last and (not text or any(opening.startswith(text) for opening in unmarked_openings)):
            return None
        if not self._layout.is_exact:
            return self._answer_before_calls
        if self._held.startswith(form.markers):
            return self._calls
        may_become_calls = any(marker.startswith(self._held) for marker in form.markers)
        return None if may_become_calls and not self._is_last else self._plain_answer

    def _plain_answer(self) -> State | None:
        self._parts.answer += self._take(len(self._held))
        return None

    def _answer_before_calls(self) -> State | None:
        assert self._layout.call_form
        markers = self._layout.call_form.markers
        self._parts.answer += self._take(self._certain(markers))
        return self._calls if self._is_last or any(marker in self._held for marker in markers) else None

    def _calls(self) -> State | None:
        """Only at the end is it known what was a call."""
        if self._is_last:
            rest, calls = self._read_calls(self._held)
            given_rest, given_calls = self._read_calls(self._held[: self._given])
            self._parts.answer += rest[len(commonprefix([rest, given_rest])) :]  # noqa: RUF071 (these are no paths)
            self._parts.tool_calls = calls[len(given_calls) :]
        return None

    def _read_calls(self, text: str) -> tuple[str, list[ToolCall]]:
        layout = self._layout
        assert layout.call_form
        return CallReader(layout.call_form, layout.tool_names, layout.find_strings).read(text)
