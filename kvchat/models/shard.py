"""Which part of a model one rank holds. A single process holds all of it."""

from dataclasses import dataclass, replace
from functools import cached_property

from kvchat.core.errors import UsageError
from kvchat.core.formats import RUN
from kvchat_weights import Config
from kvchat_weights.config import AttentionSpec, DenseSpec, LayerSpec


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
    """A part of every layer, and of the vocabulary."""

    whole: Config
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        heads = min(mixer.heads for mixer in self.whole.attention_layers.values())
        if self.ranks > heads:
            raise UsageError(
                f"The model has {heads} attention heads, too few for {self.ranks} ranks. "
                "Start fewer, or use --parallel sequence."
            )

    @cached_property
    def layers(self) -> list["LayerShard"]:
        return [LayerShard(layer, self.rank, self.ranks) for layer in self.whole.layers]

    @property
    def vocab(self) -> range:
        return part(self.whole.vocab_size, self.ranks, self.rank)

    @property
    def config(self) -> Config:
        """The config of a model that has just this rank's weights."""
        if self.ranks == 1:
            return self.whole
        return replace(self.whole, layers=tuple(layer.spec for layer in self.layers), vocab_size=len(self.vocab))


@dataclass(frozen=True)
class LayerShard:
    """Whole KV heads with their query heads, and the same fraction of the feed-forward columns.

    With more ranks than KV heads, several ranks hold the same one and divide its query heads.
    """

    whole: LayerSpec
    rank: int
    ranks: int

    @property
    def attention(self) -> AttentionSpec:
        assert self.whole.attention, "a recurrent layer has no heads to divide"
        return self.whole.attention

    @property
    def _queries_per_key(self) -> int:
        return self.attention.heads // self.attention.kv_heads

    @cached_property
    def heads(self) -> range:
        kv_heads = self.attention.kv_heads
        if self.ranks <= kv_heads:
            return scaled(part(kv_heads, self.ranks, self.rank), self._queries_per_key)
        kv_head = next(each for each in range(kv_heads) if self.rank in part(self.ranks, kv_heads, each))
        holders = part(self.ranks, kv_heads, kv_head)
        own = part(self._queries_per_key, len(holders), self.rank - holders.start)
        first = kv_head * self._queries_per_key
        return range(first + own.start, first + own.stop)

    @property
    def kv_heads(self) -> range:
        return range(self.heads.start // self._queries_per_key, (self.heads.stop - 1) // self._queries_per_key + 1)

    @property
    def is_first_with_its_kv_heads(self) -> bool:
        return self.heads.start % self._queries_per_key == 0

    @property
    def inner(self) -> range:
        """Its feed-forward columns. They are cut between runs, unless there are too few for that."""
        size = self.whole.mlp.size
        if self.ranks == 1:
            return range(size)
        heads = self.attention.heads
        unit = RUN if size >= RUN * heads else 1
        start, stop = (size * head // heads // unit * unit for head in (self.heads.start, self.heads.stop))
        return range(start, size if self.heads.stop == heads else stop)

    @property
    def spec(self) -> LayerSpec:
        """Of a layer that has just this rank's weights."""
        mixer = replace(self.attention, heads=len(self.heads), kv_heads=len(self.kv_heads))
        return replace(self.whole, mixer=mixer, mlp=DenseSpec(len(self.inner), self.whole.mlp.activation))

    def attention_inputs(self, quantized: bool) -> "Columns":
        mixer = self.attention
        return Columns(scaled(self.heads, mixer.head_dim), mixer.heads * mixer.head_dim, RUN if quantized else 1)

    def down_inputs(self, quantized: bool) -> "Columns":
        return Columns(self.inner, self.whole.mlp.size, RUN if quantized else 1)


@dataclass(frozen=True)
class Columns:
    """A rank's inputs to a product.

    Quantised weights can only be cut between runs, so a rank may hold more columns than its own. It feeds those zeros.
    """

    own: range
    total: int
    unit: int  # the columns can be cut only at its multiples

    @property
    def held(self) -> range:
        start = self.own.start - self.own.start % self.unit
        stop = self.own.stop + -self.own.stop % self.unit
        return range(start, min(stop, self.total))

    @property
    def padding(self) -> tuple[int, int]:
        """The zeros to put before and after the activations."""
        return self.own.start - self.held.start, self.held.stop - self.own.stop


def why_unsplittable(config: Config) -> str | None:
    """What kind of model it is, if that cannot be split over ranks."""
    if config.has_experts:
        return "A mixture of experts"
    if config.recurrent_layers:
        return "A model with recurrent layers"
    if config.layer_input_size or len(config.attention_layers) < len(config.layers):
        return "A model with per-layer inputs or shared keys and values"
    return None


def cache_parts(shard: Shard, parallel: str | None, ranks: int) -> float:
    """How many times larger the whole cache is than this rank's part, at least."""
    if parallel != "tensor":
        return ranks
    return min(layer.attention.kv_heads / len(layer.kv_heads) for layer in shard.layers)
