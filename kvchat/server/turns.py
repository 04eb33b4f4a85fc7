"""Which replies get the seats.

Keys share them equally, and so do a key's requests, the oldest first. Clients may share a key, so a request that this
leaves without a seat still gets a short first turn, as a guest. After each guest there is a break as long as its
turn, so that a flow of them starves nobody.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import chain, zip_longest
from typing import TypeVar

from kvchat import Stream

from .job import Job

Item = TypeVar("Item")

GUEST_ROUNDS = 16  # after its prefill
MAX_PAUSED_GUESTS = 4  # each takes memory while it waits
_RESUMING_ROUNDS = 2  # until a reply that has its seat back writes a token


class Turns:
    def __init__(self, seats: int) -> None:
        self._seats = seats
        self._started: set[Job] = set()
        self._guest: Job | None = None
        self._guest_rounds = 0
        self._round = 0
        self._break_ends = 0
        self._break_for_short_ends = 0  # only another short guest holds up a short one

    def next_round(self, jobs: Collection[Job]) -> list[Stream]:
        """All unfinished replies, in the order of their claim to a seat."""
        self._round += 1
        by_client: defaultdict[str | None, list[list[tuple[Job, Stream]]]] = defaultdict(list)
        for job in jobs:
            by_client[job.client].append([(job, stream) for stream in job.unfinished])
        asked = _interleaved(map(_interleaved, by_client.values()))
        seated = {job for job, _ in asked[: self._seats]}
        self._started = self._started.intersection(jobs) | seated
        self._change_guest([job for job in dict(asked) if job not in seated])
        streams = [stream for _, stream in asked]
        if self._guest:
            first = next(iter(self._guest.unfinished))
            streams.remove(first)
            streams.insert(0, first)
            prefilled, total = first.progress
            self._guest_rounds += prefilled == total
        return streams

    def _change_guest(self, unseated: list[Job]) -> None:
        if self._guest and (self._guest not in unseated or self._guest_rounds >= GUEST_ROUNDS):
            self._break_ends = max(self._break_ends, self._round + self._guest_rounds + _RESUMING_ROUNDS)
            if _is_short(self._guest):
                self._break_for_short_ends = self._round + self._guest_rounds + _RESUMING_ROUNDS
            self._guest = None
        new = [job for job in unseated if job not in self._started]
        short = [job for job in new if _is_short(job)]
        has_short_guest = self._guest and _is_short(self._guest)
        is_free = not self._guest and self._round >= self._break_ends
        if short and not has_short_guest and self._round >= self._break_for_short_ends:
            self._invite(short[0])
        elif new and is_free and len(unseated) - len(new) < MAX_PAUSED_GUESTS:
            self._invite(new[0])

    def _invite(self, job: Job) -> None:
        self._guest = job
        self._guest_rounds = 0
        self._started.add(job)


def _is_short(job: Job) -> bool:
    """It ends within a turn, and so will not have to be paused."""
    limit = job.asked.options.max_tokens
    return limit is not None and limit * job.asked.choices <= GUEST_ROUNDS


def _interleaved(lists: Iterable[list[Item]]) -> list[Item]:
    """Each list's first item, then each one's second, and so on."""
    return [item for item in chain.from_iterable(zip_longest(*lists)) if item is not None]
