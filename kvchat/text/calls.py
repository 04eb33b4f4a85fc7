"""The forms in which models write tool calls. A family with a form of its own adds a row to FORMS."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvchat.core.tags import REASONING_TAGS

from .channels import MESSAGES, THOUGHTS, Channels, Headers
from .notations import FENCED, JSON, KEYWORDS, PARAMETERS, Notation
from .values import spelt

CALL_KEYS = frozenset({"name", "arguments", "parameters", "id", "type"})  # an object with any other is no call


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallForm:
    """How a model writes calls: a marker, `opening`, each `call` with `separator` between them, and `closing`.

    The grammar, the reader and the writer all follow this.
    """

    sign: str  # a pattern that a chat template has if it asks for this form
    markers: tuple[str, ...]  # texts that open calls. The first is written and enforced; the others are only read.
    call: str  # NAME stands for a tool's name, and ARGUMENTS for its arguments
    separator: str
    opening: str = ""
    closing: str = ""
    notation: Notation = JSON  # of the arguments
    call_id: str = ""  # a pattern for what may follow the name
    closers: tuple[str, ...] = ()  # tags that close calls, and that a model may leave out
    inner_tags: tuple[str, ...] = ()
    mention: str = r"[^\s{\[]"  # a pattern for how a text goes on that only mentions the marker, if one can
    may_be_unmarked: bool = False  # an answer that begins as calls do may be calls without a marker
    takes_several: bool = True
    ends_reasoning: bool = False  # the first marker does, since the model may not close its reasoning
    kin: tuple["CallForm", ...] = ()  # whose calls are also read after these markers
    channels: Channels | None = None  # of the model's replies, with tools or without
    stops: tuple[str, ...] = ()  # tokens that end a reply, though a checkpoint may not list them
    efforts: tuple[str, ...] = ()  # the levels of reasoning that the model knows, if its template takes any word

    @property
    def headers(self) -> Headers | None:
        """With them, a call is a message of its own, and no marker in a text opens one."""
        return self.channels.headers if self.channels else None

    @property
    def tags(self) -> tuple[str, ...]:
        return (*self.markers, *self.inner_tags, *self.closers)

    @property
    def parts(self) -> list[str]:
        """What stands before a call's name, before its arguments, and after them."""
        return re.split("NAME|ARGUMENTS", self.call)

    def head(self, name: str) -> str:
        """A call up to its arguments."""
        return name.join(self.parts[:2])

    @property
    def is_json(self) -> bool:
        """A whole call is a JSON object."""
        return self.call.lstrip().startswith("{")

    @property
    def looks_like_answer(self) -> bool:
        """How calls begin does not tell them from an answer in JSON."""
        return self.may_be_unmarked and self.is_json

    def unmarked_openings(self, names: Iterable[str]) -> tuple[str, ...]:
        """How an answer begins that may be calls without a marker."""
        if not self.may_be_unmarked:
            return ()
        return ("{",) if self.is_json else tuple(self.opening + self.head(name) for name in names)

    def write(self, calls: Sequence[Any]) -> str:
        """A message's calls, for a template that leaves them out. Each has a `name` and `arguments`."""
        each = (self.head(call["name"]) + spelt(call["arguments"], self.notation) + self.parts[2] for call in calls)
        marker = "" if self.looks_like_answer and not self.closers else self.markers[0]
        return marker + self.opening + self.separator.join(each) + self.closing


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'

