"""A strategy that passes under commit 567f409. Do not adapt it to later changes."""

from dataclasses import dataclass

import torch

from kvchat.plugin import PagedView, Strategy


@dataclass(eq=False)
class Backwards(Strategy):
    """Takes the last slab that no sequence has, and finds that out from `sequences`."""

    def set_up(self):
        self.slabs = {}
        return self.max_batch * self.context

    def reserve(self, span):
        self._place(span.sequence)

    def _place(self, sequence):
        self.slabs = {each: self.slabs[each] for each in self.sequences if each in self.slabs}
        if sequence not in self.slabs:
            self.slabs[sequence] = max(set(range(self.max_batch)) - set(self.slabs.values()))

    def extents(self, sequence, start, stop):
        first = self.slabs.get(sequence, 0) * self.context
        return [range(first + start, first + stop)]

    def select(self, spans, window):
        table = torch.tensor([[self.slabs[span.sequence]] for span in spans], dtype=torch.int32)
        lengths = torch.tensor([span.stop for span in spans], dtype=torch.int32)
        return PagedView(self.context, table, lengths, [len(span.tokens) for span in spans], window)

    def release(self, sequence, start, stop):
        (run,) = self.extents(sequence, start, stop)
        self.cache.clear(run.start, run.stop)

    def share(self, parent, child):
        self._place(child)
        self.cache.copy(self.extents(parent, 0, 1)[0].start, self.extents(child, 0, 1)[0].start, len(parent))

    def reserved_slots(self):
        return len(self.sequences) * self.context
