"""The two things that a round does with the model: one chunk of prefill, and one decode step.

A request's last token is sampled but not yet cached: the next step feeds it. On a GPU that step is
queued before the token is read, so there a request ends each round with its next logits.
"""

import math
import time
from collections import abc
from typing import NamedTuple

from kvchat.cache.appending import PendingTokens
from kvchat.cache.sequence import Sequence
from kvchat.cache.strategy import Strategy, feed
from kvchat.core.errors import CacheFullError
from kvchat_weights.arrays import Array, library_of

from .drafting import Draft, Drafter, guesses_worth_checking
from .request import Request
from .sampling import Sampling
from .scoring import MAX_LOGITS, Distribution


class Row(NamedTuple):
    request: Request
    sequence: Sequence

    @property
    def pending(self) -> list[int]:
        """The request's tokens that its sequence lacks."""
        return self.request.tokens[len(self.sequence) :]

    @property
    def is_ahead(self) -> bool:
        """Whether its last token has been through the model already, as on a GPU."""
        return self.request.next_logits is not None and len(self.sequence) == len(self.request.tokens)

    @property
    def is_decoding(self) -> bool:
        return self.is_ahead or (self.request.reply_length > 0 and len(self.sequence) == len(self.request.tokens) - 1)


class NextTokens:
    """One token for each request, which a GPU may still be drawing.

    Callers always finish it: a random number that was lost would change a seeded reply.
    """

    def __init__(self, strategy: Strategy, requests: list[Request], logits: abc.Sequence[Array]) -> None:
        samplers = [request.sampler for request in requests]
        masks = [request.allowed_tokens for request in requests]
        self._requests = requests
        self._tokens: list[int] | None = None
        self.sampling = Sampling(strategy.model.backend, samplers, logits, masks)
        self._likeliest = [
            Distribution(own).likeliest(request.top_count) if request.top_count else []
            for request, own in zip(requests, logits)
        ]

    def finish(self) -> list[int]:
        """Gives each request its token, once."""
        if self._tokens is None:
            choices = self.sampling.result()
            self._tokens = [token for token, _ in choices]
            for request, (token, logprob), likeliest in zip(self._requests, choices, self._likeliest):
                # The sampler rounds differently, and a token's logprob should equal its entry in top_logprobs.
                request.accept(token, dict(likeliest).get(token, logprob), likeliest)
        return self._tokens


def sample(strategy: Strategy, requests: list[Request], logits: Array) -> None:
    """`logits` is [requests, vocab]."""
    NextTokens(strategy, requests, list(logits)).finish()


def skip_cached(strategy: Strategy, rows: list[Row]) -> None:
    """Lets the strategy hand over what it keeps of each prompt. That costs no pass, so it is no part of a chunk."""
    for row in rows:
        if not row.request.is_scoring:
            strategy.cache_manager.skip_cached(row.sequence, row.pending)
        row.request.prefilled_tokens = len(row.sequence)


def prefill(strategy: Strategy, rows: list[Row]) -> None:
    """Computes at most a chunk for each row. A row that reaches the end of its tokens samples the next one."""
    started = time.perf_counter()
    computed_before = [row.sequence.computed for row in rows]
    if rows[0].request.is_scoring:
        (alone,) = rows
        logits = _score_chunk(strategy, alone)
    else:
        chunks = [row.pending[: _chunk_for(strategy, row)] for row in rows]
        logits = feed(strategy.prefill, [row.sequence for row in rows], chunks)
    for row, before, own_logits in zip(rows, computed_before, logits[:, None]):
        request = row.request
        if not request.reply_length:
            request.prefilled_tokens = len(row.sequence)
            request.computed_tokens += row.sequence.computed - before
        if not math.isfinite(own_logits[0, 0]):
            request.fail_on_nan()
        elif not row.pending and not request.error:
            if request.shared_prompt and not request.reply_length:
                request.shared_prompt.logits = library_of(logits).asarray(own_logits, copy=True)
            sample(strategy, [request], own_logits)
    seconds = time.perf_counter() - started
    for row in rows:
        row.request.prefill_s += seconds


def _chunk_for(strategy: Strategy, row: Row) -> int:
    """It ends where a trial may come, which gets rounds of its own, and where a checkpoint is wanted."""
    cache = strategy.cache_manager
    sequence = row.sequence
    marks = sequence.marks if cache.states else ()
    ahead = [mark - len(sequence) for mark in marks if mark > max(len(sequence), strategy.joint_prefix)]
    return min([cache.room(sequence) if strategy.compresses else cache.chunk, *ahead])


def try_out(strategy: Strategy, rows: list[Row]) -> None:
    """One chunk of each row's trial, which its strategy needs before it can evict."""
    cache = strategy.cache_manager
    for request, sequence in rows:
        started = time.perf_counter()
        if span := cache.next_trial(sequence):
            cache.run_trial(span)
            request.tried_tokens += len(span.tokens)
        if not cache.next_trial(sequence):
            cache.make_room(sequence)
        if request.reply_length:
            request.decode_s += time.perf_counter() - started
        else:
            request.prefill_s += time.perf_counter() - started


