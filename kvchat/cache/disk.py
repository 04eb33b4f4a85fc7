"""The prefix cache on disk: a reply's sequence takes the blocks that are there, and leaves those that it computes.

Under a strategy that compresses, it takes and leaves one snapshot in their place. With recurrent layers,
blocks are of use only up to a state. That is a snapshot too, with just the rows after the last whole block.
"""

import inspect
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import takewhile
from weakref import WeakKeyDictionary

import numpy as np

from kvchat.core.budgets import kv_budget
from kvchat.models.identity import name_of
from kvchat.system.block_store import BlockStore, Content, Name, wait_for_writes
from kvchat_weights import Checkpoint

from . import snapshot
from .blocks import BLOCK, OVERHEAD, Block, Chain, Compressed, Filled, fill, snapshot_in
from .marks import WORTH_A_GUESS
from .placement import Placement
from .reuse import Claim
from .sequence import Sequence, Span
from .snapshot import LayerRows, Snapshot
from .snapshot_file import conditions_of

MIN_TOKENS = 512  # a shorter text is soon computed
_BUILT_IN = ""  # the author of what kvchat's own strategies compute


@dataclass
class _Prompt:
    chain: Chain
    used_at: int
    # Counts of its first blocks.
    to_write: int
    read: int = 0  # these count as used too
    kept: int = 0  # these have been written, or marked as used
    has_damage: bool = False
    # By length, ascending: the points at which it will be compressed, and that have not been looked for yet.
    unread: dict[int, Block] = field(default_factory=dict)
    to_keep: dict[int, Block] = field(default_factory=dict)  # at most one of them
    # With recurrent layers.
    lasting: int = 0
    state_at: int | None = None  # the length of its furthest state on disk. None before that has been looked for


