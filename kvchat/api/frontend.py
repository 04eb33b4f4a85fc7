"""What an engine and its conversations share: ids become requests here, and requests become completions."""

import logging
import os
from collections import abc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from numbers import Integral
from pathlib import Path

from kvchat.cache import snapshot, snapshot_file
from kvchat.cache.manager import CacheManager
from kvchat.cache.seats import Owner
from kvchat.cache.sequence import Sequence
from kvchat.cache.strategy import Strategy
from kvchat.core.errors import KvchatError, UsageError
from kvchat.core.naming import naming
from kvchat.generation.constraints.builder import ConstraintBuilder
from kvchat.generation.constraints.output_spec import OutputSpec
from kvchat.generation.ending import Ending
from kvchat.generation.generation_config import published_bans, published_stops, report_unapplied
from kvchat.generation.options import Options
from kvchat.generation.reasoning_budget import ReasoningBudget
from kvchat.generation.request import Request
from kvchat.generation.scheduler import Scheduler
from kvchat.system.interrupts import uninterrupted
from kvchat.system.storage import may_replace
from kvchat.system.tensor_header import is_kv_cache
from kvchat.text.prompts import Prompter
from kvchat.text.streaming import StreamDecoder

from .completion import Completion, Timings
from .prompt_marks import marks_of_chat, marks_of_continued_chat, marks_of_text
from .reading import Reader, reasoning_tokens
from .transcript import Messages
from .window import Encode, OpeningLengths, length_before_question

log = logging.getLogger(__name__)

RAW_MAX_TOKENS = 256


