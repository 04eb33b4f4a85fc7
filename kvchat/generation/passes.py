"""The two things that a round does with the model: one chunk of prefill, and one decode step.

A request's last token is sampled but not yet cached: the next step feeds it.
"""

import math
import time
from typing import TYPE_CHECKING, NamedTuple

from kvchat.cache.sequence import Sequence
from kvchat.cache.strategy import Strategy, runner_of
from kvchat.system.interrupts import uninterrupted

from .drafting import Draft, Drafter, guesses_worth_checking
from .request import Request
from .sampling import draw

if TYPE_CHECKING:
    from torch import Tensor


class Row(NamedTuple):
    request: Request
    sequence: Sequence

    @property
    def pending(self) -> list[int]:
        """The request's tokens that its sequence lacks."""
        return self.request.tokens[len(self.sequence) :]

    @property
    def is_decoding(self) -> bool:
        return self.request.reply_length > 0 and len(self.sequence) == len(self.request.tokens) - 1


def sample(strategy: Strategy, requests: list[Request], logits: "Tensor") -> None:
    """`logits` is [requests, vocab]."""
    samplers = [request.sampler for request in requests]
    masks = [request.allowed_tokens for request in requests]
    # A random number that was drawn and then lost to Ctrl-C would change a seeded reply.
    with uninterrupted():
        choices = draw(samplers, logits, strategy.model.backend.sample_kernel, masks)
        for request, (token, logprob) in zip(requests, choices):
            request.accept(token, logprob)


def skip_cached(strategy: Strategy, rows: list[Row]) -> None:
    """Lets the strategy hand over what it keeps of each prompt. That costs no pass, so it is no part of a chunk."""
    for row in rows:
        runner_of(strategy).skip_cached(row.sequence, row.pending)
        row.request.prefilled_tokens = len(row.sequence)


def prefill(strategy: Strategy, rows: list[Row]) -> None:
    """At most a chunk for each row. One that reaches its last token gets the next."""
    started = time.perf_counter()
    chunk = runner_of(strategy).chunk
    computed_before = [row.sequence.computed for row in rows]
    logits = strategy.prefill([row.sequence for row in rows], [row.pending[:chunk] for row in rows])
    for row, before, own_logits in zip(rows, computed_before, logits.split(1)):
        request = row.request
        if not request.reply_length:
            request.prefilled_tokens = len(row.sequence)
            request.computed_tokens += row.sequence.computed - before
        if not math.isfinite(own_logits[0, 0]):
            request.fail_on_nan()
        elif not row.pending:
            if request.shared_prompt and not request.reply_length:
                request.shared_prompt.logits = own_logits.clone()
            sample(strategy, [request], own_logits)
    seconds = time.perf_counter() - started
    for row in rows:
        row.request.prefill_s += seconds


def decode(strategy: Strategy, rows: list[Row], drafter: Drafter | None) -> None:
    """One more token for each row, and another for each right guess."""
    started = time.perf_counter()
    if drafter:
        _step_with_guesses(strategy, rows, drafter)
    else:
        logits = strategy.step([row.sequence for row in rows], [row.pending for row in rows])
        sample(strategy, [row.request for row in rows], logits[:, 0])
    seconds = time.perf_counter() - started
    for row in rows:
        row.request.decode_s += seconds


def _step_with_guesses(strategy: Strategy, rows: list[Row], drafter: Drafter) -> None:
    drafts = [_empty_draft(row) for row in rows]
    drafter.guess(drafts)
    room = strategy.context - max(len(row.request.tokens) for row in rows)
    width = min(guesses_worth_checking(drafts), room)
    # A row with too few guesses is filled up with its last token, which is one more guess.
    guesses = [(draft.guesses + draft.tokens[-1:] * width)[:width] for draft in drafts]
    tokens = [row.pending + own for row, own in zip(rows, guesses)]
    logits = strategy.step([row.sequence for row in rows], tokens)  # [rows, 1 + width, vocab]

    for (request, sequence), draft, own_guesses, own_logits in zip(rows, drafts, guesses, logits):
        known = len(request.tokens)
        sample(strategy, [request], own_logits[:1])
        for place, guess in enumerate(own_guesses, start=1):
            if request.is_done or request.tokens[-1] != guess:
                break
            sample(strategy, [request], own_logits[place : place + 1])
        request.acceptance.learn(draft.guesses, request.tokens[known:])
        strategy.truncate(sequence, len(request.tokens) - 1)


def _empty_draft(row: Row) -> Draft:
    request = row.request
    room = request.max_tokens - request.reply_length - 1
    length = min(request.acceptance.promising_length, room)
    return Draft(row.sequence.seat, request.tokens, length, request.acceptance.rate)
