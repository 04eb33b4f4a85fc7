"""What a request's reply may consist of, and the constraint that holds it to that."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import TYPE_CHECKING

from kvchat.core.errors import UsageError
from kvchat.core.naming import naming
from kvchat.core.tags import REASONING_TAGS
from kvchat.text.calls import CallForm
from kvchat.text.notations import JSON
from kvchat.text.parsing import Layout, ReplyParser
from kvchat.text.prompts import Prompter
from kvchat.text.sandbox import judge
from kvchat.text.streaming import StreamDecoder, decode
from kvchat.text.tools import name_of

from .check_answer import call_checker, require_valid, string_finder
from .output_spec import OutputSpec
from .validate import Enforcement, require_enforceable

if TYPE_CHECKING:
    from .constraint import Constraint, Grammars

log = logging.getLogger(__name__)

_TAIL_TOKENS = 32  # enough to spell a header, or a tag and the white space after it


class ConstraintBuilder:
    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._tokenizer = prompter.tokenizer

    def enforcement(self, spec: OutputSpec) -> Enforcement | None:
        """None if the reply gets no grammar."""
        form = self._call_form(spec)
        if spec.options.schema is not None or form:
            judge.start()  # its process starts while the grammars are tried
        # Where a call is bare JSON, a grammar would turn every answer in JSON into one. Such calls are only checked.
        if not spec.insists and (form is None or form.looks_like_answer):
            return None
        return require_enforceable(spec.options, form.notation if form else JSON)

    def layout(
        self, prompt_ids: list[int], spec: OutputSpec, enforcement: Enforcement | None, assistant_prefix: str, raw: bool
    ) -> Layout:
        opening = self._before_reply(prompt_ids, assistant_prefix).rstrip()
        opened = next((tag for tag in self._known_tags if opening.endswith(tag)), "")
        tags = tuple(REASONING_TAGS)
        template = self._prompter.template
        channels = template.call_form.channels if template and not raw else None
        if channels and channels.headers:
            tags = ()
            _, start, header = opening.rpartition(channels.headers.start)
            opened = header if start else ""
        elif spec.is_exact and opened:
            tags = (opened,)
        elif spec.is_exact:
            # A template that turns reasoning off writes an empty block.
            tags = () if opening.endswith(tuple(REASONING_TAGS.values())) else self._known_tags
        may_be_cut = not spec.is_exact and self._text_stops(spec)
        return Layout(
            reasoning_tags=tags,
            before=opened + assistant_prefix,
            call_form=self._call_form(spec),
            tool_names=frozenset(map(name_of, spec.tools)),
            is_exact=spec.is_exact,
            is_valid=call_checker(spec.argument_schemas()),
            find_strings=string_finder(spec.argument_schemas()),
            enforced_tools=enforcement.enforced_tools if enforcement and not may_be_cut else frozenset(),
            channels=channels,
        )

    def _call_form(self, spec: OutputSpec) -> CallForm | None:
        if not spec.tools:
            return None
        form = self._prompter.require_template().call_form
        is_ambiguous = spec.answer_may_look_like_call and not spec.requires_call
        needs_marker = is_ambiguous if form.looks_like_answer else spec.is_exact
        return replace(form, may_be_unmarked=False) if needs_marker else form

    def _before_reply(self, prompt_ids: list[int], assistant_prefix: str) -> str:
        """The end of what the template wrote. It begins after the last control token, so it holds no user's text."""
        latest = prompt_ids[-(_TAIL_TOKENS + len(assistant_prefix.encode())) :]
        tail = list(takewhile(self._tokenizer.shows, reversed(latest)))
        text = decode(self._tokenizer, tail[::-1])
        return text.rpartition(assistant_prefix.strip())[0] if assistant_prefix.strip() else text

    @cached_property
    def _known_tags(self) -> tuple[str, ...]:
        """Those that this model reasons in. A vocabulary may have a tag that only its siblings were trained on."""
        template = self._prompter.template
        known = template.source if template else " ".join(self._tokenizer.added)
        return tuple(tag for tag, closing in REASONING_TAGS.items() if tag in known or closing in known)

    @cached_property
    def _grammars(self) -> "Grammars":
        from .constraint import Grammars

        return Grammars(self._tokenizer, self._prompter.checkpoint.config.vocab_size)

    def constraint(
        self,
        spec: OutputSpec,
        enforcement: Enforcement,
        layout: Layout,
        eos_ids: Collection[int],
        text_before: Sequence[int],
    ) -> "Constraint":
        from .constraint import Constraint, followers_in
        from .grammar import reply_grammar
        from .keys import KeyGuard

        self._refuse_stops(spec, enforcement, layout.call_form)
        for gap in sorted({gap for each in enforcement.grammars for gap in each.gaps}):
            log.warning("This reply cannot take every valid value: %s.", gap)
        is_padded = self._tokenizer.drops_first_space and not text_before
        grammar = reply_grammar(spec, enforcement, layout, is_padded)
        before = layout.before.encode() + StreamDecoder(self._tokenizer, text_before).partial_character
        keys = None
        if enforcement.grammars:
            may_run_out = any(each.keys_may_run_out for each in enforcement.grammars)
            followers = followers_in(grammar) if may_run_out else None
            keys = KeyGuard(self._grammars.key_tokens, layout, spec.options.schema is not None, followers)
        check = partial(self._check, spec, layout, is_padded=is_padded)
        return Constraint(self._grammars, grammar, eos_ids, before, keys, check)

    @staticmethod
    def _check(spec: OutputSpec, layout: Layout, reply: str, is_padded: bool) -> None:
        if spec.options.schema is not None:
            parser = ReplyParser(replace(layout, before=""))
            parts = parser.push(reply.removeprefix(" " * is_padded), is_last=True)
            if not parts.tool_calls:
                require_valid(parts.answer, spec.options.schema)

    def stop_tokens(self, stops: Sequence[str]) -> frozenset[int]:
        """The control tokens that stop strings name. Only these can end a constrained reply, and only if it obeys."""
        return frozenset(token for token, text in self._tokenizer.hidden.items() if text in stops)

    def _text_stops(self, spec: OutputSpec) -> list[str]:
        """Those that name no control token, and so may occur inside what a grammar allows."""
        controls = self._tokenizer.hidden.values()
        return [stop for stop in spec.options.stop or () if not any(control in stop for control in controls)]

    def _refuse_stops(self, spec: OutputSpec, enforcement: Enforcement, form: CallForm | None) -> None:
        from .grammar import may_occur

        stops = self._text_stops(spec)
        if spec.is_exact and stops and may_occur(stops, spec, enforcement, form):
            places = " or ".join(map(repr, stops))
            raise UsageError(naming("{stop} could cut the constrained reply short at {:.80}. Drop one.", places))
