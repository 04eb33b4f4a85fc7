"""The keys and values of replies that have lost their seats, so that they go on exactly as they would have."""

from weakref import WeakKeyDictionary

from kvchat.cache import snapshot
from kvchat.cache.sequence import Sequence, common_prefix
from kvchat.cache.strategy import Strategy

from .request import Request


class PausedReplies:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._snapshots: WeakKeyDictionary[Request, snapshot.Snapshot] = WeakKeyDictionary()

    @property
    def slots(self) -> int:
        return sum(len(saved.kv) for saved in self._snapshots.values())

    def has_room_for(self, sequence: Sequence) -> bool:
        """The copies take at most a quarter of the cache's size, or one context."""
        contexts = max(self._strategy.max_batch // 4, 1)
        return self.slots + sequence.held <= contexts * self._strategy.context

    def add(self, request: Request, sequence: Sequence) -> None:
        length = min(common_prefix(sequence.tokens, request.tokens), request.reusable_length)
        if length >= sequence.earliest_truncation:
            self._snapshots[request] = snapshot.take(self._strategy, sequence, length)

    def pop(self, request: Request) -> snapshot.Snapshot | None:
        return self._snapshots.pop(request, None)