MISTRAL_NAMED = CallForm(
    sign=r"\[ARGS\]",
    markers=("[TOOL_CALLS]",),
    call="NAME[ARGS]ARGUMENTS",
    separator="[TOOL_CALLS]",
    call_id=r"\[CALL_ID\][a-zA-Z0-9]{1,9}",
    inner_tags=("[CALL_ID]", "[ARGS]"),
    mention="",
)
MISTRAL_LIST = CallForm(
    sign=r"\[TOOL_CALLS\]",
    markers=("[TOOL_CALLS]",),
    opening="[",
    call=_OBJECT,
    separator=", ",
    closing="]",
    kin=(MISTRAL_NAMED,),
)
QWEN = CallForm(
    sign=r"(?s)\A(?=.*<function=).*<tool_call>",
    markers=("<tool_call>\n", "<tool_call>"),  # the tag alone is a mention, such as its system prompt has
    call="<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    separator="\n<tool_call>\n",
    notation=PARAMETERS,
    closers=("</tool_call>",),
    mention="",
    ends_reasoning=True,
)
HERMES = CallForm(
    sign="<tool_call>",
    markers=("<tool_call>",),
    call=f"\n{_OBJECT}\n</tool_call>",
    separator="\n<tool_call>",
    closers=("</tool_call>",),
)
LFM = CallForm(
    sign=r"<\|tool_call_start\|>|List of tools: ",  # the earlier templates have no marker
    markers=("<|tool_call_start|>",),
    opening="[",
    call="NAME(ARGUMENTS)",
    separator=", ",
    closing="]<|tool_call_end|>",
    notation=KEYWORDS,
    closers=("<|tool_call_end|>",),
    may_be_unmarked=True,
)
PHI = CallForm(
    sign=r"<\|/tool(_call)?\|>",
    markers=("<|tool_call|>",),
    opening="[",
    call=_OBJECT,
    separator=", ",
    closing="]<|/tool_call|>",
    closers=("<|/tool_call|>",),
)
GRANITE = CallForm(
    sign=r"<\|tool_call\|>",
    markers=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 spells it in plain text
    opening="[",
    call=_OBJECT,
    separator=", ",
    closing="]",
    closers=("</tool_call>",),
)
LLAMA = CallForm(
    sign=r'<\|python_tag\|>|"parameters": ',
    markers=("<|python_tag|>",),
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    separator="; ",
    may_be_unmarked=True,
    takes_several=False,  # its template takes no more
)
GEMMA = CallForm(
    sign=r"<\|tool_call>",
    markers=("<|tool_call>",),
    call="call:NAMEARGUMENTS<tool_call|>",
    separator="<|tool_call>",
    notation=FENCED,
    closers=("<tool_call|>",),
    inner_tags=('<|"|>', *THOUGHTS.tags),
    mention="",
    ends_reasoning=True,
    channels=THOUGHTS,
    stops=("<turn|>", "<eos>", "<|tool_response>"),
)
HARMONY = CallForm(
    sign=r"(?s)\A(?=.*<\|message\|>).*<\|channel\|>",
    markers=("to=functions.",),
    call="NAME<|channel|>commentary json<|message|>ARGUMENTS",
    separator=" to=functions.",
    takes_several=False,  # a call ends the reply
    channels=MESSAGES,
    stops=("<|return|>", "<|call|>"),
    efforts=("low", "medium", "high"),
)
# A template has the first whose sign it shows.
FORMS = (HARMONY, GEMMA, MISTRAL_NAMED, MISTRAL_LIST, QWEN, HERMES, LFM, PHI, GRANITE, LLAMA)
_MARKED = tuple(form for form in FORMS if not form.headers)

# Any form with a marker is read, and Hermes' is written.
UNKNOWN = replace(
    HERMES,
    sign="",
    markers=tuple(dict.fromkeys(marker for form in (HERMES, *_MARKED) for marker in form.markers)),
    closers=tuple(closer for form in _MARKED for closer in form.closers),
    may_be_unmarked=True,
    kin=_MARKED,
)
# These are text in a reply, even where a tokenizer calls them special.
REPLY_TAGS = frozenset((*REASONING_TAGS, *REASONING_TAGS.values(), *(tag for form in _MARKED for tag in form.tags)))


def header_tags(tokens: Collection[str]) -> set[str]:
    """Those that a vocabulary has as a whole set. Alone, <|end|> ends the turns of other models."""
    sets = (form.channels.tags for form in FORMS if form.channels and form.headers)
    return {tag for tags in sets if all(tag in tokens for tag in tags) for tag in tags}


def form_of(template: str) -> CallForm:
    return next((form for form in FORMS if re.search(form.sign, template)), UNKNOWN)
