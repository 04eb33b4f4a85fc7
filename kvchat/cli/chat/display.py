"""How a reply is shown: as JSON, as it is, or as Markdown; then its status line."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kvchat import internals
from kvchat.cli.output import aside, can_redraw, fields_of, notice, report_limit, write, write_json, write_line
from kvchat.cli.progress import with_prefill_progress
from kvchat.cli.transcripts import readable_text
from kvchat.core.tags import REASONING_TAGS
from kvchat.internals import OutputSpec

if TYPE_CHECKING:
    from kvchat import Completion, Engine, Options, Stream


@dataclass(frozen=True)
class Display:
    as_json: bool
    markdown: bool
    hide_reasoning: bool
    is_raw: bool = False  # the model continues a text, which is shown as it is

    def for_options(self, options: "Options") -> "Display":
        """A constrained answer is data, which Markdown would change."""
        return replace(self, markdown=False) if OutputSpec(options).constrains_answer else self

    def text_of(self, completion: "Completion") -> str:
        if self.hide_reasoning:
            return completion.answer
        return completion.text if self.is_raw else readable_text(completion.text)

    def show(self, stream: "Stream", engine: "Engine") -> None:
        texts: Iterator[str] = stream
        if self.hide_reasoning:
            texts = (delta.answer for delta in stream.deltas())
        elif not self.is_raw:
            texts = internals.readable(stream, stream.opening)
        pieces = with_prefill_progress(engine, texts)
        if self.markdown:
            from .screen import show_markdown

            show_markdown(pieces, before=self._shown_before(readable_text(stream.opening)))
            return
        for text in pieces:
            if not self.as_json:
                write(text)

    def show_again(self, reply: str) -> None:
        """A saved reply. Only a terminal gets it on stdout, where a script expects new replies alone."""
        reply = readable_text(reply)
        # The tag that opens the reasoning may have been in the prompt.
        tag = next((tag for tag, closing_tag in REASONING_TAGS.items() if closing_tag in reply), "")
        if tag and self.hide_reasoning:
            reply = reply.partition(REASONING_TAGS[tag])[2].lstrip()
        if not self.markdown:
            notice(reply)
            return
        from .screen import show_markdown

        is_opened_in_prompt = tag and not self.hide_reasoning and tag not in reply
        show_markdown(iter([reply]), before=f"{tag}\n" if is_opened_in_prompt else "")

    def _shown_before(self, opening: str) -> str:
        for tag, closing_tag in REASONING_TAGS.items():
            if opening.lstrip().startswith(tag):
                return opening.partition(closing_tag)[2] if self.hide_reasoning else opening.replace(tag, f"{tag}\n", 1)
        return opening

    def end(self, completion: "Completion", **extra: object) -> None:
        """What follows the text. `extra` are further fields for the JSON."""
        if self.as_json and completion.finish_reason != "interrupted":
            write_json(extra | fields_of(completion))
        elif not self.as_json and not self.markdown:
            write_line()
        if self.hide_reasoning and not self.as_json:
            for call in completion.tool_calls:
                notice(f"The model calls {call.name} with {json.dumps(call.arguments, ensure_ascii=False)}")

    def finish(self, completion: "Completion", engine: "Engine", has_older_turns: bool) -> None:
        """Ends a chat's reply."""
        self.end(completion)
        at_end = "Resume with a larger --context for more."
        if has_older_turns:
            at_end = "/continue drops older turns for more."
        limit = engine.strategy.max_text_tokens
        report_limit(completion, limit, at_end, "Use /continue, or /set max-tokens, for more.")
        if sys.stderr.isatty():
            aside(status_line(completion, engine.strategy.capacity))


def choose_display(as_json: bool, plain: bool, hide_reasoning: bool) -> Display:
    return Display(as_json, not as_json and not plain and can_redraw(sys.stdout), hide_reasoning)


def decode_rate(completion: "Completion") -> float | None:
    """The first token comes from the prefill."""
    seconds = completion.timings.decode_s
    return (len(completion.token_ids) - 1) / seconds if seconds else None


def _tokens_held(used: int, forgotten: int, context: int) -> str:
    if forgotten:
        return f"{used:,} tokens, {forgotten:,} forgotten"
    return f"{used:,}/{context:,} tokens"


def status_line(completion: "Completion", context: int) -> str:
    used = len(completion.prompt_ids) + len(completion.token_ids)
    rate = decode_rate(completion)
    parts = [completion.strategy]
    if completion.finish_reason == "interrupted":
        parts.insert(0, "interrupted")
    if completion.token_ids:
        parts.append(_tokens_held(used, completion.forgotten_tokens, context))
        parts.append(f"{completion.cached_tokens:,} reused")
    if rate:
        parts.append(f"{rate:.1f} tok/s")
    return " · ".join(parts)