class DiskCache:
    def __init__(self, placements: list[Placement], checkpoint: Checkpoint, writes: bool) -> None:
        self._placements = placements
        self._checkpoint = checkpoint
        self._writes = writes
        self._author = _author_of(placements[0])
        self._store = BlockStore(kv_budget())
        self._prompts: WeakKeyDictionary[Sequence, _Prompt] = WeakKeyDictionary()
        wait_for_writes()  # an earlier engine's

    def serving(self, placements: list[Placement]) -> "DiskCache":
        return DiskCache(placements, self._checkpoint, self._writes)

    @cached_property
    def _conditions(self) -> dict[str, str]:
        return conditions_of(self._checkpoint, self._placements[0], name_of(self._checkpoint.tensors))

    def follow(self, sequence: Sequence, claim: Claim) -> None:
        """Called when a reply gets its sequence."""
        self._prompts.pop(sequence, None)
        tokens = claim.tokens[: claim.prompt_length]
        if len(tokens) < MIN_TOKENS:
            return
        prompt = _Prompt(Chain(ascii((self._conditions, claim.salt)), tokens), time.time_ns(), 0, lasting=claim.lasting)
        self._prompts[sequence] = prompt
        prompt.unread = self._compressions(sequence, prompt.chain)
        lasting = [point for point in prompt.unread if MIN_TOKENS <= point <= claim.lasting]
        if lasting:
            point = max((point for point in lasting if point in sequence.file_ends), default=lasting[-1])
            prompt.to_keep = {point: prompt.unread[point]}
        elif claim.lasting >= MIN_TOKENS:
            block_bytes = BLOCK * sum(placement.cache_group.slot_bytes for placement in self._placements) + OVERHEAD
            prompt.to_write = min(claim.lasting // BLOCK, int(self._store.limit() // block_bytes))

    def _compressions(self, sequence: Sequence, chain: Chain) -> dict[int, Block]:
        """An eviction waits for the next token, so there is none at the prompt's end."""
        strategy = self._placements[0]
        points = list(takewhile(len(chain.tokens).__gt__, strategy.shareable_points(sequence)))
        options = [(option.name, getattr(strategy, option.name)) for option in fields(strategy)]
        method = (strategy.name, options, self._author, sequence.protected)
        return {point: chain.compressed(point, ascii((method, points[: at + 1]))) for at, point in enumerate(points)}

    def _find(self, prompt: _Prompt, place: int) -> Block | None:
        return self._first_stored(partial(prompt.chain.block, place))

    def _first_stored(self, block_by: Callable[[str], Block]) -> Block | None:
        blocks = map(block_by, dict.fromkeys((_BUILT_IN, self._author)))
        return next((block for block in blocks if self._store.has(block.name)), None)

    def _is_exact(self, sequence: Sequence, tokens: list[int]) -> bool:
        """Whether it would be, with these tokens."""
        return all(placement.is_exact(replace(sequence, tokens=tokens)) for placement in self._placements)

    # Reading.

    def compressed(self, sequence: Sequence) -> Snapshot | None:
        """The longest stored one, if the sequence has not come as far."""
        prompt = self._prompts.get(sequence)
        while prompt and prompt.unread:
            point, block = prompt.unread.popitem()
            is_there = self._store.has(block.name)
            if is_there and self._writes:
                self._store.keep([block.name], {}, prompt.used_at)
            if point <= sequence.earliest_truncation:
                prompt.unread.clear()
            elif is_there and (archive := self._unsealed(prompt, block)):
                prompt.unread.clear()
                return snapshot_in(archive)
        return None

    def following(self, sequence: Sequence) -> Iterator[Snapshot]:
        """The stored blocks that go on from the sequence's end. The caller appends each before it takes the next."""
        prompt = self._prompts.get(sequence)
        if prompt is None or not self._find(prompt, 0):  # a text's head is evicted last
            return
        # Logits come only from computing, so the last token is left.
        most = min(len(prompt.chain.tokens) - 1, *(placement.max_restored_tokens for placement in self._placements))
        if not sequence.checkpoints:
            yield from self._blocks(prompt, sequence, most)
        elif prompt.state_at is None and (state := self._furthest_state(prompt, sequence, most)):
            first_own_row = _last_block_start(len(state.tokens))
            yield from self._blocks(prompt, sequence, first_own_row)
            if len(sequence) >= first_own_row:
                prompt.state_at = len(state.tokens)
                yield state

    def _furthest_state(self, prompt: _Prompt, sequence: Sequence, most: int) -> Snapshot | None:
        """One that has all its blocks, and lies beyond the sequence's end."""
        prompt.state_at = 0
        places = range(len(sequence) // BLOCK, most // BLOCK)
        first_missing = next((place for place in places if not self._find(prompt, place)), places.stop)
        most = min(most, (first_missing + 1) * BLOCK)
        for length in sorted({*range(MIN_TOKENS, most + 1, BLOCK), *sequence.marks}, reverse=True):
            is_usable = max(len(sequence) + 1, MIN_TOKENS) <= length <= most
            block = self._first_stored(partial(prompt.chain.state, length)) if is_usable else None
            is_exact = block and self._is_exact(sequence, prompt.chain.tokens[:length])
            if block and is_exact and (archive := self._unsealed(prompt, block)):
                if self._writes:
                    self._store.keep([block.name], {}, prompt.used_at)
                return snapshot_in(archive)
        return None

    def _blocks(self, prompt: _Prompt, sequence: Sequence, most: int) -> Iterator[Snapshot]:
        tokens = prompt.chain.tokens
        for place in range(len(sequence) // BLOCK, len(tokens) // BLOCK):
            text = tokens[: min((place + 1) * BLOCK, most)]
            if len(text) <= len(sequence) or not self._is_exact(sequence, text):
                return
            block = self._find(prompt, place)
            layers = block and self._read(prompt, block)
            if not layers:
                return
            prompt.read = place + 1
            wanted = {layer: rows.part(0, len(text) - place * BLOCK) for layer, rows in layers.items()}
            yield Snapshot(text, wanted, states={}, mask=snapshot.EXACT)

    def _read(self, prompt: _Prompt, block: Block) -> dict[int, LayerRows] | None:
        rows = self._unsealed(prompt, block)
        if rows is None:
            return None
        layers: dict[int, LayerRows] = {}
        for placement in self._placements:
            layers |= snapshot.blank_rows(placement.cache_group, BLOCK)
        fill(layers, rows)
        return layers

    def _unsealed(self, prompt: _Prompt, block: Block) -> bytes | None:
        sealed = self._store.read(block.name)
        if sealed is None:
            return None
        content = block.unseal(sealed)
        if content is None:
            prompt.has_damage = True
            if self._writes:
                self._store.discard(block.name)
        return content

    # Writing.

    def keep_compressed(self, sequence: Sequence) -> None:
        """Called after each eviction."""
        prompt = self._prompts.get(sequence)
        block = prompt.to_keep.pop(len(sequence), None) if prompt else None
        if not (prompt and block and self._may_write) or self._store.has(block.name):
            return
        is_right = sequence.tokens == prompt.chain.tokens[: len(sequence)] and not sequence.is_cut
        fits = snapshot.size_of(self._placements, sequence, len(sequence)) < self._store.limit()
        if is_right and fits:
            self._store.keep(
                [], {block.name: Compressed(block, snapshot.take(self._placements, sequence))}, prompt.used_at
            )

    def keep_state(self, sequence: Sequence) -> None:
        """Called after each pass. A state is large, so that at a prompt's end is left out if another is near."""
        prompt = self._prompts.get(sequence)
        length = len(sequence)
        if not (prompt and sequence.checkpoints and length in sequence.marks and self._may_write):
            return
        start = _last_block_start(length)
        is_spare = length == max(sequence.marks) and length < (prompt.state_at or 0) + WORTH_A_GUESS
        is_worth_it = MIN_TOKENS <= length <= prompt.lasting and not is_spare
        if not is_worth_it or start > prompt.to_write * BLOCK or not self._is_right(prompt, sequence, sequence.tokens):
            return
        prompt.state_at = length
        block = prompt.chain.state(length, self._author)
        layers = self._copy(sequence, start, length)
        recurrent = sequence.checkpoints.as_arrays(sequence.seat, length, [length])
        if layers and np.isfinite(recurrent["states"]).all() and recurrent["states"].nbytes < self._store.limit():
            saved = Snapshot(list(sequence.tokens), layers, {}, snapshot.EXACT, recurrent=recurrent)
            self._store.keep([], {block.name: Compressed(block, saved)}, prompt.used_at)

    def _is_right(self, prompt: _Prompt, sequence: Sequence, tokens: list[int]) -> bool:
        return tokens == prompt.chain.tokens[: len(tokens)] and self._is_exact(sequence, tokens)

    @property
    def _may_write(self) -> bool:
        return self._writes and not self._placements[0].has_foreign_rows and self._store.is_accepting

    def keep(self, span: Span) -> None:
        """Called before a span is committed, since a sliding window may then free its rows."""
        prompt = self._prompts.get(span.sequence)
        if prompt is None or not self._writes:
            return
        places = range(prompt.kept, min(max(prompt.to_write, prompt.read), span.stop // BLOCK))
        if not places:
            return
        prompt.kept = places.stop
        if prompt.has_damage:  # a pass covers blocks that were never tried
            for place in range(max(places.start, span.start // BLOCK), places.stop):
                self._store.discard(prompt.chain.block(place, self._author).name)
        found = {place: self._find(prompt, place) for place in places}
        old = [block.name for block in found.values() if block]
        missing = [place for place, block in found.items() if not block]
        new = self._filled(prompt, span, missing) if missing else {}
        if old or new:
            self._store.keep(old, new, prompt.used_at)

    def _filled(self, prompt: _Prompt, span: Span, places: list[int]) -> dict[Name, Content]:
        """As far as they can be had. What follows a gap would be of little use, so the prompt then writes no more."""
        tokens = (span.sequence.tokens + span.tokens)[: prompt.kept * BLOCK]
        may_write = self._is_right(prompt, span.sequence, tokens) and self._may_write
        new: dict[Name, Content] = {}
        for place in places:
            layers = self._copy(span.sequence, place * BLOCK, (place + 1) * BLOCK) if may_write else None
            if layers is None:
                prompt.to_write = place
                break
            block = prompt.chain.block(place, self._author)
            new[block.name] = Filled(block, layers)
        return new

    def _copy(self, sequence: Sequence, start: int, stop: int) -> dict[int, LayerRows] | None:
        """None if some of the rows have been dropped, or are not finite."""
        layers: dict[int, LayerRows] = {}
        for placement in self._placements:
            if max(snapshot.first_rows(placement, sequence).values()) > start:
                return None
            runs = placement.extents(sequence, start, stop)
            if not all(placement.cache.is_finite(run.start, run.stop) for run in runs):
                return None
            layers |= snapshot.read_rows(placement, sequence, start, stop)
        return layers


def _last_block_start(length: int) -> int:
    return (length - 1) // BLOCK * BLOCK


def _author_of(strategy: Placement) -> str:
    """A plugin reads the built-in strategies' blocks, but writes its own, which an edit of its source leaves behind.

    So a fault in it reaches no other strategy, and does not outlive its repair.
    """
    if not strategy.is_plugin:
        return _BUILT_IN
    try:
        return ascii((str(strategy), inspect.getsource(sys.modules[strategy.__class__.__module__])))
    except (KeyError, OSError, TypeError):
        return str(uuid.uuid4())
