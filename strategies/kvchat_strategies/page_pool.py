"""Which pages are free, held or kept. Knows nothing of what they contain."""

import heapq
from collections import Counter, OrderedDict


class PagePool:
    def __init__(self, size: int, most_kept: int) -> None:
        self.holders: Counter[int] = Counter()
        self.kept: OrderedDict[int, None] = OrderedDict()  # published, but held by nobody; oldest first
        self.published: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._freed: list[int] = []  # a heap; taken before untouched pages, which cost no memory yet
        self._untouched = iter(range(size))
        self._most_kept = most_kept

    def take(self) -> int:
        page = heapq.heappop(self._freed) if self._freed else next(self._untouched, None)
        if page is None:
            self.unpublish(next(iter(self.kept)))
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
        if page not in self._digests:
            heapq.heappush(self._freed, page)
            return
        self.kept[page] = None
        if len(self.kept) > self._most_kept:
            self.unpublish(next(iter(self.kept)))

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self.published and page not in self._digests:
            self.published[digest], self._digests[page] = page, digest

    def unpublish(self, page: int) -> None:
        if page in self._digests:
            del self.published[self._digests.pop(page)]
        if page in self.kept:
            del self.kept[page]
            heapq.heappush(self._freed, page)
