"""From messages to token ids, through the checkpoint's own chat template."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvchat.core.errors import ModelError, UsageError
from kvchat_weights.files import damaged, read_json, require_content

from .sandbox import renderer
from .tokenizer import Tokenizer, any_of

log = logging.getLogger(__name__)

Message = Mapping[str, str]  # role and content
ROLES = ("system", "user", "assistant", "tool")


def find_template(folder: Path) -> str | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        try:
            return require_content(path).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise damaged(path, "it is not UTF-8") from error
    stored = (read_json(folder / name).get("chat_template") for name in ("tokenizer_config.json", "chat_template.json"))
    found = next(filter(None, stored), None)
    if isinstance(found, list):
        found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
    if isinstance(found, dict):
        found = found.get("default")
    return found if isinstance(found, str) else None


def check_messages(messages: object) -> list[dict[str, str]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError("messages must be a list with at least one message.")
    for message in messages:
        if not isinstance(message, Mapping) or set(message) != {"role", "content"}:
            raise UsageError("Each message must have a role, a content and nothing else.")
        if message["role"] not in ROLES or not isinstance(message["content"], str):
            raise UsageError(f"A message's role must be one of {', '.join(ROLES)}, and its content a string.")
    return [dict(message) for message in messages]


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: Mapping[str, Any] | None = None) -> None:
        self.source = source
        self.tokenizer = tokenizer
        self.variables = dict(variables or {})
        for name in self.variables:
            if name in ("messages", "add_generation_prompt") or not re.search(rf"\b{re.escape(name)}\b", source):
                raise UsageError(f"The chat template has no variable {name!r} to set. Check the spelling, or drop it.")
        # Some checkpoints leave their role markers unflagged, so any token that the template writes counts too.
        special = {text for text, number in tokenizer.added.items() if number in tokenizer.special}
        written = {text for text in tokenizer.added if text in source and text.strip()}
        self._controls = any_of(special | written)
        # A model's own <think> or <tool_call> goes back as the token that it was.
        self._reply_controls = any_of(special | {text for text in written if not re.fullmatch(r"</?\w+>", text)})
        self._folds_system = False
        renderer.start()

    def encode(self, messages: Sequence[Message], assistant_prefix: str = "") -> list[int]:
        """The prompt for a reply, and what has been written of it.

        A control token inside a message gets a mark inside it, so that the tokenizer reads it as text.
        """
        everything = self.source + assistant_prefix + "".join(message["content"] for message in messages)
        mark = next(chr(code) for code in range(0x10FFFD, 0x80, -1) if chr(code) not in everything)

        def marked(message: Message) -> Message:
            controls = self._reply_controls if message["role"] == "assistant" else self._controls
            return {**message, "content": controls.sub(lambda hit: hit[0][0] + mark + hit[0][1:], message["content"])}

        text = self.render([marked(message) for message in messages])
        text += marked({"role": "assistant", "content": assistant_prefix})["content"]
        return self.tokenizer.encode(text, mark if mark in text else "")

    def render(self, messages: Sequence[Message]) -> str:
        answer = self._ask(messages)
        if messages[0]["role"] == "system" and len(messages) > 1 and messages[1]["role"] == "user":
            system, user, *rest = messages
            if "rejected" in answer or self._drops_system(answer.get("text", ""), messages):
                folded = self._ask([{"role": "user", "content": f"{system['content']}\n\n{user['content']}"}, *rest])
                if "text" in folded:
                    if not self._folds_system:
                        log.warning("This chat template has no system role; the system prompt joins the first message.")
                    answer = folded
                    self._folds_system = True
        if "rejected" in answer:
            raise UsageError(f"The chat template rejects these messages: {answer['rejected']}")
        if "broken" in answer:
            raise ModelError(f"The chat template failed ({answer['broken']}). Give another with `chat_template`.")
        return answer["text"]

    def _drops_system(self, text: str, messages: Sequence[Message]) -> bool:
        """Templates may edit a system prompt, so only one that also loses a plain word has dropped it."""
        if not text or messages[0]["content"].strip() in text:
            return False
        return "kvchatprobe" not in self._ask([{"role": "system", "content": "kvchatprobe"}, *messages[1:]]).get(
            "text", ""
        )

    def _ask(self, messages: Sequence[Message]) -> dict[str, str]:
        given = {"messages": [dict(message) for message in messages], "add_generation_prompt": True}
        return renderer.render(
            self.source, {"tools": None, "documents": None} | self.tokenizer.named | self.variables | given
        )
