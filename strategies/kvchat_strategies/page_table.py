"""One sequence's pages."""

from dataclasses import dataclass, field


@dataclass
class PageTable:
    """It is indexed from the start of the text, even after its first pages have been freed."""

    first: int = 0  # the index of pages[0]
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of each full page, freed ones included
    checkpoint: range = range(0)  # the indices of freed pages that are still kept for this text
    just_published: set[int] = field(default_factory=set)  # the indices of those that its latest pass published

    @property
    def stop(self) -> int:
        return self.first + len(self.pages)

    def __getitem__(self, index: int) -> int:
        assert index >= self.first, "that page has been freed"
        return self.pages[index - self.first]

    def __setitem__(self, index: int, page: int) -> None:
        self.pages[index - self.first] = page

    def copy(self) -> "PageTable":
        return PageTable(self.first, list(self.pages), list(self.digests))

    def pop_before(self, index: int) -> list[int]:
        popped = self.pages[: index - self.first]
        del self.pages[: len(popped)]
        self.first = index
        return popped
