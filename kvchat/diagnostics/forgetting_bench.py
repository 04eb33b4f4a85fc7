"""What the checks for strategies that evict run on. It notes what each eviction leaves, and replays the text."""

from collections import Counter
from collections.abc import Callable, Hashable
from copy import deepcopy
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from kvchat.backends.base import AnyBackend
from kvchat.cache.compressing import CompressingStrategy
from kvchat.cache.evicting import EvictingStrategy
from kvchat.cache.forgetting import ForgettingStrategy
from kvchat.cache.held import Held
from kvchat.cache.sequence import Sequence
from kvchat.cache.strategy import Strategy
from kvchat.cache.survivors import Survivors
from kvchat_weights.arrays import Array

from .bench import Bench
from .replay import History, Replay, replay

BUDGET = 48  # unless the strategy has its own
_PROBE = "conformance"  # a state that has each row's place in the text


class ForgettingBench(Bench):
    """`budget` is the length at which the first eviction comes."""

    def __init__(self, strategy: Strategy, backend: AnyBackend) -> None:
        assert isinstance(strategy, EvictingStrategy), f"{strategy} does not evict by a score; use CHECKS alone"
        self._as_given = _new_instance(strategy)
        if isinstance(self._as_given, CompressingStrategy):
            self.budget = self._as_given.block = min(self._as_given.block, BUDGET)
            self._context = longest = 6 * self.budget
        else:
            self._context = self.budget = cast(ForgettingStrategy, strategy).budget or BUDGET
            longest = 3 * self.budget
        super().__init__(strategy, backend, max_position_embeddings=longest)
        self._evictions: dict[Hashable, list[Survivors]] = {}  # by group and survivors, which forks and snapshots share

    def attach(self, context: int | None = None, max_batch: int = 3) -> Strategy:
        self._unattached = _new_instance(self._as_given)
        strategy = super().attach(context or self._context, max_batch)
        self._groups = cast(list[EvictingStrategy], strategy.cache_manager.placements)
        for group in self._groups:
            vars(group)["make_room"] = partial(self._evict_and_note, group, group.make_room)
        return strategy

    def _evict_and_note(self, group: EvictingStrategy, evict: Callable[[Sequence], None], sequence: Sequence) -> None:
        earlier = self._evictions_in(group, sequence)
        evict(sequence)
        left = group.survivors(sequence)
        assert left and group.room(sequence), "an eviction made no room"
        _check_choice(left, earlier[-1] if earlier else None)
        self._evictions[_name(group, sequence, left)] = [*earlier, left]

    def _evictions_in(self, group: EvictingStrategy, sequence: Sequence) -> list[Survivors]:
        left = group.survivors(sequence)
        return self._evictions[_name(group, sequence, left)] if left else []

    def evictions(self, sequence: Sequence) -> list[Survivors]:
        """Those of one group after another."""
        return [each for group in self._groups for each in self._evictions_in(group, sequence)]

    def _histories(self, sequence: Sequence) -> list[History]:
        return [(group.cache_group, self._evictions_in(group, sequence)) for group in self._groups]

    def expected(self, sequence: Sequence, outputs: int) -> Tensor:
        return replay(self.reference, sequence.tokens, self._histories(sequence))[-outputs:]

    def evict_and_check_what_is_shown(self, sequence: Sequence) -> None:
        """The sequence must be full."""
        trial = []
        gaps: tuple[int, ...] = (0,)
        if isinstance(self.strategy, CompressingStrategy):
            trial = self.strategy.trial(sequence.tokens, sequence.earliest_truncation)
            gaps = self.strategy.trial_gaps(len(sequence) + len(trial))
        replays = [Replay(self.reference, sequence.tokens, self._histories(sequence), trial, gap) for gap in gaps]
        for each in replays:
            self.reference.forward(each)
        for group in self._groups:
            vars(group)["score"] = _CheckedScore(group, sequence, replays, self.tolerance)
        self.step([sequence])
        for group in self._groups:
            del vars(group)["score"]


class _CheckedScore:
    """Compares all that score() is shown with a replay, and then calls it."""

    def __init__(self, group: EvictingStrategy, sequence: Sequence, replays: list[Replay], tolerance: float) -> None:
        self._score = group.score
        self._group = group.cache_group
        self._before = group.survivors(sequence) or Survivors.none(len(self._group.layers) * self._group.kv_heads)
        self._held = self._before.extended_to(len(sequence))
        self._replays = replays  # they differ only in the trial's gap
        self._tolerance = tolerance
        self._heads_done: Counter[int] = Counter()  # by layer

    def __call__(self, held: Held) -> Array:
        noted = np.where(held.indices < self._before.length, held.indices, 0)
        assert (held.state[_PROBE] == noted).all(), "a state has not followed its row"
        held.state[_PROBE][:] = held.indices
        for row in range(len(held.indices)):
            self._check_head(held, row, self._heads_done[held.layer] + row)
        self._heads_done[held.layer] += len(held.indices)
        return self._score(held)

    def _check_head(self, held: Held, row: int, head: int) -> None:
        layer = held.layer
        replayed = self._replays[0]
        plain = replayed.seen[layer][head]
        own = self._held.of_head(list(self._group.layers).index(layer) * self._group.kv_heads + head)
        count = held.indices.shape[1]
        indices = torch.tensor(self._held.indices[own][-count:]).long()
        positions = torch.tensor(self._held.positions[own][-count:])
        observed = slice(count - held.queries.shape[2], count)
        weights = torch.cat([each.seen[layer][head].weights for each in self._replays])
        in_trial = weights[:, self._held.length :, indices].flatten(0, 1)
        pairs = (
            (held.indices, indices),
            (held.keys, replayed.rotated(plain.keys[indices], positions, layer)),
            (held.values, plain.values[indices]),
            (held.queries, replayed.rotated(plain.queries[:, indices[observed]], positions[observed], layer)),
            (held.weights, in_trial.amax(0) if len(in_trial) else torch.zeros(count)),
        )
        for shown, expected in pairs:
            torch.testing.assert_close(torch.tensor(shown[row]), expected, atol=self._tolerance, rtol=0)


def _name(group: Strategy, sequence: Sequence, left: Survivors) -> Hashable:
    return *group.cache_group.layers, *sequence.tokens[: left.length], left.history or left.indices.tobytes()


def _new_instance(strategy: Strategy) -> Strategy:
    """What it writes into its own containers or into its class's reaches no other instance."""
    new = deepcopy(strategy)
    for name in dir(type(new)):
        inherited = getattr(type(new), name, None)
        if isinstance(inherited, dict | list | set) and not name.startswith("__"):
            vars(new).setdefault(name, deepcopy(inherited))
    return new


def _check_choice(left: Survivors, previous: Survivors | None) -> None:
    before = previous.extended_to(left.length) if previous else None
    for head in range(len(left.counts)):
        indices = left.indices[left.of_head(head)]
        positions = left.positions[left.of_head(head)]
        assert (np.diff(indices) > 0).all(), "the survivors are out of order, or one is there twice"
        assert (np.diff(positions) > 0).all(), "the survivors' positions do not ascend"
        assert (positions < left.next_position).all(), "a survivor's position is not before the next token's"
        assert not before or np.isin(indices, before.indices[before.of_head(head)]).all(), "a token has come back"
