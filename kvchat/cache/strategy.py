"""The interface of a cache strategy.

A strategy is a dataclass whose fields are its options. It says where tokens go (`reserve`,
`extents`, `share`, `release`) and what attention reads (`select`); it never computes, tokenizes or samples.
runner.py checks the callers' calls and turns them into passes.
"""

import copy
import weakref
from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass, fields
from types import MethodType
from typing import TYPE_CHECKING, Self, cast

from kvchat.backends.base import cache_shape
from kvchat.backends.cache import Cache
from kvchat.core.plan import View
from kvchat.core.wording import counted
from kvchat.models.llama import Model
from kvchat_weights.arrays import Array, as_tensor

from .runner import Rows, Runner
from .sequence import Sequence, Span, Usage

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class Strategy(ABC):
    name = ""  # the registry sets it to the entry point's
    # True says that no hook reads a span's token ids before committed(). A GPU then starts each step while the
    # token for it is still being drawn, without a call to step(). A subclass must say it again.
    places_by_position = False
    # True says that adopt() gives only what was computed under the sequence's `salt`. Otherwise it is not called once
    # a salt is in use. A subclass with an adopt() of its own must say it again.
    adopts_by_salt = True
    _runner_class = Runner

    def attach(self, model: Model, context: int, max_batch: int = 1, kv_dtype: str = "auto") -> Self:
        """A copy of this strategy with an empty cache for `max_batch` sequences of `context` tokens."""
        attached = copy.copy(self)
        attached._attach(model, context, max_batch, kv_dtype)  # noqa: SLF001 (a copy of self)
        return attached

    def _attach(self, model: Model, context: int, max_batch: int, kv_dtype: str) -> None:
        self.model = model
        self.context = context
        self.max_batch = max_batch
        self.kv_dtype = cache_shape(model.config, model.backend, kv_dtype).dtype
        # Without a cycle between the two, a cache is freed as soon as its strategy is dropped.
        self._runner = self._runner_class(weakref.proxy(self))
        self.cache: Cache = self._runner.allocate(self.set_up())

    def __str__(self) -> str:
        options = []
        for option in fields(self):
            value = getattr(self, option.name)
            if value != option.default:
                options.append(f"{option.name}={getattr(value, '__name__', value)}")
        return f"{self.name or type(self).__name__}:{','.join(options)}".rstrip(":")

    # What callers use.

    @property
    def sequences(self) -> list[Sequence]:
        """The open ones. While it places tokens, a strategy also sees those that an engine keeps idle."""
        return self._runner.sequences

    def open(self) -> Sequence:
        return self._runner.open()

    def prefill(self, sequences: abc.Sequence[Sequence], tokens: Rows) -> "Tensor":
        """Appends any number of tokens to each sequence. Returns [batch, vocab], for each last token."""
        return as_tensor(self._runner.prefill(sequences, tokens))

    def step(self, sequences: abc.Sequence[Sequence], tokens: Rows) -> "Tensor":
        """Appends k tokens to each sequence. Returns [batch, k, vocab]."""
        return as_tensor(self._runner.step(sequences, tokens))

    def truncate(self, sequence: Sequence, length: int) -> None:
        self._runner.truncate(sequence, length)

    def fork(self, sequence: Sequence) -> Sequence:
        return self._runner.fork(sequence)

    def close(self, sequence: Sequence) -> None:
        self._runner.close(sequence)

    def usage(self) -> Usage:
        return self._runner.usage()

    @property
    def max_text_tokens(self) -> int:
        """The longest that a sequence can be."""
        return self.context

    def require_room(self, length: int) -> None:
        """Raises if a sequence cannot have this many tokens."""
        self._runner.require_room(length)

    # What a strategy must define.

    @abstractmethod
    def set_up(self) -> int:
        """Creates the strategy's state from `model`, `context` and `max_batch`. Returns the slots that it needs."""

    @abstractmethod
    def extents(self, sequence: Sequence, start: int, stop: int) -> list[range]:
        """The slots of these positions, in order."""

    @abstractmethod
    def select(self, spans: list[Span], window: int | None) -> View:
        """What the spans' tokens see in layers that have this sliding window. Changes nothing."""

    @abstractmethod
    def release(self, sequence: Sequence, start: int, stop: int) -> None:
        """Gives up the sequence's last positions, after a truncation or a failed pass."""

    @abstractmethod
    def share(self, parent: Sequence, child: Sequence) -> None:
        """Gives a new sequence its parent's keys and values."""

    @abstractmethod
    def reserved_slots(self) -> int: ...

    # What a strategy may define.

    @property
    def joint_prefix(self) -> int:
        """How many first positions see one another both ways, and so are computed together."""
        return 0

    @property
    def approximate(self) -> bool:
        """Whether it attends differently from the model as trained."""
        return False

    @property
    def max_pass_tokens(self) -> int:
        """Longer prefills are cut into passes of this many tokens."""
        return self.model.backend.chunk

    def arrange(self, sequences: abc.Sequence[Sequence], decoding: bool) -> None:
        """Called before each prefill or step, with its batch."""

    def reserve(self, span: Span) -> None:
        """Makes the span's positions writable."""

    def adopt(self, sequence: Sequence, tokens: list[int]) -> int:
        """Gives the sequence as many of these next tokens as are already cached. Returns the count."""
        return 0

    @property
    def reuse_step(self) -> int:
        """A prompt reuses another's in steps of this many tokens, so that it cannot be guessed a token at a time."""
        return 16

    def kept_slots(self) -> int:
        """How many belong to no sequence, and are kept for adopt()."""
        return 0

    @property
    def max_kept_slots(self) -> int:
        """The most that those and the idle sequences may take together."""
        return self._runner.slots

    def drop_kept(self, slots: int) -> None:
        """Frees so many of kept_slots(), or all."""

    def pinned_tokens(self, protected: int) -> int:
        """How many first tokens its evictions spare, in a sequence with this `protected`."""
        return 0

    def committed(self, span: Span) -> None:
        """Called once a span is in the cache."""

    def forget(self) -> None:
        """Drops whatever is kept only for reuse. An override calls super().forget(), then drops its own."""
        self._runner.forget()

    def draw(self, width: int) -> list[str]:
        """Lines of plain text that show what is held and read."""
        return [f"sequence {each.seat}: {counted(len(each), 'token')}" for each in self.sequences]


