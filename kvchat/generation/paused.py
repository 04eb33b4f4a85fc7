"""The keys and values of replies that have lost their seats, so that they go on exactly as they would have."""

from weakref import WeakKeyDictionary

from kvchat.cache import snapshot
from kvchat.cache.checkpoints import SAVED
from kvchat.cache.manager import CacheManager
from kvchat.cache.sequence import Sequence, common_prefix

from .request import Request


class PausedReplies:
    def __init__(self, cache: CacheManager, seat_tokens: int) -> None:
        self._placements = cache.placements
        state_bytes = (SAVED + 1) * cache.states.row_bytes if cache.states else 0
        self._max_bytes = max(cache.seats.count // 4, 1) * (seat_tokens * cache.slot_bytes + state_bytes)
        self._snapshots: WeakKeyDictionary[Request, snapshot.Snapshot] = WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        return sum(saved.nbytes for saved in self._snapshots.values())

    def __contains__(self, request: Request) -> bool:
        return request in self._snapshots

    def has_room_for(self, sequence: Sequence) -> bool:
        return self.nbytes + snapshot.size_of(self._placements, sequence, len(sequence)) <= self._max_bytes

    def add(self, request: Request, sequence: Sequence) -> None:
        length = min(common_prefix(sequence.tokens, request.tokens), request.reusable_length)
        if length >= sequence.earliest_truncation:
            self._snapshots[request] = snapshot.take(self._placements, sequence, length)

    def pop(self, request: Request) -> snapshot.Snapshot | None:
        return self._snapshots.pop(request, None)
