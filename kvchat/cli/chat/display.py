"""How a reply is shown: as JSON, as it is, or as Markdown; then its status line."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvchat.cli.output import aside, can_redraw, report_limit, write, write_completion, write_line
from kvchat.cli.progress import with_prefill_progress
from kvchat.core.tags import REASONING_TAGS

if TYPE_CHECKING:
    from kvchat import Completion, Engine, Stream


@dataclass(frozen=True)
class Display:
    as_json: bool
    markdown: bool

    def show(self, stream: "Stream", engine: "Engine", assistant_prefix: str) -> None:
        pieces = with_prefill_progress(stream)
        if self.markdown:
            from .screen import show_markdown

            show_markdown(pieces, before=_opened_reasoning(stream, engine, assistant_prefix) + assistant_prefix)
            return
        for text in pieces:
            if not self.as_json:
                write(text)

    def finish(self, completion: "Completion", engine: "Engine", has_older_turns: bool) -> None:
        if self.as_json and completion.finish_reason != "interrupted":
            write_completion(completion)
        elif not self.as_json and not self.markdown:
            write_line()
        at_end = "Resume with a larger --context for more."
        if has_older_turns:
            at_end = "/continue drops older turns for more."
        limit = engine.strategy.max_text_tokens
        report_limit(completion, limit, at_end, "Use /continue, or /set max-tokens, for more.")
        if sys.stderr.isatty():
            aside(status_line(completion, capacity_of(engine)))


def _opened_reasoning(stream: "Stream", engine: "Engine", assistant_prefix: str) -> str:
    """Some templates open the reasoning block themselves."""
    if assistant_prefix.strip():
        prompt = engine.decode(stream.prompt_ids).rpartition(assistant_prefix.strip())[0]
    else:
        prompt = engine.decode(stream.prompt_ids[-64:])
    return next((f"{tag}\n" for tag in REASONING_TAGS if prompt.rstrip().endswith(tag)), "")


def choose_display(as_json: bool, plain: bool) -> Display:
    return Display(as_json, markdown=not as_json and not plain and can_redraw(sys.stdout))


def decode_rate(completion: "Completion") -> float | None:
    """The first token comes from the prefill."""
    seconds = completion.timings.decode_s
    return (len(completion.token_ids) - 1) / seconds if seconds else None


def capacity_of(engine: "Engine") -> int:
    """The most tokens that the model sees."""
    from kvchat.plugin import ForgettingStrategy

    strategy = engine.strategy
    return strategy.capacity if isinstance(strategy, ForgettingStrategy) else strategy.context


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