def runner_of(strategy: Strategy) -> Runner:
    return strategy._runner  # noqa: SLF001 (kvchat's own way in, which is no part of the plugin interface)


_PLAIN_CALLS = (Strategy.prefill, Strategy.step)


def feed(call: abc.Callable[..., "Tensor"], sequences: abc.Sequence[Sequence], tokens: Rows) -> Array:
    """Calls a strategy's prefill or step. Unless a plugin overrides it, the logits are not made into a tensor."""
    if isinstance(call, MethodType) and call.__func__ in _PLAIN_CALLS:
        call = getattr(runner_of(cast(Strategy, call.__self__)), call.__name__)
    return call(sequences, tokens)


@dataclass(eq=False)
class SlabStrategy(Strategy):
    """Each sequence owns `context` consecutive slots. Only `select` is left to define.

    Slots without a token hold zeros: attention reads them behind a mask, and 0 x NaN is NaN.
    """

    def set_up(self) -> int:
        return self.max_batch * self.context

    def first_slot(self, sequence: Sequence) -> int:
        return sequence.seat * self.context

    def extents(self, sequence: Sequence, start: int, stop: int) -> list[range]:
        return [range(self.first_slot(sequence) + start, self.first_slot(sequence) + stop)]

    def release(self, sequence: Sequence, start: int, stop: int) -> None:
        self.cache.clear(self.first_slot(sequence) + start, self.first_slot(sequence) + stop)

    def share(self, parent: Sequence, child: Sequence) -> None:
        self.cache.copy(self.first_slot(parent), self.first_slot(child), len(parent))

    def reserved_slots(self) -> int:
        return len(self.sequences) * self.context

    @property
    def max_pass_tokens(self) -> int:
        """Keeps a pass's mask within 32 MB. It has a byte for each token and slot, and is copied a few times."""
        return min(self.model.backend.chunk, max((1 << 25) // self.context, 16))
