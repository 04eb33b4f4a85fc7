"""examples/growing/kvchat_growing.py at commit 40673a5. Do not adapt it to later changes."""

from dataclasses import dataclass

import torch

from kvchat.plugin import PagedView, SlabStrategy, Span


@dataclass(eq=False)
class Growing(SlabStrategy):
    """One slab per sequence; attention reads only the part that is filled."""

    recent: int | None = None  # if set, a token sees only this many last positions

    @property
    def approximate(self) -> bool:
        return self.recent is not None

    def select(self, spans: list[Span], window: int | None) -> PagedView:
        # To attention, a slab is one long page.
        return PagedView(
            page_size=self.context,
            table=torch.tensor([[span.sequence.seat] for span in spans], dtype=torch.int32),
            lengths=torch.tensor([span.stop for span in spans], dtype=torch.int32),
            counts=[len(span.tokens) for span in spans],
            window=min(filter(None, (window, self.recent)), default=None),
        )
