"""From messages to token ids, through the checkpoint's own chat template."""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from kvchat.core.errors import ModelError, NoToolsError, UsageError
from kvchat.core.naming import argument, naming
from kvchat.core.strict_json import as_json
from kvchat.core.tags import REASONING_TAGS, any_of

from .attempts import PROBE, Loss, best_attempt
from .calls import REPLY_TAGS, UNKNOWN, CallForm, form_of
from .effort import EFFORT, SWITCH, with_effort_translated
from .messages import FIELDS, Message, declared_tools
from .parsing import Layout, ReplyParser
from .repairs import results_in_order, with_call_ids, with_latest_texts_as_reasoning, with_objects_as_arguments
from .sandbox import renderer
from .streaming import before_markers
from .tokenizer import NAMED_TOKENS, Tokenizer, marked, unused_mark
from .tools import Tool, name_of
from .traits import HI, Traits, mentions

log = logging.getLogger(__name__)

_BLANK_TOOL = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}


class ChatTemplate:
    """The model sees every message, or the user is told; and no text of the user's becomes a control token."""

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        variables: Mapping[str, Any] | None = None,
        tool_source: str | None = None,
    ) -> None:
        """`tool_source` takes the place of `source` when there are tools."""
        self.source = source
        self.tool_source = tool_source
        self.tokenizer = tokenizer
        self._told: set[str] = set()
        self._no_tools: list[Tool] | None = [] if source == tool_source else None  # that one loops over them unasked
        self._reads = partial(mentions, f"{source} {tool_source or ''}")
        self._fields_read = set(re.findall(r"""[.'"](\w+)""", source))  # and other words, which do no harm
        says_thinking = "thinking" in self._fields_read and "reasoning_content" not in self._fields_read
        self._reasoning_field = "thinking" if says_thinking else "reasoning_content"
        self.call_form = form_of(tool_source or source)
        self.variables = self._translated(variables or {})
        for name in self.variables:
            if name in ("messages", "add_generation_prompt") or not self._reads(name):
                raise UsageError(f"The chat template has no variable {name!r} to set. Check the spelling, or drop it.")
        self._for_tools = None
        if tool_source and tool_source != source:
            its_variables = {name: value for name, value in self.variables.items() if mentions(tool_source, name)}
            self._for_tools = ChatTemplate(tool_source, tokenizer, its_variables, tool_source)
        # Some checkpoints leave their role markers unflagged, so any token that the template writes counts too.
        tags = () if self.call_form == UNKNOWN else self.call_form.tags
        self._written = {text for text in tokenizer.added if (text in source or text in tags) and text.strip()}
        self._controls = any_of(tokenizer.special_texts | self._written)
        self._traits = Traits(source, self.variables, self._fields_read, self._controls, self._ask)
        self._variant = lru_cache(maxsize=16)(self._new_variant)

    def _translated(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        as_json(variables, "Template variables")
        return with_effort_translated(variables, self._reads, self._takes_effort, self._tell_once)

    def takes(self, variable: str) -> bool:
        return self._reads(variable) or (variable == EFFORT and self._reads(SWITCH))

    def _takes_effort(self, variables: Mapping[str, Any]) -> bool:
        known = self.call_form.efforts
        return variables[EFFORT] in known if known else "rejected" not in self._ask([HI], variables, True)

    @property
    def without_reasoning(self) -> dict[str, bool]:
        """The variables that ask for none, if there are any."""
        return {SWITCH: False} if self._reads(SWITCH) else {}

    def with_variables(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        """For one prompt, whose variables overrule the template's."""
        if fixed := variables.keys() & {*NAMED_TOKENS, "tools"}:  # they would get past the escaping and the checks
            raise UsageError(f"A prompt cannot set the template variable {min(fixed)}. Drop it.")
        return self._variant(json.dumps(self._translated(variables))) if variables else self

    def _new_variant(self, variables: str) -> "ChatTemplate":
        variant = ChatTemplate(self.source, self.tokenizer, self.variables | json.loads(variables), self.tool_source)
        variant._told = self._told
        return variant

    def _tell_once(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            log.warning("%s", notice)

    # Messages to ids.

    def encode(
        self,
        messages: Sequence[Message],
        assistant_prefix: str = "",
        continues: bool = False,
        tools: Sequence[Tool] = (),
    ) -> list[int]:
        """The prompt for a reply, and what has been written of it. With `continues`, that is the last message.

        A control token inside the user's text gets a mark inside it, so that the tokenizer reads it as text.
        """
        tools = _offered(tools, messages)
        if tools and self._for_tools:
            return self._for_tools.encode(messages, assistant_prefix, continues, tools)
        channels = self.call_form.channels
        last = messages[-1]
        if continues and channels and last["role"] == "assistant" and channels.begins_with_markup(last["content"]):
            return self.encode(messages[:-1], last["content"] + assistant_prefix, tools=tools)
        messages = self._with_replies_split(messages, tools)
        if "tool_call_id" not in self._fields_read:
            messages = results_in_order(messages)
        elif any("tool_calls" in message for message in messages) and self._traits.hides_ids:
            messages = with_call_ids(list(messages))
        messages = self._with_turn_open(list(map(self._as_read, messages)))
        given = self.variables
        if tools:
            messages, given = self._with_tools(messages, tools)
        mark = unused_mark(self.source + as_json([messages, assistant_prefix, given], "Messages"))

        def escaped(value: Any, is_reply: bool = False) -> Any:
            controls = self._reply_controls if is_reply else self._controls
            return _map_texts(value, lambda text: marked(text, controls, mark))

        def escaped_message(message: Message) -> Message:
            """A tag in a call's arguments is data, and could otherwise close them."""
            is_reply = message["role"] == "assistant"
            return {escaped(name): escaped(each, is_reply and name != "tool_calls") for name, each in message.items()}

        messages = list(map(escaped_message, messages))
        variables = {name: each if name in NAMED_TOKENS else escaped(each) for name, each in given.items()}
        text = self._render_open(messages, variables) if continues else self.render(messages, variables)
        if tools and name_of(tools[0]) not in text:
            raise _no_tools_error()
        if assistant_prefix:
            text += self._begun(assistant_prefix, partial(escaped, is_reply=True), continues)
        return self.tokenizer.encode(text, mark if mark in text else "")

    def _begun(self, prefix: str, escaped: Callable[[str], str], continues: bool) -> str:
        """A reply's beginning. Its headers are tokens, but none can begin the message of another role."""
        channels = self.call_form.channels
        if not (channels and (headers := channels.headers)):
            return escaped(prefix) if prefix[0].isspace() else self._traits.space_before_reply + escaped(prefix)
        if continues:
            return escaped(prefix)
        if not channels.has_headers(prefix):
            return headers.answer + headers.body + escaped(prefix)
        own_tags = (tag for tag in channels.tags if not headers.start.startswith(tag))
        *pieces, last = any_of([headers.start, *own_tags]).split(prefix)
        cut = before_markers(last, [headers.start], may_go_on=True)  # it may end inside one
        pieces += [last[:cut], last[cut:]]
        return "".join(piece if place % 2 else escaped(piece) for place, piece in enumerate(pieces))

    def _with_replies_split(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Sequence[Message]:
        """A chat keeps a reply as one text, and a template with channels needs its parts."""
        channels = self.call_form.channels
        if channels is None:
            return messages
        layout = Layout((), call_form=self.call_form, tool_names=frozenset(map(name_of, tools)), channels=channels)

        def split(message: Message, following: Message) -> Message:
            has_result = following["role"] == "tool"
            lacks_its_calls = has_result and "tool_calls" not in message
            if message["role"] != "assistant" or not (channels.has_headers(message["content"]) or lacks_its_calls):
                return message
            parts = ReplyParser(layout).push(message["content"], is_last=True)
            found = {
                "tool_calls": [{"type": "function", "function": vars(call)} for call in parts.tool_calls],
                # Otherwise a template could keep it for some turns, and then change the prompt far from its end.
                "reasoning_content": parts.reasoning if has_result else "",
            }
            return {name: value for name, value in found.items() if value} | {**message, "content": parts.answer}

        return list(map(split, messages, [*messages[1:], HI]))

    def _with_turn_open(self, messages: list[Message]) -> list[Message]:
        repaired = with_latest_texts_as_reasoning(messages)
        if repaired == messages or not self._traits.text_ends_turn:
            return messages
        self._tell_once("This chat template cannot go on after a text beside tool calls; it becomes reasoning.")
        return repaired

    def _as_read(self, message: Message) -> Message:
        """Without the unknown fields that the template does not read, and with the calls where it finds them."""
        kept = {name: value for name, value in message.items() if name in FIELDS or name in self._fields_read}
        if "tools" in message and not self._traits.takes_tools_in_message:
            kept.pop("tools", None)
            if not declared_tools([message]):
                self._tell_once("This chat template has no use for a message's tools.")
        if message["role"] == "assistant":
            kept = self._with_reasoning_placed(kept)
        if "tool_calls" in kept:
            kept = self._with_arguments_writable(kept)
        if "tool_calls" in kept and not self._traits.writes_calls:
            return _with_calls_in_content(kept, self.call_form)
        return kept

    def _with_arguments_writable(self, reply: dict[str, Any]) -> dict[str, Any]:
        repaired = with_objects_as_arguments(reply)
        if repaired == reply or not self._traits.needs_objects:
            return reply
        self._tell_once("This chat template cannot write arguments that are no JSON object; such a call gets none.")
        return repaired

    def _with_reasoning_placed(self, reply: dict[str, Any]) -> dict[str, Any]:
        """Where the template looks for it. A chat keeps it in the content, and clients send reasoning_content."""
        tag = next((tag for tag in self._traits.unsplit_tags if REASONING_TAGS[tag] in reply["content"]), "")
        if tag and "reasoning_content" not in reply:
            reasoning, _, answer = reply["content"].partition(REASONING_TAGS[tag])
            reasoning = reasoning.lstrip().removeprefix(tag).strip("\n")
            reply = reply | {"reasoning_content": reasoning, "content": answer.lstrip("\n")}
        return _renamed(reply, self._reasoning_field, "reasoning_content")  # as repairs know it

    def _with_tools(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], dict[str, Any]]:
        """The messages and the variables that show them."""
        if not mentions(self.source, "tools"):
            raise _no_tools_error()
        if "tools" in self.variables:
            raise UsageError(naming("There are {tools}, and also a template variable of that name. Drop the variable."))
        if self.call_form == UNKNOWN:
            self._tell_once("This template's form of tool calls is unknown. Calls in any known form are read.")
        if not all(tool["function"].keys() >= _BLANK_TOOL.keys() for tool in tools) and self._traits.needs_whole_tools:
            tools = [{**tool, "function": _BLANK_TOOL | tool["function"]} for tool in tools]
        if not self._traits.takes_tools_in_message:
            return list(messages), self.variables | {"tools": tools}
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        listed = as_json([tool["function"] for tool in tools], argument("tools"))
        return [{"tools": listed, **messages[0]}, *messages[1:]], self.variables

    def _render_open(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Cut where the last message's text ends, as transformers does it."""
        *earlier, last = messages
        if last["role"] != "assistant":
            raise UsageError("continue_final_message needs the last message to be the assistant's. Add it.")
        probed = [*earlier, {**last, "content": f"{last['content']}{PROBE} "}]
        text, probe, after = self.render(probed, variables, opens_reply=False).rpartition(PROBE)
        if not probe:
            raise UsageError("The chat template does not write the last message, so it cannot be continued.")
        trims_messages = not after.startswith(" ")
        return text.rstrip() if trims_messages else text

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None, opens_reply: bool = True
    ) -> str:
        def ask(messages: Sequence[Message]) -> dict[str, str]:
            return self._ask(messages, variables or self.variables, opens_reply)

        messages, repairs, answer, losses = best_attempt(messages, ask)
        if "rejected" in answer:
            reason = answer["rejected"].rstrip(".")
            raise UsageError(f"The chat template rejects these messages: {reason}. Change them.")
        if "broken" in answer:
            raise _unusable_error(f"failed ({answer['broken']})")
        if not answer["text"] or Loss(len(messages) - 1, "user") in losses:
            raise _unwritten_error(self.source)
        for repair in repairs:
            self._tell_once(f"This chat template {repair.notice}.")
        self._report_unseen(messages, losses)
        return answer["text"]

    def _report_unseen(self, messages: Sequence[Message], losses: list[Loss]) -> None:
        for place, what in losses:
            if what == "call":
                lost = "tool calls"
            elif "tool_calls" in messages[place]:
                lost = "texts beside tool calls"
            else:
                lost = f"{what} messages"
            self._tell_once(f"This chat template leaves out {lost}, so the model does not see them all.")
        for name, field in (("name", "name"), ("reasoning_content", self._reasoning_field)):
            if any(name in message for message in messages) and not mentions(self.source, field):
                self._tell_once(f"This chat template has no use for a message's {name}.")

    def _ask(self, messages: Sequence[Message], variables: Mapping[str, Any], opens_reply: bool) -> dict[str, str]:
        as_read = [_renamed(message, "reasoning_content", self._reasoning_field) for message in messages]
        given = {"messages": as_read, "add_generation_prompt": opens_reply}
        defaults = {"tools": self._no_tools, "documents": None} | self.tokenizer.named
        return renderer.render(self.source, {**defaults, **variables, **given})

    def require_messages_written(self) -> None:
        answer = self._ask([{"role": "user", "content": PROBE}], self.variables, opens_reply=True)
        if PROBE not in answer.get("text", PROBE):
            raise _unwritten_error(self.source)

    @cached_property
    def _reply_controls(self) -> re.Pattern[str]:
        """A model's own <think> or <tool_call> goes back as the token that it was, unlike a marker of turns."""
        turns = "".join(self._traits.around_a_reply)
        markers = {text for text in self._written if text in turns or not re.fullmatch(r"</?\w+>", text)}
        return any_of((self.tokenizer.special_texts | markers) - REPLY_TAGS)

    @cached_property
    def end_of_turn_ids(self) -> frozenset[int]:
        own = frozenset([self.tokenizer.added[self._traits.end_of_turn]] if self._traits.end_of_turn else [])
        return own | self._for_tools.end_of_turn_ids if self._for_tools else own


def _renamed(message: Message, old: str, new: str) -> dict[str, Any]:
    return {new if name == old else name: value for name, value in message.items()}


def _unwritten_error(source: str) -> ModelError:
    cause = f": it is only the name {source!r}, and no Jinja" if re.fullmatch(r"[\w.-]{1,40}", source) else ""
    return _unusable_error(f"does not write the user's message{cause}")


def _unusable_error(problem: str) -> ModelError:
    return ModelError(naming("The chat template {}. Give another with {chat_template}.", problem))


def _offered(tools: Sequence[Tool], messages: Sequence[Message]) -> Sequence[Tool]:
    declared = declared_tools(messages)
    if tools and "tools" in messages[0] and set(map(name_of, tools)) != set(map(name_of, declared)):
        raise UsageError(naming("There are {tools}, and others in the first message's own field. Drop the field."))
    return tools or declared


def _no_tools_error() -> NoToolsError:
    remedy = naming("Load a model that calls tools, or load this one with another {chat_template}.")
    return NoToolsError(naming("The chat template does not show {tools} to the model. {}", remedy))


def _with_calls_in_content(message: Message, form: CallForm) -> Message:
    """For a template that does not write past calls, as SmolLM3's and Granite 3's."""
    calls = form.write([call["function"] for call in message["tool_calls"]])
    content = "\n".join(filter(None, [message["content"], calls]))
    return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": content}


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """All strings of a JSON value, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_texts(key, change): _map_texts(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(each, change) for each in value]
    return value
