"""The one driver of generation. It owns the requests, and borrows a sequence for each from the cache manager.

It has no thread: whoever waits for a token calls step(), and every running request advances.
Callers hold the model's lock, and hold back Ctrl-C.
"""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from operator import attrgetter

from kvchat.cache import reuse
from kvchat.cache.seats import Owner
from kvchat.cache.sequence import Sequence, common_prefix
from kvchat.cache.snapshot import Snapshot
from kvchat.cache.strategy import Strategy
from kvchat.core.errors import ModelError
from kvchat.core.naming import naming

from . import passes
from .drafting import Drafter
from .passes import Row
from .paused import PausedReplies
from .request import Request

log = logging.getLogger(__name__)

MIN_TURN = 16  # tokens that a request may run ahead of its reader before it can lose its seat
ROOM_FOR_ROUND = 16  # tokens: more than a step adds with its guesses
ROOM_TO_JOIN = 256  # tokens of its reply that the pool must have room for, so that a request is not paused at once


class Scheduler:
    def __init__(self, strategy: Strategy, drafter: Drafter | None = None) -> None:
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Sequence] = {}
        self._drafter = drafter
        self._submitted = itertools.count()
        self._turn = 0
        self._shortest_goes_first = False
        self._use(strategy)

    def _use(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self._cache = strategy.cache_manager
        self._seats = self._cache.seats
        self.paused = PausedReplies(self._cache, strategy.seat_tokens)

    def switch(self, strategy: Strategy) -> None:
        """Running requests go on under the new strategy when they are next read."""
        for request in list(self.running):
            self._unseat(request)
        if self._drafter:
            self._drafter.serve(strategy)
        strategy.cache_manager.take_over(self._cache)
        self._use(strategy)

    # Requests come and go.

    def submit(self, request: Request) -> None:
        self._require_seats()
        request.ticket = self._ticket_for(request.salt)
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        request.interrupt()
        self.paused.pop(request)
        if request in self.running:
            self._unseat(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def prioritize(self, requests: list[Request]) -> None:
        """Says that a reader waits for these. The first get the seats, from later ones or from unread requests."""
        self.retire()
        for request in requests:
            request.prioritized_at = request.reply_length
        requests = [request for request in requests if not request.is_done]
        unseated = [request for request in requests if request not in self.running]
        if not unseated:
            return
        self._require_seats()
        seats = len(self.running) + self._seats.available
        first, later = requests[:seats], requests[seats:]
        lacking = sum(request not in self.running for request in first) - self._seats.available
        for _ in range(lacking):
            if giving_way := self._next_to_pause(later):
                self._pause(giving_way)
        unseated = [request for request in requests if request not in self.running]
        self.waiting = deque(dict.fromkeys([*unseated, *self.waiting]))

    def _next_to_pause(self, later: list[Request]) -> Request | None:
        unread = max(self.running, key=_unread_tokens, default=None)
        # Its text may have to be computed again, so a long request gets a long turn.
        if unread and _unread_tokens(unread) >= max(MIN_TURN, len(unread.tokens) // 8):
            return unread
        for request in reversed(later):
            # A resumed one writes a token first, or replies that took turns every round would never end.
            if request not in self.running or 0 < request.reply_length == request.seated_at:
                continue
            # One that is being read is computed again once at most.
            if self.paused.has_room_for(self.running[request]) or not request.was_dropped:
                return request
        return None

    def _pause(self, request: Request) -> None:
        """It goes on when a reader waits for it and there is a seat."""
        sequence = self.running[request]
        if not (request.is_done or request.is_abandoned):
            if self.paused.has_room_for(sequence):
                self.paused.add(request, sequence)
            else:
                request.was_dropped = True
        self._unseat(request)

    def load(self, saved: Snapshot, owner: Owner | None, salt: str | None) -> list[int]:
        """Restores the snapshot into an idle sequence. Returns the tokens that fit."""
        # Older files do not say whether their chat was ever cut back.
        if owner and saved.states and self.strategy.is_endless:
            saved = replace(saved, is_cut=True)
        self.retire()
        if self.running and not self._seats.available:
            self._pause(max(self.running, key=_unread_tokens))
        return saved.tokens[: self._cache.load(saved, owner, salt, prompt_length=None)]

    def _require_seats(self) -> None:
        """Raises if sequences that the user opened fill every seat, since a request would then wait for ever."""
        if not self._seats.lent and not self._seats.available:
            raise self._seats.full_error()

    def _unseat(self, request: Request) -> None:
        sequence = self.running.pop(request)
        request.forgotten_tokens = sequence.forgotten
        request.next_logits = None
        if sequence not in self._seats.open:  # the user has closed it, or needed its seat
            return
        if request.error:
            self._cache.close(sequence)  # what it computed may hold NaN, which no later request may inherit
        else:
            shared = common_prefix(sequence.tokens, request.tokens)
            self._cache.rewind(sequence, max(shared, sequence.earliest_truncation))
            self._cache.park(sequence, request.owner)
        if request.is_done:
            request.shared_prompt = None

    # One round.

    def step(self) -> None:
        """At most one chunk of a trial and one of prefill, then one decode step."""
        self.retire()
        # With nobody else decoding, a first token goes to its reader at once.
        was_decoding = any(row.is_decoding for row in self._rows())
        self._admit()
        self._run(passes.skip_cached, [row for row in self._rows() if not row.is_decoding])
        self._keep_within_pool(sparing=1)
        self._run(passes.try_out, [row for row in self._rows() if self._awaits_trial(row)][:1])
        self._run(passes.prefill, self._next_chunk())
        if was_decoding:
            decoding = [row for row in self._rows() if row.is_decoding and not self._awaits_trial(row)]
            self._run(partial(passes.decode, drafter=self._drafter), decoding)
        self.retire()

    def _rows(self) -> list[Row]:
        rows = (Row(request, sequence) for request, sequence in self.running.items() if not request.is_done)
        return [row for row in rows if row.sequence in self._seats.open]  # one may have given way in this round

    def _awaits_trial(self, row: Row) -> bool:
        return self.strategy.compresses and not self._cache.room(row.sequence)

    def retire(self) -> None:
        """Frees the seats of requests that are done or abandoned."""
        if any(request.is_abandoned for request in self.waiting):
            self.waiting = deque(request for request in self.waiting if not request.is_abandoned)
        for request, sequence in list(self.running.items()):
            if request.is_done or request.is_abandoned or sequence not in self._seats.open:
                self._unseat(request)
            elif len(sequence) >= len(request.tokens) and not Row(request, sequence).is_ahead:
                # Its pass ran, but an error came before the sampling.
                self._cache.truncate(sequence, len(request.tokens) - 1)

    def _admit(self) -> None:
        """Seats waiting requests, in order. One that waits for a shared prefill or for the pool keeps its claim."""
        promised_seats = 0
        for request in list(self.waiting):
            if self._seats.available <= promised_seats:
                break
            if self._awaits_shared_prefill(request) or not self._make_way_for(request):
                promised_seats += 1
                continue
            self.waiting.remove(request)
            self._seat(request)

    def _awaits_shared_prefill(self, request: Request) -> bool:
        shared = request.shared_prompt
        if shared is None or shared.logits is not None:
            return False
        return any(other.shared_prompt is shared for other in self.running)

    def _seat(self, request: Request) -> None:
        request.strategy = str(self.strategy)
        request.seated_at = request.reply_length
        try:
            if saved := self.paused.pop(request):
                self.running[request] = self._cache.acquire(request.claim(most=0))
                self._cache.restore(self.running[request], saved)
            elif not self._start_as_sample(request):
                self.running[request] = self._cache.acquire(request.claim(request.reusable_length))
        except Exception as error:
            request.error = error

    def _start_as_sample(self, request: Request) -> bool:
        """Takes over or forks a sequence that holds the whole prompt, and samples from the shared logits."""
        shared = request.shared_prompt
        prompt = request.prompt_ids
        if shared is None or shared.logits is None or request.reply_length:
            return False
        placements = self._cache.placements
        siblings = [own for other, own in self.running.items() if other.shared_prompt is shared and not other.error]
        parents = [sibling for sibling in siblings if reuse.reusable(placements, sibling, prompt) == len(prompt)]
        claim = request.claim(most=len(prompt))
        if len(prompt) in reuse.offers(placements, self._seats, claim).values():
            sequence = self._cache.acquire(claim)
        elif parents:
            sequence = self._cache.lend(self._cache.fork(parents[0]))
        else:
            return False
        self.running[request] = sequence
        if len(sequence) >= len(prompt):
            self._cache.truncate(sequence, len(prompt))
            request.prefilled_tokens = len(prompt)
            passes.sample(self.strategy, [request], shared.logits)
        return True

    def _next_chunk(self) -> list[Row]:
        """One prompt, and as many whole others as fit into the chunk beside it."""
        rows = [row for row in self._rows() if not row.is_decoding and not self._awaits_trial(row)]
        if not rows:
            return []
        # The shortest and the oldest take turns, so that neither a long prompt nor many short ones starve the rest.
        self._shortest_goes_first = not self._shortest_goes_first
        if self._shortest_goes_first:
            rows.sort(key=lambda row: len(row.pending))
        chosen = rows[:1]
        if rows[0].request.is_scoring:  # scoring needs every token's logits, so it has a pass to itself
            return chosen
        room = self._cache.chunk - len(rows[0].pending)
        for row in rows[1:]:
            if len(row.pending) <= room and not row.request.is_scoring:
                chosen.append(row)
                room -= len(row.pending)
        return chosen

    def _run(self, work: Callable[[Strategy, list[Row]], None], rows: list[Row]) -> None:
        """If the rows fail together, each runs alone, so that only the one at fault fails."""
        if not rows:
            return
        try:
            work(self.strategy, rows)
        except Exception as error:
            if len(rows) == 1 or isinstance(error, ModelError):  # with a ModelError, no row can run
                for row in rows:
                    if not row.request.is_done:  # a finished request did not need the pass that failed
                        row.request.error = error
                return
            self.retire()
            rows = [row for row in rows if row.request in self.running]
            for row in rows:
                self._run(work, [row])
            if not any(row.request.error for row in rows):
                log.warning(naming("A pass of {} sequences failed ({}), so they ran one by one.", len(rows), error))

    # A shared pool.

    def _ticket_for(self, salt: str | None) -> tuple[int, int]:
        """As in fair queuing: a salt's requests take one turn each, from the turn that is being served."""
        self._turn = max(self._turn, min((request.ticket[0] for request in self.running), default=0))
        last_waiting = next((request for request in reversed(self.waiting) if request.salt == salt), None)
        own = [request.ticket[0] for request in (*self.running, last_waiting) if request and request.salt == salt]
        return max([self._turn, *own]) + 1, next(self._submitted)

    def _make_way_for(self, request: Request) -> bool:
        """Pauses later requests if it must. False, and nothing changes, if the earlier ones leave it no room."""
        earlier = [other for other in self.running if other.ticket < request.ticket]
        newcomer = request.length_after(ROOM_TO_JOIN) - self._shared_tokens(request, earlier)
        if earlier and not self._would_fit(earlier, newcomer):
            return False
        self._keep_within_pool(sparing=len(earlier), newcomer=newcomer)
        return True

    def _keep_within_pool(self, sparing: int, newcomer: int = 0) -> None:
        """Pauses those with the worst claims, but leaves so many running."""
        while len(self.running) > sparing and not self._would_fit(self.running, newcomer):
            self._pause(max(self.running, key=attrgetter("ticket")))

    def _would_fit(self, running: Iterable[Request], newcomer: int = 0) -> bool:
        """With the rest of each one's prompt, and its next step."""
        lengths = {self.running[request]: request.length_after(ROOM_FOR_ROUND) for request in running}
        return self._cache.would_fit(lengths, newcomer)

    def _shared_tokens(self, request: Request, others: list[Request]) -> int:
        """How many it can expect to adopt from them, and so needs no room for."""
        if request in self.paused or not self.strategy.shares_pool:
            return 0
        sequences = [self.running[other] for other in others if other.salt == request.salt]
        whole = [sequence for sequence in sequences if not sequence.earliest_truncation]
        shared = max((common_prefix(sequence.tokens, request.tokens) for sequence in whole), default=0)
        shared = min(shared, request.reusable_length)
        return shared - shared % self.strategy.reuse_step


def _unread_tokens(request: Request) -> float:
    if request.is_abandoned:
        return float("inf")
    return request.reply_length - request.prioritized_at
