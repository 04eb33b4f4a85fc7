"""A cache whose heads differ in length. Each head of each layer has its own pages, all from one pool.

A sequence's rows are numbered head after head, from the oldest to the newest. The newest are alike in all heads, and
also appear as ordinary slots: those of a seat start at `seat * span`. Forks share pages until they write to them.
"""

import numpy as np

from kvchat.backends.cache import Cache, CacheGroup
from kvchat.core.errors import ModelError
from kvchat.core.plan import PagedView, RaggedView, View
from kvchat_weights.arrays import Array, Numpy, as_numpy

_PIECE = 1 << 13  # rows at a time, so that moving them needs little memory


def ranges(starts: Numpy | int, stops: Numpy) -> tuple[Numpy, Numpy]:
    """A range for each head, laid end to end: whose each number is, and the numbers."""
    counts = np.maximum(stops - starts, 0)
    heads = np.repeat(np.arange(len(counts)), counts)
    return heads, np.arange(len(heads)) + (starts + counts - counts.cumsum())[heads]


def pieces(count: int) -> list[slice]:
    return [slice(start, start + _PIECE) for start in range(0, count, _PIECE)]


class RaggedCache(Cache):
    def __init__(self, group: CacheGroup, pool: Cache, page_size: int, seats: int, span: int) -> None:
        super().__init__(group, seats * span)
        self.span = span
        self.heads = pool.group.slots_per_token  # of all layers
        self._pool = pool
        self._page_size = page_size
        self._holders = np.zeros(pool.slots // page_size, dtype=np.int32)  # for each page
        self._top = 0  # no page from here on is in use
        # By seat and head.
        self._tables = [np.zeros((self.heads, 0), dtype=np.int32) for _ in range(seats)]
        self.lengths = np.zeros((seats, self.heads), dtype=np.int32)
        self.surplus = np.zeros((seats, self.heads), dtype=np.int32)  # the rows before the seat's first slot

    # Pages.

    def _pages_for(self, rows: Numpy) -> Numpy:
        return -(-rows // self._page_size)

    def _new_pages(self, count: int) -> Numpy:
        """The lowest free ones, so that little memory is ever touched."""
        pages = np.flatnonzero(self._holders[: self._top + count] == 0)[:count]
        assert len(pages) == count, "the pool is sized for every sequence at its longest"
        self._holders[pages] = 1
        self._top = max(self._top, int(pages.max(initial=-1)) + 1)
        return pages

    def _move(self, targets: Numpy, sources: Numpy) -> None:
        for piece in pieces(len(targets)):
            self._pool.move(0, targets[piece], sources[None, piece])

    def _copy_pages(self, targets: Numpy, sources: Numpy) -> None:
        within = np.arange(self._page_size)
        self._move(*((pages[:, None] * self._page_size + within).ravel() for pages in (targets, sources)))

    def _slots(self, seat: int, heads: Numpy, rows: Numpy) -> Numpy:
        """In the pool."""
        columns, within = np.divmod(rows, self._page_size)
        slots: Numpy = self._tables[seat][heads, columns].astype(np.int64) * self._page_size + within
        return slots

    def _writable(self, seat: int, heads: Numpy, rows: Numpy) -> Numpy:
        """As _slots(), after copying those of their pages that others hold too."""
        table = self._tables[seat]
        entries = heads * table.shape[1] + rows // self._page_size
        shared = entries[self._holders[table.take(entries)] > 1]
        if len(shared):
            shared = np.unique(shared)
            old = table.take(shared)
            new = self._new_pages(len(old))
            self._copy_pages(new, old)
            self._holders[old] -= 1
            table.put(shared, new)
        return self._slots(seat, heads, rows)

    def pack(self) -> None:
        """Moves the last pages into the gaps, and gives back the memory that they took."""
        used = int(np.count_nonzero(self._holders[: self._top]))
        gaps = np.flatnonzero(self._holders[:used] == 0)
        last = used + np.flatnonzero(self._holders[used : self._top])
        self._copy_pages(gaps, last)
        self._holders[gaps] = self._holders[last]
        self._holders[last] = 0
        numbers = np.arange(self._top, dtype=np.int32)
        numbers[last] = gaps
        self._tables = [numbers.take(table, mode="clip") for table in self._tables]
        self._top = used
        self._pool.give_back(used * self._page_size)

    # Sequences.

    def resize(self, seat: int, lengths: Numpy) -> None:
        """Takes or frees pages. The rows that it adds are writable."""
        before = self.lengths[seat]
        had = self._pages_for(before)
        needs = self._pages_for(lengths)
        if (lacking := needs.max() - self._tables[seat].shape[1]) > 0:
            self._tables[seat] = np.pad(self._tables[seat], ((0, 0), (0, lacking + needs.max() // 4)))
        table = self._tables[seat]
        if (needs < had).any():
            self._holders[table[ranges(needs, had)]] -= 1
        added = ranges(had, needs)
        table[added] = self._new_pages(len(added[0]))
        growing = np.flatnonzero(lengths > before)
        self._writable(seat, growing, before[growing])
        self.lengths[seat] = lengths

    def share(self, parent: int, child: int, lengths: Numpy) -> None:
        """The child's rows give way to the parent's first ones."""
        self.resize(child, np.zeros_like(lengths))
        self._tables[child] = self._tables[parent].copy()
        self._holders[self._tables[child][ranges(0, self._pages_for(lengths))]] += 1
        self.lengths[child] = lengths

    def keep(self, seat: int, stays: Numpy) -> None:
        """`stays` has a flag for each row. Those that stay close up, and nothing is rounded."""
        heads, sources = (each[stays] for each in ranges(0, self.lengths[seat]))
        lengths = np.bincount(heads, minlength=self.heads)
        _, targets = ranges(0, lengths)
        heads, sources, targets = (each[sources != targets] for each in (heads, sources, targets))
        self._move(self._writable(seat, heads, targets), self._slots(seat, heads, sources))
        self.resize(seat, lengths)

    def take_rows(self, seat: int, heads: Numpy, rows: Numpy) -> Numpy:
        """[*rows.shape, key and value, head_dim]"""
        content = as_numpy(self._pool.take(self._slots(seat, heads, rows).ravel()))
        return content.reshape(*rows.shape, 2, self.group.head_dim)

    def put_rows(self, seat: int, heads: Numpy, rows: Numpy, content: Numpy) -> None:
        slots = self._writable(seat, heads, rows).ravel()
        self._pool.put(slots, content.reshape(-1, 1, 2, 1, self.group.head_dim))

    def in_use(self, lengths: dict[int, Numpy]) -> tuple[int, int]:
        """The rows that these seats' pages have room for, and those that they hold. What they share counts once."""
        filled = np.zeros(self._top, dtype=np.int64)
        for seat, own in lengths.items():
            heads, columns = ranges(0, self._pages_for(own))
            rows = np.minimum(own[heads] - columns * self._page_size, self._page_size)
            np.maximum.at(filled, self._tables[seat][heads, columns], rows)
        return int(np.count_nonzero(filled)) * self._page_size, int(filled.sum())

    # As ordinary slots.

    @property
    def storage(self) -> Cache:
        return self._pool

    def locate(self, slots: list[int]) -> Numpy:
        seats, places = np.divmod(slots, self.span)
        located = np.empty((self.heads, len(slots)), dtype=np.int64)
        every_head = np.arange(self.heads)[:, None]
        for seat in set(seats.tolist()):
            is_own = seats == seat
            located[:, is_own] = self._slots(seat, every_head, self.surplus[seat, :, None] + places[is_own])
        return located.reshape(len(self.group.layers), self.group.kv_heads, -1)

    def locate_view(self, view: View) -> RaggedView:
        if not isinstance(view, PagedView) or view.page_size != self.span:
            raise ModelError("A strategy that evicts by a score must return its own PagedView, with any window.")
        seats, stops = view.first_pages()
        lengths = np.ascontiguousarray(self.surplus[seats].T + stops, dtype=np.int32)
        table = np.zeros((self.heads, len(seats), int(self._pages_for(lengths.max()))), dtype=np.int32)
        for column, seat in enumerate(seats):
            own = self._tables[seat][:, : table.shape[2]]
            table[:, column, : own.shape[1]] = own
        by_layer = (len(self.group.layers), self.group.kv_heads, len(seats))
        return RaggedView(
            self._page_size, table.reshape(*by_layer, -1), lengths.reshape(by_layer), view.counts, view.window
        )

    def _rows_at(self, start: int, stop: int, layers: slice = slice(None)) -> tuple[int, Numpy, Numpy]:
        """The seat, and the heads and rows of these slots, as [slots, layers, heads]."""
        seat, first = divmod(start, self.span)
        heads = np.arange(self.heads).reshape(-1, self.group.kv_heads)[layers]
        rows = self.surplus[seat, heads] + np.arange(first, first + stop - start)[:, None, None]
        if (rows >= self.lengths[seat, heads]).any():
            raise IndexError(f"some of the slots {start} to {stop} hold no token")
        return seat, heads, rows

    def fetch(self, start: int, stop: int, layers: slice = slice(None)) -> Numpy:
        return np.ascontiguousarray(self.take_rows(*self._rows_at(start, stop, layers)).swapaxes(2, 3))

    def write(self, start: int, content: Array) -> None:
        self.put_rows(*self._rows_at(start, start + len(content)), as_numpy(content).swapaxes(2, 3))

    def clear(self, start: int, stop: int) -> None:
        self.write(start, np.zeros_like(self.fetch(start, stop)))

    def move(self, layer: int, targets: Numpy, sources: Numpy) -> None:
        seat = int(targets[0]) // self.span
        heads = layer * self.group.kv_heads + np.arange(self.group.kv_heads)[:, None]
        first = self.surplus[seat, heads] - seat * self.span
        to = self._writable(seat, heads, first + targets)
        self._pool.move(0, to.ravel(), self._slots(seat, heads, first + sources).reshape(1, -1))
