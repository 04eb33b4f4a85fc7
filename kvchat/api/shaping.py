"""What a request's reply may consist of, and the constraint that holds it to that."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING

from kvchat.core.tags import REASONING_TAGS
from kvchat.generation.demands import Demands
from kvchat.generation.enforceable import require_enforceable
from kvchat.generation.grammar import reply_grammar
from kvchat.text.calls import CallForm
from kvchat.text.parsing import Layout
from kvchat.text.prompts import Prompter
from kvchat.text.streaming import StreamDecoder, decode
from kvchat.text.tools import name_of

if TYPE_CHECKING:
    from kvchat.generation.constraint import Constraint, Grammars

_TAIL_TOKENS = 16  # enough to spell a tag and the white space after it


class Shaper:
    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._tokenizer = prompter.tokenizer

    def layout(self, prompt_ids: list[int], demands: Demands, assistant_prefix: str) -> Layout:
        opening = self._before_reply(prompt_ids, assistant_prefix).rstrip()
        opened = next((tag for tag in self._known_tags if opening.endswith(tag)), "")
        tags = tuple(REASONING_TAGS)
        if demands.needs_grammar and opened:
            tags = (opened,)
        elif demands.needs_grammar:
            # A template that turns reasoning off writes an empty block.
            tags = () if opening.endswith(tuple(REASONING_TAGS.values())) else self._known_tags
        return Layout(
            reasoning_tags=tags,
            before=opened + assistant_prefix,
            call_form=self._call_form(demands),
            tool_names=frozenset(map(name_of, demands.tools)),
            is_exact=demands.is_exact,
        )

    def _call_form(self, demands: Demands) -> CallForm | None:
        if not demands.tools:
            return None
        form = self._prompter.require_template().call_form
        is_ambiguous = demands.answer_may_look_like_call and not demands.requires_call
        return replace(form, may_be_bare=False) if is_ambiguous else form

    def _before_reply(self, prompt_ids: list[int], assistant_prefix: str) -> str:
        """The end of what the template wrote. It begins after the last control token, so it holds no user's text."""
        latest = prompt_ids[-(_TAIL_TOKENS + len(assistant_prefix.encode())) :]
        tail = list(takewhile(self._tokenizer.shows, reversed(latest)))
        text = decode(self._tokenizer, tail[::-1])
        return text.rpartition(assistant_prefix.strip())[0] if assistant_prefix.strip() else text

    @cached_property
    def _known_tags(self) -> tuple[str, ...]:
        """Those that this model may have been trained to write."""
        template = self._prompter.template
        known = " ".join([template.source if template else "", *self._tokenizer.added])
        return tuple(tag for tag in REASONING_TAGS if tag in known)

    @cached_property
    def _grammars(self) -> "Grammars":
        from kvchat.generation.constraint import Grammars

        return Grammars(self._tokenizer, self._prompter.checkpoint.config.vocab_size)

    def constraint(
        self, demands: Demands, layout: Layout, eos_ids: Collection[int], text_before: Sequence[int]
    ) -> "Constraint | None":
        if not demands.needs_grammar:
            return None
        from kvchat.generation.constraint import Constraint

        require_enforceable(demands.options)
        grammars = self._grammars
        grammar = reply_grammar(demands, layout, self._tokenizer.drops_first_space and not text_before)
        before = layout.before.encode() + StreamDecoder(self._tokenizer, text_before).partial_character
        has_json = demands.options.schema is not None or bool(demands.tools)
        return Constraint(grammars, grammar, eos_ids, before, has_json)
