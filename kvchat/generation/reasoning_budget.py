"""Closes a reply's reasoning after so many tokens.

The closing is sampled under a mask like any other text, so drafts, samples and constraints need know nothing of it.
"""

import numpy as np

from kvchat.text.parsing import Layout, ReplyParser
from kvchat.text.prompts import Prompter
from kvchat.text.streaming import StreamDecoder, before_markers

from .constraints.mask import Mask
from .constraints.output_spec import OutputSpec


class ReasoningBudget:
    def __init__(
        self, tokens: int, prompter: Prompter, spec: OutputSpec, layout: Layout, decoder: StreamDecoder
    ) -> None:
        self._left = tokens
        self._prompter = prompter
        self._sequels = _sequels(spec, layout)
        self._decoder = decoder
        self._parser = ReplyParser(layout)
        self._ways: list[list[int]] = []  # while it closes the reasoning, the tokens that remain of each way to do so
        self._is_at_line_start = layout.before in layout.reasoning_tags or layout.before.endswith("\n")
        self._read("")

    @property
    def allowed(self) -> Mask | None:
        """None while the model is free."""
        if not self._ways:
            return None
        allowed = np.zeros(self._prompter.checkpoint.config.vocab_size, dtype=np.bool_)
        allowed[[way[0] for way in self._ways]] = True
        return Mask.of(allowed)

    def advance(self, token: int) -> None:
        self._ways = [rest for first, *rest in self._ways if first == token and rest]
        if self._parser.awaited_tag:
            self._left -= 1
        self._read(self._decoder.push(token))

    def _read(self, text: str) -> None:
        self._parser.push(text)
        if text:
            self._is_at_line_start = text.endswith("\n")
        is_spent = self._left <= 0 and self._parser.awaited_tag
        if is_spent and not self._ways and not self._decoder.partial_character:
            closing = self._closing(self._parser.awaited_tag)
            self._ways = [self._prompter.tokenizer.encode_within(closing + sequel) for sequel in self._sequels]

    def _closing(self, tag: str) -> str:
        """As the model would write it from here."""
        held = self._parser.held
        begun = held[before_markers(held, [tag], may_go_on=True) :]
        if begun and tag not in self._prompter.tokenizer.added:
            return tag.removeprefix(begun)
        source = self._prompter.template.source if self._prompter.template else ""
        has_own_line = f"\n{tag}" in source or rf"\n{tag}" in source
        # After a held text, a line break could complete the marker of a call.
        return f"\n{tag}" if has_own_line and not self._is_at_line_start and not held.strip() else tag


def _sequels(spec: OutputSpec, layout: Layout) -> list[str]:
    """What may follow the closing tag. Left to choose its next header, a model could reason again."""
    headers = layout.headers
    if headers is None:
        return [""]
    sequels = [] if spec.requires_call else [headers.answer + headers.body]
    if spec.tools:
        sequels.append(headers.calls[0].partition("NAME")[0].rstrip("."))  # the dot may share a token with the name
    return [headers.start + sequel for sequel in sequels]
