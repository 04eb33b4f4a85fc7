"""From a prompt to token ids."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from kvchat.core.errors import ModelError, PromptTooLongError, UsageError, concerning, require_characters
from kvchat.core.naming import naming
from kvchat_weights import Checkpoint

from .calls import header_tags
from .infill import Infill
from .load_template import templates_of
from .load_tokenizer import tokenizer_of
from .messages import Message, check_messages
from .sandbox import renderer
from .template import ChatTemplate
from .tools import Tool


class Prompter:
    def __init__(
        self,
        checkpoint: Checkpoint,
        context: int,
        template: str | None,
        variables: Mapping[str, Any] | None,
        expects_raw: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.context = context
        sources = {"default": template} if template else templates_of(checkpoint)
        source = sources.get("default")
        if source and not expects_raw:
            renderer.start()  # its process starts while the tokenizer loads
        self.tokenizer = tokenizer_of(checkpoint)
        self.template = ChatTemplate(source, self.tokenizer, variables, sources.get("tool_use")) if source else None
        if variables:
            self.require_template()
        if template:
            self.require_template().require_messages_written()

    def require_template(self) -> ChatTemplate:
        if self.template:
            return self.template
        if self.checkpoint.file:
            problem = "as with base models, old files and some of ollama's. Use another file"
        else:
            problem = "as is usual for a base model. Use its Instruct version"
        remedy = naming("give a {chat_template}, or continue a text with `kvchat complete`")
        with concerning("model"):
            raise UsageError(naming("{} has no chat template, {}, {}.", self.checkpoint.name, problem, remedy))

    def eos_ids(self, raw: bool) -> frozenset[int]:
        """The tokens that end a reply. One that ends only a message of it is not among them, whoever lists it."""
        added = self.tokenizer.added
        ids = self.checkpoint.eos_ids | self.tokenizer.eos_ids
        if self.template:
            ids |= {added[stop] for stop in self.template.call_form.stops if stop in added}
        ids -= {added[tag] for tag in header_tags(added)}
        if self.template and not raw and not self.template.call_form.headers:
            ids |= self.template.end_of_turn_ids
        return ids

    @cached_property
    def infill(self) -> Infill:
        vocabulary = self.checkpoint.vocabulary
        return Infill(self.tokenizer, vocabulary.infill_ids if vocabulary else {})

    def is_raw(self, prompt: str | Sequence[Message], raw: bool) -> bool:
        return raw or (self.template is None and isinstance(prompt, str))

    def encode(
        self,
        prompt: str | Sequence[Message],
        system: str | None = None,
        raw: bool = False,
        assistant_prefix: str = "",
        continues: bool = False,
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The reply goes on from `assistant_prefix`, or with `continues` from the last message."""
        if raw and (system is not None or not isinstance(prompt, str)):
            raise UsageError(naming("A raw prompt is one text, without messages or a system prompt. Drop {raw}."))
        if tools and raw:
            raise UsageError(naming("A raw prompt has no chat template, and so no place for {tools}. Drop one."))
        if variables and raw:
            raise UsageError("A raw prompt has no chat template, and so no use for template_variables. Drop one.")
        if isinstance(prompt, str) and not (prompt if self.is_raw(prompt, raw) else prompt.strip()):
            raise UsageError("The prompt is empty. Give it some text.")
        messages = check_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        if system is not None:
            if messages[0]["role"] == "system":
                raise UsageError(naming("The messages have a system prompt of their own. Drop it, or {system}."))
            messages[:0] = check_messages([{"role": "system", "content": system}])
        self._check_text("".join(message["content"] for message in messages) + assistant_prefix)
        if isinstance(prompt, str) and system is None and not (tools or variables) and self.is_raw(prompt, raw):
            ids = self.tokenizer.encode_raw(prompt + assistant_prefix)
        else:
            template = self.require_template().with_variables(variables or {})
            ids = template.encode(messages, assistant_prefix, continues, tools)
        if not ids or max(ids) >= self.checkpoint.config.vocab_size:
            raise ModelError(
                "The tokenizer or chat template does not fit this model. Use the ones it was published with."
            )
        return ids

    def _check_text(self, text: str) -> None:
        """Refuses a hopeless length before the slow work of tokenizing it."""
        if len(text) > 8 * self.context and len(text) > self.context * self.tokenizer.longest_piece:
            raise self._too_long(math.ceil(len(text) / self.tokenizer.longest_piece), "at least ")
        require_characters(text, "The prompt")

    def _too_long(self, tokens: int, hedge: str = "") -> PromptTooLongError:
        limit = self.checkpoint.config.max_context
        problem = f"The prompt has {hedge}{tokens} tokens, and the context of {self.context} must hold a reply too."
        remedy = naming("Shorten it, or raise {context} (up to {}).", limit) if self.context < limit else "Shorten it."
        error = PromptTooLongError(naming("{} {}", problem, remedy))
        error.tokens = tokens
        error.context = self.context
        return error

    def require_room(self, ids: list[int]) -> None:
        if len(ids) >= self.context:
            raise self._too_long(len(ids))
