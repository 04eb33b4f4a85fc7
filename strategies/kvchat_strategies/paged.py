"""A cache in pages, taken on demand. A sequence is a table of page numbers and a length.

Lengths are always an int32 vector with one entry per sequence. Its size is the batch's, which has
nothing to do with the number of pages in the pool.

Pages are shared in two ways. A fork holds its parent's pages, and whoever writes to a shared page
first gets a copy. And each full page is published under a digest of the salt and all tokens up to its
end, so that any later prompt with the same beginning adopts it instead of computing it.
"""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kvchat.plugin import PagedView, Sequence, Span, Strategy, UsageError, require_at_least

from .page_pool import PagePool

__all__ = ["Paged"]

KEPT_CONTEXTS = 4


@dataclass(eq=False)
class Paged(Strategy):
    """Pages on demand, shared between forks and between prompts that begin alike."""

    name = "paged"
    places_by_position = True
    adopts_by_salt = True
    page_size: int | None = None  # None: what the back end likes
    max_kept: int | None = None  # the most tokens kept only for reuse. None: four contexts

    def __post_init__(self) -> None:
        require_at_least("page_size", self.page_size, 1)

    def set_up(self) -> int:
        if self.page_size and self.page_size > max(self.context, 256):
            raise UsageError(f"page_size={self.page_size} exceeds the context of {self.context}. Lower it.")
        if self.max_kept is not None and self.max_kept < self.context:
            raise UsageError(f"max_kept={self.max_kept} cannot hold one context of {self.context} tokens. Raise it.")
        self.size = self.page_size or self.model.backend.page_size(self.kv_dtype)
        # Enough for every sequence to fill its context alone, so a page can always be found.
        pages = self.max_batch * self._pages_for(self.context)
        max_kept = self._pages_for(self.max_kept) if self.max_kept else KEPT_CONTEXTS * self._pages_for(self.context)
        self.pool = PagePool(pages, min(max_kept, pages))
        self.tables: list[list[int]] = [[] for _ in range(self.max_batch)]
        self.digests: list[list[bytes]] = [[] for _ in range(self.max_batch)]  # of each full page
        return pages * self.size

    def _pages_for(self, length: int) -> int:
        return -(-length // self.size)

    def extents(self, sequence: Sequence, start: int, stop: int) -> list[range]:
        table = self.tables[sequence.seat]
        runs = []
        for index in range(start // self.size, self._pages_for(stop)):
            shift = (table[index] - index) * self.size
            runs.append(range(max(start, index * self.size) + shift, min(stop, (index + 1) * self.size) + shift))
        return runs

    def reserve(self, span: Span) -> None:
        table = self.tables[span.sequence.seat]
        if span.start % self.size:
            self._make_last_page_writable(table, filled=span.start % self.size)
        while len(table) < self._pages_for(span.stop):
            table.append(self._blank_page())

    def _make_last_page_writable(self, table: list[int], filled: int) -> None:
        page = table[-1]
        # A page that was full before a truncation may be wanted again as it was.
        worth_keeping = self.pool.is_published(page) and not self.pool.is_full
        if self.pool.holders[page] > 1 or worth_keeping:
            table[-1] = self._blank_page()
            self.cache.copy(page * self.size, table[-1] * self.size, filled)
            self.pool.drop(page)
        else:
            self.pool.unpublish(page)

    def _blank_page(self) -> int:
        page = self.pool.take()
        self.cache.clear(page * self.size, (page + 1) * self.size)  # a kernel may read past the length
        return page

    def select(self, spans: list[Span], window: int | None) -> PagedView:
        tables = [self.tables[span.sequence.seat] for span in spans]
        padded = np.zeros((len(spans), max(map(len, tables))), dtype=np.int32)
        for row, table in zip(padded, tables):
            row[: len(table)] = table
        lengths = np.array([span.stop for span in spans], dtype=np.int32)
        return PagedView(self.size, padded, lengths, [len(span.tokens) for span in spans], window)

    def release(self, sequence: Sequence, start: int, stop: int) -> None:
        table = self.tables[sequence.seat]
        while len(table) > self._pages_for(start):
            self.pool.drop(table.pop())  # last page first, so that beginnings are evicted last
        del self.digests[sequence.seat][start // self.size :]

    def share(self, parent: Sequence, child: Sequence) -> None:
        self.tables[child.seat] = list(self.tables[parent.seat])
        self.digests[child.seat] = list(self.digests[parent.seat])
        for page in self.tables[child.seat]:
            self.pool.hold(page)

    def reserved_slots(self) -> int:
        return len(self._holders()) * self.size

    def _holders(self) -> Counter[int]:
        """For reports, which leave out idle sequences. The pool counts those too."""
        return Counter(page for sequence in self.sequences for page in self.tables[sequence.seat])

    # Sharing by content.

    @property
    def reuse_step(self) -> int:
        return self.size

    def kept_slots(self) -> int:
        return len(self.pool.kept) * self.size

    @property
    def max_kept_slots(self) -> int:
        return self.pool.max_kept * self.size

    def drop_kept(self, slots: int) -> None:
        self.pool.drop_kept(self._pages_for(slots))

    def _next_digests(self, sequence: Sequence, more: list[int]) -> Iterator[tuple[int, bytes]]:
        """For each page that the sequence and `more` fill, and that has no digest yet."""
        known = self.digests[sequence.seat]
        first = len(known)
        digest = known[-1] if known else hashlib.sha256(f"salt {sequence.salt!a}".encode()).digest()
        tokens = sequence.tokens[first * self.size :] + more
        for index in range(len(tokens) // self.size):
            page = array("q", tokens[index * self.size : (index + 1) * self.size])
            digest = hashlib.sha256(digest + page.tobytes()).digest()
            yield first + index, digest

    def committed(self, span: Span) -> None:
        for index, digest in self._next_digests(span.sequence, []):
            self.digests[span.sequence.seat].append(digest)
            # Rows of one pass may have computed the same page. One copy is enough.
            if not self._take_published(span.sequence, index, digest):
                self.pool.publish(self.tables[span.sequence.seat][index], digest)

    def adopt(self, sequence: Sequence, tokens: list[int]) -> int:
        length = len(sequence)
        for index, digest in self._next_digests(sequence, tokens):
            if not self._take_published(sequence, index, digest):
                break
            self.digests[sequence.seat].append(digest)
            length = (index + 1) * self.size
        return length - len(sequence)

    def _take_published(self, sequence: Sequence, index: int, digest: bytes) -> bool:
        """Puts the page with this digest, if there is one, in place of the sequence's own."""
        table = self.tables[sequence.seat]
        page = self.pool.by_digest.get(digest)
        if page is None:
            return False
        # A NaN spreads to the earlier tokens of its pass, so even a harmless beginning may be spoilt.
        if not self.cache.is_finite(page * self.size, (page + 1) * self.size):
            self.pool.unpublish(page)
            return False
        self.pool.hold(page)
        if index < len(table):
            self.pool.drop(table[index])
        table[index : index + 1] = [page]
        return True

    def forget(self) -> None:
        super().forget()
        for page in list(self.pool.by_digest.values()):
            self.pool.unpublish(page)

    def draw(self, width: int) -> list[str]:
        holders = self._holders()
        kept = len(self.pool.kept) + len(self.pool.holders) - len(holders)
        lines = [f"{self.size} slots a page; {len(holders)} held, {kept} kept for reuse.  [pages] xN: N holders"]
        for sequence in self.sequences:
            runs: list[list[int]] = []  # consecutive pages with as many holders
            for page in self.tables[sequence.seat]:
                if runs and runs[-1][-1] == page - 1 and holders[page - 1] == holders[page]:
                    runs[-1].append(page)
                else:
                    runs.append([page])
            table = " ".join(_draw_run(run, holders[run[0]]) for run in runs)
            if len(table) > width - 28:
                table = table[: width - 29] + "…"
            lines.append(f"table {sequence.seat:<2} reads {len(sequence):>5}  {table}")
        return lines


def _draw_run(pages: list[int], holders: int) -> str:
    numbers = f"{pages[0]}-{pages[-1]}" if len(pages) > 1 else pages[0]
    return f"[{numbers}]x{holders}" if holders > 1 else f"[{numbers}]"
