"""Which pages are free, held or kept. Knows nothing of what they contain."""

import heapq
from collections import Counter, OrderedDict


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.max_kept = 0
        self.holders: Counter[int] = Counter()
        self.kept: OrderedDict[int, None] = OrderedDict()  # published, but held by nobody; oldest first
        self.by_digest: dict[bytes, int] = {}
        self.vetted: set[int] = set()  # published ones that the user of the pool has checked
        self._digests: dict[int, bytes] = {}
        self._freed: list[int] = []  # a heap; taken before untouched pages, which cost no memory yet
        self._untouched = iter(range(size))

    @property
    def is_full(self) -> bool:
        return len(self.holders) == self.size

    def is_published(self, page: int) -> bool:
        return page in self._digests

    def take(self) -> int:
        """A kept page goes only when there is no other."""
        page = heapq.heappop(self._freed) if self._freed else next(self._untouched, None)
        if page is None:
            self.drop_kept(1)
            page = heapq.heappop(self._freed)
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        self.holders[page] += 1
        self.kept.pop(page, None)

    def drop(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        if self.is_published(page):
            self.kept[page] = None
            self.drop_kept(len(self.kept) - self.max_kept)
        else:
            heapq.heappush(self._freed, page)

    def drop_kept(self, count: int) -> None:
        """The oldest first."""
        for _ in range(min(count, len(self.kept))):
            self.unpublish(next(iter(self.kept)))

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self.by_digest and not self.is_published(page):
            self.by_digest[digest] = page
            self._digests[page] = digest

    def unpublish(self, page: int) -> None:
        self.vetted.discard(page)
        if self.is_published(page):
            del self.by_digest[self._digests.pop(page)]
        if page in self.kept:
            del self.kept[page]
            heapq.heappush(self._freed, page)
