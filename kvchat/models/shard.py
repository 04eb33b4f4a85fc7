"""Which part of a model one rank holds. A single process holds all of it."""

from dataclasses import dataclass, replace

from kvchat.core.errors import UsageError
from kvchat.core.formats import RUN
from kvchat_weights import Config


def part(total: int, parts: int, index: int) -> range:
    """One of `parts` nearly equal ranges that cover `total`. The first ones are the larger."""
    size, extra = divmod(total, parts)
    return range(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))


def scaled(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


@dataclass(frozen=True)
class Shard:
    """Whole KV heads with their query heads, and the same fraction of the feed-forward columns.

    With more ranks than KV heads, several ranks hold the same one and divide its query heads.
    """

    whole: Config
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        if self.ranks > self.whole.heads:
            raise UsageError(
                f"The model has {self.whole.heads} attention heads, too few for {self.ranks} ranks. "
                "Start fewer, or use --parallel sequence."
            )

    @property
    def _group(self) -> int:
        return self.whole.heads // self.whole.kv_heads

    @property
    def heads(self) -> range:
        kv_heads = self.whole.kv_heads
        if self.ranks <= kv_heads:
            return scaled(part(kv_heads, self.ranks, self.rank), self._group)
        kv_head = next(each for each in range(kv_heads) if self.rank in part(self.ranks, kv_heads, each))
        holders = part(self.ranks, kv_heads, kv_head)
        own = part(self._group, len(holders), self.rank - holders.start)
        return range(kv_head * self._group + own.start, kv_head * self._group + own.stop)

    @property
    def kv_heads(self) -> range:
        return range(self.heads.start // self._group, (self.heads.stop - 1) // self._group + 1)

    @property
    def is_first_with_its_kv_heads(self) -> bool:
        return self.heads.start % self._group == 0

    @property
    def inner(self) -> range:
        """Its feed-forward columns. They are cut between runs, unless there are too few for that."""
        size = self.whole.intermediate_size
        heads = self.whole.heads
        unit = RUN if size >= RUN * heads else 1
        start, stop = (size * head // heads // unit * unit for head in (self.heads.start, self.heads.stop))
        return range(start, size if self.heads.stop == heads else stop)

    @property
    def vocab(self) -> range:
        return part(self.whole.vocab_size, self.ranks, self.rank)

    @property
    def config(self) -> Config:
        """The config of a model that has just this rank's weights."""
        return replace(
            self.whole,
            heads=len(self.heads),
            kv_heads=len(self.kv_heads),
            intermediate_size=len(self.inner),
            vocab_size=len(self.vocab),
        )

    def attention_inputs(self, quantized: bool) -> "Columns":
        dim = self.whole.head_dim
        return Columns(scaled(self.heads, dim), self.whole.heads * dim, RUN if quantized else 1)

    def down_inputs(self, quantized: bool) -> "Columns":
        return Columns(self.inner, self.whole.intermediate_size, RUN if quantized else 1)


@dataclass(frozen=True)
class Columns:
    """A rank's inputs to a product.

    Quantised weights can only be cut between runs, so a rank may hold more columns than its own. It feeds those zeros.
    """

    own: range
    total: int
    group: int

    @property
    def held(self) -> range:
        start = self.own.start - self.own.start % self.group
        stop = self.own.stop + -self.own.stop % self.group
        return range(start, min(stop, self.total))

    @property
    def padding(self) -> tuple[int, int]:
        """The zeros to put before and after the activations."""
        return self.own.start - self.held.start, self.held.stop - self.own.stop


def cache_parts(shard: Shard, parallel: str | None, ranks: int) -> float:
    """How many times larger the whole cache is than this rank's part."""
    return ranks if parallel == "sequence" else shard.whole.kv_heads / len(shard.kv_heads)
