"""The one owner of a cache's sequences. It checks calls, cuts them into passes, and calls only the strategy's hooks.

Its callers hold the model's lock, and hold back Ctrl-C. That is let in only while the model runs.
"""

from collections import abc
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeAlias

from kvchat.core.errors import CacheFullError, UsageError
from kvchat.core.naming import naming
from kvchat.core.states import MAX_REPLAYED, StatePlan
from kvchat.core.wording import counted
from kvchat_weights.arrays import Array, library_of

from . import reports, reuse, snapshot
from .adoption import Adoption, AdoptionOfSequences, share
from .appending import PendingTokens, run_pass, run_trial
from .checkpoints import Checkpoints
from .disk import DiskCache
from .marks import marks_for, shared_with_others
from .placement import Placement
from .reuse import Claim
from .seats import Owner, Seats
from .sequence import Sequence, Span
from .state_pool import StatePool

Rows: TypeAlias = abc.Sequence[abc.Sequence[int]] | Array  # token ids for each sequence


class CacheManager:
    def __init__(self, placements: list[Placement], seats: Seats) -> None:
        """`placements` has a copy of the strategy for each group of layers."""
        first = placements[0]
        if first.is_endless and any(placement.capacity != first.capacity for placement in placements):
            raise UsageError(f"{first} must give all groups one budget, since they share positions. Correct it.")
        self.placements = placements
        self.seats = seats
        self.model = first.model
        self.forward = self.model.capture([placement.cache.storage for placement in placements])
        self.max_text_tokens = first.max_text_tokens
        self.slot_bytes = sum(placement.cache_group.slot_bytes for placement in placements)  # of a token in all layers
        self.max_protected = max(placement.max_protected for placement in placements)
        self.disk: DiskCache | None = None  # for replies alone
        self._first = first
        self.states = StatePool.of(self.model, seats)
        self.uses_marks = bool(self.states) or any(any(placement.cache_group.windows) for placement in placements)
        self._adoption = AdoptionOfSequences(placements, seats, self.states) if self.states else Adoption(placements)

    # Sequences.

    def open(self, sparing: Sequence | None = None) -> Sequence:
        """Closes an idle sequence if it must, or else a reply's. The scheduler sees that in its next round."""
        giving_way = self.seats.next_to_go()
        if not self.seats.available:
            giving_way = next((each for each in reversed(self.seats.lent) if each is not sparing), None)
        if giving_way:
            self._discard(giving_way)
        sequence = self.seats.take()
        sequence.checkpoints = Checkpoints(self.states.states) if self.states else None
        for placement in self.placements:
            placement.opened(sequence)
        return sequence

    def fork(self, parent: Sequence) -> Sequence:
        self.seats.require_open(parent)
        child = self.open(sparing=parent)
        child.copy_from(parent)
        share(self.placements, self.states, parent, child)
        return child

    def close(self, sequence: Sequence) -> None:
        self.seats.require_open(sequence)
        self._discard(sequence)

    def _discard(self, sequence: Sequence) -> None:
        self.rewind(sequence, 0)
        self.seats.leave(sequence)

    def rewind(self, sequence: Sequence, length: int, loosely: bool = False) -> int:
        return reuse.rewind(self.placements, sequence, length, loosely)

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Leaves exactly this length, and computes again what a rewind loses."""
        self.seats.require_open(sequence)
        if not 0 <= length <= len(sequence):
            raise UsageError(f"Cannot truncate {len(sequence)} tokens to {length}. Give a length in between.")
        if length == len(sequence):
            return
        landing = reuse.rewind_point(self.placements, sequence, length)
        lost = sequence.tokens[landing:length]
        self.rewind(sequence, landing)
        if lost:
            self.prefill([sequence], [lost])

    # Replies borrow sequences, and leave them idle for the next one that begins alike.

    def acquire(self, claim: Claim) -> Sequence:
        """An open sequence that holds as much of the claim as is worth reusing. A seat must be available."""
        shared = shared_with_others(claim, self.seats) if self.states else 0
        source, length, forks, outdates = reuse.best_start(self.placements, self.seats, claim)
        if source and forks:
            if own := self.seats.of(claim.owner):
                self._discard(own)
            with self.seats.awake(source):
                sequence = self.fork(source)
            if outdates:
                self.seats.let_go_first(source)
        else:
            sequence = self.seats.wake(source) if source else self.open()
        self.rewind(sequence, length, loosely=True)
        sequence.salt = claim.salt
        sequence.protected = claim.protected
        sequence.file_ends = claim.file_ends
        sequence.prompt_length = claim.prompt_length
        sequence.marks = marks_for(claim, len(sequence), shared) if self.uses_marks else ()
        self._move_marks_within_reach(sequence)
        if self.disk:
            self.disk.follow(sequence, claim)
        return self.lend(sequence)

    def _move_marks_within_reach(self, sequence: Sequence) -> None:
        """After an eviction, going back to a mark may land earlier. The checkpoint is wanted there."""
        if not self.states:
            return
        landing = partial(reuse.rewind_point, self.placements, sequence, loosely=True)
        sequence.marks = tuple(landing(mark) if mark < len(sequence) else mark for mark in sequence.marks)

    def lend(self, sequence: Sequence) -> Sequence:
        """Marks it as a reply's, which gives way to the user's own."""
        self.seats.lent.append(sequence)
        return sequence

    def park(self, sequence: Sequence, owner: Owner | None) -> None:
        """Makes the sequence idle. It keeps its tokens until its seat or its memory is needed."""
        self.seats.park(sequence, owner)
        for placement in self.placements:
            self._keep_within_bound(placement)

    def _keep_within_bound(self, placement: Placement) -> None:
        while (excess := reports.kept_slots(placement, self.seats) - placement.max_kept_slots) > 0:
            before = placement.kept_slots()
            placement.drop_kept(excess)
            if placement.kept_slots() < before:
                continue
            older = self.seats.idle[:-1]
            if not older:
                return
            self._discard(next((each for each in self.seats.unowned if each in older), older[0]))

    def forget(self) -> None:
        for sequence in self.seats.unowned:
            self._discard(sequence)

    @property
    def max_kept_bytes(self) -> int:
        return sum(placement.max_kept_slots * placement.cache_group.slot_bytes for placement in self.placements)

    def draw(self, width: int, sequences: list[Sequence] | None = None) -> list[str]:
        """Each group's drawing of these sequences, or of all open ones."""
        shown = self.seats.open if sequences is None else sequences
        lines = reports.drawing(self.placements, self.seats, shown, width)
        return lines + self.states.draw(shown) if self.states else lines

    # Room in a pool that the seats share. Under a strategy without one, there always is.

    def would_fit(self, lengths: dict[Sequence, int], newcomer: int = 0) -> bool:
        """Whether these could grow to those lengths, and a new one join them, if all but the user's own gave way."""
        users = [each for each in self.seats.open if each not in lengths and each not in self.seats.lent]
        with self.seats.reporting([*lengths, *users]):
            return all(placement.fits(lengths, newcomer) for placement in self.placements)

    def _clear_room_for(self, lengths: dict[Sequence, int]) -> None:
        """Closes idle sequences, and then replies'. If that would not do, nothing changes."""
        while not all(placement.fits(lengths, newcomer=0) for placement in self.placements):
            if not self.would_fit(lengths):
                raise CacheFullError(naming("The open sequences fill the pool. Close one, or set {context}."))
            giving_way = [*self.seats.unowned, *self.seats.idle, *reversed(self.seats.lent)]
            self._discard(next(each for each in giving_way if each not in lengths))

    # Snapshots.

    def restore(self, sequence: Sequence, saved: snapshot.Snapshot) -> None:
        """Fills an empty sequence with as much of the snapshot as it can hold."""
        self._clear_room_for({sequence: snapshot.restorable(self._first, saved)})
        self._prepare([sequence], decoding=False)
        try:
            snapshot.restore(self.placements, sequence, saved)
            self._restore_states(sequence, saved)
        except BaseException:
            self.rewind(sequence, 0)  # a part may lack rows that the next token needs
            raise

    def _restore_states(self, sequence: Sequence, saved: snapshot.Snapshot) -> None:
        """After rows were appended without a pass. Those beyond the last state are of no use."""
        if self.states:
            if saved.recurrent:
                self.states.restore(sequence, saved.recurrent)
            self.rewind(sequence, len(sequence))

    def load(self, saved: snapshot.Snapshot, owner: Owner | None, salt: str | None, prompt_length: int | None) -> int:
        """Restores the snapshot into an idle sequence. Returns how many of its tokens fit."""
        self._first.has_foreign_rows |= not saved.is_by_built_in
        sequence = self.acquire(Claim([], 0, owner, salt, saved.protected, prompt_length))
        try:
            self.restore(sequence, saved)
        finally:
            self.park(sequence, owner)
        return len(sequence)

    def take_over(self, other: "CacheManager") -> None:
        """Copies the other's latest idle sequences, as far as they fit and their keys and values are right here."""
        self.disk = other.disk and other.disk.serving(self.placements)
        movable = [each for each in other.seats.idle if snapshot.can_move(each, other.placements, self.placements)]
        for sequence in movable[max(len(movable) - self.seats.available, 0) :]:
            saved = snapshot.take(other.placements, sequence)
            self.load(saved, other.seats.owner_of(sequence), sequence.salt, sequence.prompt_length)

    # Checking calls.

    def require_room(self, length: int) -> None:
        """Raises if a sequence cannot have this many tokens."""
        prefix = self._first.joint_prefix
        context = self.max_text_tokens
        if length > context:
            raise CacheFullError(naming("{} tokens exceed the context of {}. Raise {context}.", length, context))
        if length < prefix:
            raise UsageError(
                f"The prompt has {counted(length, 'token')}, fewer than prefix={prefix}. Lower the prefix."
            )

    def _checked(self, sequences: abc.Sequence[Sequence], tokens: Rows) -> list[list[int]]:
        if hasattr(tokens, "tolist"):
            tokens = tokens.tolist()
        rows = [list(map(int, row)) for row in tokens]
        if not sequences or len(rows) != len(sequences) or len(set(sequences)) != len(sequences) or not all(rows):
            raise UsageError("Give one or more different sequences, and one or more tokens for each.")
        vocab = self.model.config.vocab_size
        for sequence, row in zip(sequences, rows):
            self.seats.require_open(sequence)
            self.require_room(len(sequence) + len(row))
            if min(row) < 0 or max(row) >= vocab:
                raise UsageError(f"Token ids run from 0 to {vocab - 1}. Check the tokenizer.")
        self._clear_room_for({sequence: len(sequence) + len(row) for sequence, row in zip(sequences, rows)})
        return rows

    # From calls to passes.

    @property
    def chunk(self) -> int:
        """The most tokens in one pass. A joint prefix cannot be cut."""
        return max(min(placement.max_pass_tokens for placement in self.placements), self._first.joint_prefix)

    def prefill(self, sequences: abc.Sequence[Sequence], tokens: Rows) -> Array:
        rows = self._checked(sequences, tokens)
        self._prepare(sequences, decoding=False)
        return self._append(sequences, rows, outputs=1)

    def step(self, sequences: abc.Sequence[Sequence], tokens: Rows) -> Array:
        rows = self._checked(sequences, tokens)
        width = len(rows[0])
        if any(len(row) != width for row in rows):
            raise UsageError("step() takes as many tokens for every sequence. Use prefill() for a ragged batch.")
        self._prepare(sequences, decoding=True)
        return self._append(sequences, rows, outputs=width).reshape(len(rows), width, -1)

    @property
    def can_step_ahead(self) -> bool:
        backend = self.model.backend
        # Not inherited: a subclass may look at tokens, or expect step() to be called.
        is_willing = vars(self._first.__class__).get("places_by_position", False)
        return is_willing and backend.runs_ahead and not backend.has_collectives and self.seats.count <= self.chunk

    def step_ahead(self, sequences: abc.Sequence[Sequence], pending: PendingTokens | None, known: list[int]) -> Array:
        """One token for each sequence: first the pending ones, then the known ones. Returns [batch, vocab].

        The pass is queued before the pending tokens are read, so the device never waits for the host.
        """
        tokens = [0] * (len(sequences) - len(known)) + known
        rows = self._checked(sequences, [[token] for token in tokens])
        self._prepare(sequences, decoding=True)
        for sequence in sequences:
            self.make_room(sequence)
        return self._run([Span(each, len(each), row, outputs=1) for each, row in zip(sequences, rows)], pending)

    def skip_cached(self, sequence: Sequence, row: list[int]) -> list[int]:
        """The start of a prefill, for a caller that cuts the rest into chunks itself. Returns that rest."""
        self._prepare([sequence], decoding=False)
        text = sequence.tokens + row
        self._adopt(sequence, row, outputs=1)
        if self.disk:
            self._read_from_disk(self.disk, sequence)
        return text[len(sequence) :]

    def _read_from_disk(self, disk: DiskCache, sequence: Sequence) -> None:
        if compressed := disk.compressed(sequence):
            self.rewind(sequence, 0)
            self.restore(sequence, compressed)
        appended = None
        try:
            for saved in disk.following(sequence):
                tokens = saved.tokens[len(sequence) :]
                if len(tokens) > self.room(sequence):
                    break
                self._clear_room_for({sequence: len(saved.tokens)})
                snapshot.append(self.placements, Span(sequence, len(sequence), tokens), saved)
                appended = saved
        finally:
            if appended:
                self._restore_states(sequence, appended)

    def room(self, sequence: Sequence) -> int:
        """How many tokens its next pass can append. At 0, an eviction is due."""
        return min(self.chunk, *(placement.room(sequence) for placement in self.placements))

    def next_trial(self, sequence: Sequence) -> Span | None:
        """A pass that must run before the eviction that is due."""
        full = (placement for placement in self.placements if not placement.room(sequence))
        return next(filter(None, (placement.next_trial(sequence, self.chunk) for placement in full)), None)

    def run_trial(self, span: Span) -> None:
        run_trial(self.placements, self.forward, span, self._advancing([span], None))

    def make_room(self, sequence: Sequence) -> int:
        """For a sequence that is about to grow. Returns its room."""
        if room := self.room(sequence):
            return room
        while span := self.next_trial(sequence):
            self.run_trial(span)
        full = [placement for placement in self.placements if not placement.room(sequence)]
        for placement in full:
            try:
                placement.make_room(sequence)
            except BaseException:
                if placement is not full[0]:  # the groups no longer agree
                    self.rewind(sequence, 0)
                raise
        self._move_marks_within_reach(sequence)
        if self.disk:
            self.disk.keep_compressed(sequence)
        return self.room(sequence)

    def _prepare(self, sequences: abc.Sequence[Sequence], decoding: bool) -> None:
        self._adoption.note_salts(sequences)
        for placement in self.placements:
            placement.arrange(sequences, decoding)

    def _append(self, sequences: abc.Sequence[Sequence], rows: list[list[int]], outputs: int) -> Array:
        """Packs short rows into one pass and cuts long ones into several, so that memory stays bounded."""
        chunk = self.chunk
        logits: list[Array] = []
        packed: list[Span] = []
        for sequence, row in zip(sequences, rows):
            row = self._adopt(sequence, row, outputs)
            left_in_pass = chunk - sum(len(span.tokens) for span in packed)
            if packed and len(row) > min(self.make_room(sequence), left_in_pass):
                logits.append(self._run(packed))
                packed = []
                row = self._adopt(sequence, row, outputs)  # that pass may have computed its beginning
            while len(row) > (room := self.make_room(sequence)):
                outputs_here = min(max(outputs - (len(row) - room), 0), room)
                logits.append(self._run([Span(sequence, len(sequence), row[:room], outputs_here)]))
                row = row[room:]
            packed.append(Span(sequence, len(sequence), row, min(outputs, len(row))))
        logits.append(self._run(packed))
        return library_of(logits[0]).concatenate(logits) if len(logits) > 1 else logits[0]

    def _run(self, spans: list[Span], pending: PendingTokens | None = None) -> Array:
        advancing = self._advancing(spans, self._is_checkpoint)
        keep = self.disk.keep if self.disk else None
        logits = run_pass(self.placements, self.forward, spans, pending, keep, advancing)
        if self.disk and self.states:
            for span in spans:
                self.disk.keep_state(span.sequence)
        return logits

    def _advancing(
        self, spans: list[Span], is_checkpoint: abc.Callable[[Span], bool] | None
    ) -> AbstractContextManager[StatePlan | None]:
        return self.states.advancing(spans, is_checkpoint) if self.states else nullcontext()

    def _is_checkpoint(self, span: Span) -> bool:
        """Whether the state at its end is kept. The user's own sequences have no marks, so there any long pass's is."""
        sequence = span.sequence
        is_users = sequence.prompt_length is None and len(span.tokens) > MAX_REPLAYED
        ends_stretch = self._first.compresses and self._first.room(sequence) == len(span.tokens)
        return span.stop in sequence.marks or is_users or ends_stretch

    def _adopt(self, sequence: Sequence, row: list[int], outputs: int) -> list[int]:
        if len(sequence) < self._first.joint_prefix:  # its tokens attend to one another, so a part is computed again
            row = sequence.tokens + row
            self.rewind(sequence, 0)
        return self._adoption.adopt(sequence, row, outputs)