class Frontend:
    def __init__(self, prompter: Prompter, scheduler: Scheduler, model_name: str, load_s: float) -> None:
        self.model_name = model_name
        self.prompter = prompter
        self.scheduler = scheduler
        self.lock = scheduler.strategy.model.lock  # guards the tokenizer and the scheduler too
        self._load_s = load_s
        self._warned_of = (0, 0)  # the sizes in the last warning about a long system prompt
        self._constraints = ConstraintBuilder(prompter)
        self._bans = published_bans(prompter.checkpoint)
        self._published_stops = published_stops(prompter.checkpoint.generation)
        report_unapplied(prompter.checkpoint.generation, scheduler.strategy.seat_tokens)
        prompter.context = self.cache.max_text_tokens

    @property
    def strategy(self) -> Strategy:
        return self.scheduler.strategy

    @property
    def cache(self) -> CacheManager:
        return self.strategy.cache_manager

    def with_defaults(self, options: Options | None, fallback: abc.Mapping[str, float] | None = None) -> Options:
        if not isinstance(options, Options | None):
            raise UsageError(f"options must be a kvchat.Options; got {options!r:.40}.")
        options = options or Options()
        vocab = self.prompter.checkpoint.config.vocab_size
        if (options.top_logprobs or 0) > vocab:
            raise UsageError(naming("{top_logprobs} exceeds this model's vocabulary of {} tokens. Lower it.", vocab))
        if (token := max(options.logit_bias or [0])) >= vocab:
            raise UsageError(
                naming("{logit_bias} has the id {}, but this model's end at {}. Drop it.", token, vocab - 1)
            )
        published = {name: value for name, value in self.prompter.checkpoint.generation.items() if value is not None}
        return options.with_defaults({**(fallback or {}), **published})

    def variables_for(self, options: Options) -> dict[str, bool]:
        """What they ask of the chat template."""
        template = self.prompter.template
        return template.without_reasoning if template and options.reasoning_budget == 0 else {}

    def request(
        self,
        ids: list[int],
        options: Options | None,
        *,
        raw: bool = False,
        text_before: list[int] | None = None,
        assistant_prefix: str = "",
        sample: int = 0,
    ) -> Request:
        """If the reply continues a text, `text_before` is the prompt's end, and `assistant_prefix` the reply so far."""
        prompter = self.prompter
        prompter.require_room(ids)
        self.cache.require_room(len(ids))
        options = self.with_defaults(options)
        room = prompter.context - len(ids)
        default_max_tokens = RAW_MAX_TOKENS if raw else self.strategy.seat_tokens
        spec = OutputSpec(options)
        stops = list(options.stop or ())
        eos_ids: frozenset[int] = frozenset()
        if not options.ignore_eos:
            if not spec.is_exact:
                stops += self._published_stops
            eos_ids = prompter.eos_ids(raw)
        if spec.is_exact:  # the builder refuses any stop string that the constrained text could hold
            eos_ids |= self._constraints.stop_tokens(stops)
            stops = []
        max_tokens = min(options.max_tokens or default_max_tokens, room)
        enforcement = self._constraints.enforcement(spec)
        layout = self._constraints.layout(ids, spec, enforcement, assistant_prefix, raw)
        ending = Ending(
            prompter.tokenizer, eos_ids, stops, max_tokens, text_before or (), layout.channels if stops else None
        )
        request = Request(ids, options, ending, self._bans, sample)
        request.marks = marks_of_text(ids)
        request.layout = layout
        if enforcement:
            request.constraint = self._constraints.constraint(spec, enforcement, layout, eos_ids, ending.text_before)
        if (budget := options.reasoning_budget) is not None:
            decoder = StreamDecoder(prompter.tokenizer, ending.text_before)
            request.reasoning_budget = ReasoningBudget(budget, prompter, spec, request.layout, decoder)
        return request

    def _protected_tokens(self, ids: list[int], messages: Messages, encode: Encode) -> int:
        """How many of a prompt's ids come before its first question, if the strategy has a use for that."""
        limit = self.cache.max_protected
        if not limit:
            return 0
        opening = list(takewhile(lambda message: message["role"] != "user", messages))
        count = length_before_question(ids, opening, encode)
        if count > limit and self._warned_of != (count, limit):
            self._warned_of = (count, limit)
            log.warning(
                "The system prompt has %d tokens, and only the first %d are safe from eviction. Raise the %s.",
                count,
                limit,
                "block" if self.strategy.compresses else "budget",
            )
        return count

    def find_openings(
        self, request: Request, messages: Messages, encode: partial[list[int]], lengths: OpeningLengths, continues: bool
    ) -> None:
        """Tells the request those points in its prompt that the cache has a use for."""
        ids = request.prompt_ids
        request.protected_tokens = self._protected_tokens(ids, messages, encode)
        if self.strategy.compresses:
            request.file_ends = lengths.file_ends(ids, messages, encode, self.strategy.min_file_tokens)
        if self.cache.uses_marks:
            marks_of = marks_of_continued_chat if continues else marks_of_chat
            request.marks = marks_of(ids, messages, encode, partial(encode, system=None, tools=()), lengths)

    def checked_ids(self, ids: Iterable[int]) -> list[int]:
        vocab = self.prompter.checkpoint.config.vocab_size
        checked = list(ids)
        if not all(
            isinstance(token, Integral) and not isinstance(token, bool) and 0 <= token < vocab for token in checked
        ):
            raise UsageError(f"Token ids are whole numbers from 0 to {vocab - 1}. Get them from encode().")
        return list(map(int, checked))

    def advance(self, requests: list[Request]) -> None:
        """One round, on behalf of a reader who waits for these."""
        with self.lock, uninterrupted():
            self.scheduler.prioritize(requests)
            self.scheduler.step()

    def abandon(self, requests: list[Request]) -> None:
        """Safe in a finaliser. If the model is busy, the next round frees their seats."""
        for request in requests:
            request.is_abandoned = True
        self.lock.run_if_free(self.scheduler.retire)

    def summarise(self, request: Request) -> Completion:
        with self.lock:
            whole = Reader(request, self.prompter.tokenizer).read(request.text)
        return Completion(
            text=request.text,
            finish_reason=request.finish_reason or "interrupted",
            prompt_ids=list(request.prompt_ids),
            token_ids=request.reply_ids,
            logprobs=request.logprobs,
            cached_tokens=request.cached_tokens,
            strategy=request.strategy or str(self.strategy),
            backend=self.strategy.model.backend.name,
            timings=Timings(self._load_s, request.prefill_s, request.decode_s),
            forgotten_tokens=request.forgotten_tokens,
            reasoning=whole.reasoning,
            answer=whole.answer,
            tool_calls=whole.tool_calls,
            top_logprobs=whole.top_logprobs,
            prompt_logprobs=whole.prompt_logprobs,
            prompt_top_logprobs=whole.prompt_top_logprobs,
            reasoning_tokens=reasoning_tokens(request) if whole.reasoning else 0,
            stop_string=request.stop_string,
        )

    # Cache files.

    def load_cache(self, path: Path, owner: Owner | None, salt: str | None = None) -> list[int]:
        if not path.is_file():
            raise UsageError(f"There is no file {path}. Give one that save_cache() wrote.")
        with self.lock:
            found = snapshot_file.read(path, self.prompter.checkpoint, self.strategy)
            if found is None:
                return []
            with uninterrupted():
                return self.scheduler.load(found, owner, salt)

    def save_cache(self, path: Path, sequence: Sequence | None, length: int) -> None:
        """The caller holds the lock."""
        if sequence is None or not length:
            raise UsageError("The cache holds nothing of that text. Save it right after a reply.")
        try:
            if not may_replace(path, is_kv_cache):
                raise UsageError(f"{path} is not a KV cache, and was left as it is. Name another file.")
            taken = snapshot.take(self.cache.placements, sequence, length)
            snapshot_file.write(Path(os.path.realpath(path)), taken, self.prompter.checkpoint, self.strategy)
        except OSError as error:
            raise KvchatError(f"Cannot write {path}: {error.strerror or error}. Name another file.") from error

    @contextmanager
    def showing(self, owner: Owner) -> Iterator[Sequence | None]:
        """Inside the block, the owner's idle sequence counts as open."""
        with self.lock:
            seats = self.cache.seats
            sequence = seats.of(owner)
            with seats.awake(sequence) if sequence else nullcontext():
                yield sequence
