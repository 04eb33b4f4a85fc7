"""How a reply is shown: as JSON, as it is, or as Markdown; then its status line."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvchat.cli.output import aside, can_redraw, report_limit, write, write_completion, write_line
from kvchat.cli.progress import with_prefill_progress

if TYPE_CHECKING:
    from kvchat.api.completion import Completion
    from kvchat.api.engine import Engine
    from kvchat.api.stream import Stream


@dataclass(frozen=True)
class Display:
    as_json: bool
    markdown: bool

    def show(self, stream: "Stream", engine: "Engine", begun: str) -> None:
        pieces = with_prefill_progress(stream)
        if self.markdown:
            from .screen import show_markdown

            # Some templates open the reasoning block themselves.
            ending = engine._prompter.tokenizer.decode(stream._reply.prompt_ids[-16:])
            return show_markdown(pieces, before=begun or ("<think>\n" if ending.rstrip().endswith("<think>") else ""))
        for text in pieces:
            if not self.as_json:
                write(text)
        return None

    def finish(self, completion: "Completion", engine: "Engine", has_older_turns: bool) -> None:
        if self.as_json and completion.finish_reason != "interrupted":
            write_completion(completion)
        elif not self.as_json and not self.markdown:
            write_line()
        at_end = (
            "/continue drops older turns for more." if has_older_turns else "Resume with a larger --context for more."
        )
        report_limit(completion, engine.strategy.context, at_end, "Use /continue, or /set max-tokens, for more.")
        if sys.stderr.isatty():
            aside(status_line(completion, engine.strategy.context))


def choose_display(as_json: bool, plain: bool) -> Display:
    return Display(as_json, markdown=not as_json and not plain and can_redraw(sys.stdout))


def decode_rate(completion: "Completion") -> float | None:
    """The first token comes from the prefill."""
    seconds = completion.timings.decode_s
    return (len(completion.token_ids) - 1) / seconds if seconds else None


def status_line(completion: "Completion", context: int) -> str:
    used, rate = len(completion.prompt_ids) + len(completion.token_ids), decode_rate(completion)
    parts = [
        "interrupted" if completion.finish_reason == "interrupted" else "",
        completion.strategy,
        f"{used:,}/{context:,} tokens" if completion.token_ids else "",
        f"{completion.cached_tokens:,} reused" if completion.token_ids else "",
        f"{rate:.1f} tok/s" if rate else "",
    ]
    return " · ".join(filter(None, parts))