def _score_chunk(strategy: Strategy, row: Row) -> Array:
    """A prefill that gives every token's logits, and keeps only their scores. Returns the last, as [1, vocab]."""
    request, sequence = row
    scores = request.prompt_scores
    assert scores is not None
    cache = strategy.cache_manager
    cache.truncate(sequence, min(len(sequence), len(scores)))  # Ctrl-C may have come between a pass and its scores
    start = len(sequence)
    width = max(_most_outputs(strategy), strategy.joint_prefix)
    logits = feed(strategy.step, [sequence], [row.pending[:width]])[0]
    following = request.prompt_ids[start + 1 :]
    new = [Distribution(own).score(token, request.top_count or 0) for own, token in zip(logits, following)]
    if all(math.isfinite(score.logprob) for score in new):
        scores[start : start + len(new)] = new
    else:
        request.fail_on_nan()
    return logits[-1:]


def decode(strategy: Strategy, rows: list[Row], drafter: Drafter | None) -> None:
    """One more token for each row, and another for each right guess."""
    started = time.perf_counter()
    if drafter and drafter.suits(strategy):
        _step_with_guesses(strategy, rows, drafter)
    elif strategy.cache_manager.can_step_ahead:
        _sample_and_step(strategy, rows)
    else:
        _step(strategy, rows, [[] for _ in rows])
    seconds = time.perf_counter() - started
    for row in rows:
        row.request.decode_s += seconds


def _sample_and_step(strategy: Strategy, rows: list[Row]) -> None:
    """Rows that have their logits get a token, and the pass for it is queued before it is read. New rows join that."""
    joining = [row for row in rows if not row.is_ahead]
    ahead = [row for row in rows if row.is_ahead]
    going_on = [row for row in ahead if row.request.reply_length + 1 < row.request.max_tokens]
    ending = [row for row in ahead if row.request.reply_length + 1 >= row.request.max_tokens]
    sampled = [row.request for row in going_on + ending]
    logits = [request.next_logits for request in sampled if request.next_logits is not None]
    tokens = NextTokens(strategy, sampled, logits) if sampled else None
    try:
        _step_ahead(strategy, going_on, tokens, joining)
    finally:
        if tokens:
            tokens.finish()


def _step_ahead(strategy: Strategy, going_on: list[Row], tokens: NextTokens | None, joining: list[Row]) -> None:
    rows = going_on + joining
    if not rows:
        return
    count = len(going_on)
    pending = None
    if tokens and count:
        pending = PendingTokens(tokens.sampling.on_device[:count, 0], lambda: tokens.finish()[:count])
    known = [row.request.tokens[-1] for row in joining]
    logits = strategy.cache_manager.step_ahead([row.sequence for row in rows], pending, known)
    for row, own in zip(rows, logits):
        row.request.next_logits = own


def _step(strategy: Strategy, rows: list[Row], guesses: list[list[int]]) -> None:
    """A row gets one token, and goes on for as long as its tokens are the guessed ones."""
    tokens = [row.pending + own for row, own in zip(rows, guesses)]
    logits = feed(strategy.step, [row.sequence for row in rows], tokens)  # [rows, 1 + guesses, vocab]
    sample(strategy, [row.request for row in rows], logits[:, 0])
    for (request, sequence), own_guesses, own_logits in zip(rows, guesses, logits):
        for place, guess in enumerate(own_guesses, start=1):
            if request.is_done or request.tokens[-1] != guess:
                break
            sample(strategy, [request], own_logits[place : place + 1])
        strategy.cache_manager.truncate(sequence, len(request.tokens) - 1)


def _step_with_guesses(strategy: Strategy, rows: list[Row], drafter: Drafter) -> None:
    drafts = [_empty_draft(row) for row in rows]
    drafter.guess(drafts)
    lengths = [len(draft.tokens) for draft in drafts]
    width = min(guesses_worth_checking(drafts), _room_for_guesses(strategy, rows))
    try:
        _step(strategy, rows, [draft.guesses[:width] for draft in drafts])
    except CacheFullError:  # a plugin's pool may have room for the tokens, but not for the guesses
        if not width:
            raise
        _step(strategy, rows, [[] for _ in rows])
    for draft, length in zip(drafts, lengths):
        draft.acceptance.learn(draft.guesses, draft.tokens[length:])


def _room_for_guesses(strategy: Strategy, rows: list[Row]) -> int:
    """For each row. The step must stay one pass, and a wrong guess must cause no eviction."""
    cache = strategy.cache_manager
    in_context = cache.max_text_tokens - max(len(row.sequence) for row in rows)
    before_eviction = min(cache.make_room(row.sequence) for row in rows)
    in_pass = _most_outputs(strategy) // len(rows)
    return max(min(in_context, before_eviction, in_pass) - 1, 0)


def _most_outputs(strategy: Strategy) -> int:
    """How many tokens a pass may take if it gives logits for all."""
    return min(strategy.cache_manager.chunk, MAX_LOGITS // strategy.model.config.vocab_size)


def _empty_draft(row: Row) -> Draft:
    request = row.request
    room = request.max_tokens - request.reply_length - 1
    return Draft(row.sequence.seat, request.tokens, room, request.acceptance, request.salt)
