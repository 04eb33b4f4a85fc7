"""The checks for strategies that evict. Texts outgrow the budget, and logits are compared with a replay."""

from collections.abc import Callable, Hashable
from copy import deepcopy
from functools import partial
from typing import cast

import numpy as np
from torch import Tensor

from kvchat.backends.base import AnyBackend
from kvchat.cache import snapshot
from kvchat.cache.forgetting import ForgettingStrategy
from kvchat.cache.sequence import Sequence
from kvchat.cache.strategy import Strategy
from kvchat.cache.survivors import Survivors

from .bench import Bench, Check, interrupting, registering
from .replay import replay
from .tiny import POISON

CONTEXT = 48  # and so the budget, unless the strategy has its own

FORGETTING_CHECKS: list[Check] = []


class ForgettingBench(Bench):
    """Notes what each eviction leaves, and checks that it is a choice among what was there."""

    def __init__(self, strategy: Strategy, backend: AnyBackend) -> None:
        assert strategy.evicts, f"{strategy} is no ForgettingStrategy; use CHECKS alone"
        self._as_given = strategy
        self.budget = cast(ForgettingStrategy, strategy).budget or CONTEXT
        super().__init__(strategy, backend, max_position_embeddings=3 * self.budget)
        self._earlier: dict[Hashable, list[Survivors]] = {}  # by group and survivors, which forks and snapshots share

    def attach(self, context: int | None = None, max_batch: int = 3) -> Strategy:
        self._unattached = _new_instance(self._as_given)
        strategy = super().attach(context or self.budget, max_batch)
        self._groups = cast(list[ForgettingStrategy], strategy.cache_manager.placements)
        for group in self._groups:
            vars(group)["make_room"] = partial(self._evict_and_note, group, group.make_room)
        return strategy

    def _evict_and_note(self, group: ForgettingStrategy, evict: Callable[[Sequence], None], sequence: Sequence) -> None:
        earlier = self._evictions_in(group, sequence)
        evict(sequence)
        left = group.survivors(sequence)
        assert left and sequence.held < self.budget, "an eviction made no room"
        _check_choice(left, earlier[-1] if earlier else None)
        self._earlier[_name(group, sequence, left)] = earlier

    def _evictions_in(self, group: ForgettingStrategy, sequence: Sequence) -> list[Survivors]:
        left = group.survivors(sequence)
        return [*self._earlier[_name(group, sequence, left)], left] if left else []

    def evictions(self, sequence: Sequence) -> list[Survivors]:
        """Those of one group after another."""
        return [each for group in self._groups for each in self._evictions_in(group, sequence)]

    def expected(self, sequence: Sequence, outputs: int) -> Tensor:
        histories = [(group.cache_group, self._evictions_in(group, sequence)) for group in self._groups]
        return replay(self.reference, sequence.tokens, histories)[-outputs:]


def _name(group: Strategy, sequence: Sequence, left: Survivors) -> Hashable:
    return *group.cache_group.layers, *sequence.tokens[: left.length], left.indices.tobytes()


def _new_instance(strategy: Strategy) -> Strategy:
    """What it writes into its own containers or into its class's reaches no other instance."""
    new = deepcopy(strategy)
    for name in dir(type(new)):
        inherited = getattr(type(new), name, None)
        if isinstance(inherited, dict | list | set) and not name.startswith("__"):
            vars(new).setdefault(name, deepcopy(inherited))
    return new


def _check_choice(left: Survivors, previous: Survivors | None) -> None:
    assert (np.diff(left.indices) > 0).all(), "the survivors are out of order, or one is there twice"
    assert (np.diff(left.positions) > 0).all(), "the survivors' positions do not ascend"
    assert (left.positions < left.next_position).all(), "a survivor's position is not before the next token's"
    if previous:
        before = previous.extended_to(left.length).indices
        assert (left.indices[..., None] == before[:, :, None]).any(axis=3).all(), "an evicted token has come back"


_check = registering(FORGETTING_CHECKS, ForgettingBench)


@_check
def nothing_is_forgotten_while_the_text_fits(bench: ForgettingBench) -> None:
    bench.attach()
    sequence = bench.start(bench.tokens(bench.budget - 1))
    bench.step([sequence])
    assert not sequence.forgotten, "tokens were evicted before the cache was full"
    bench.step([sequence])
    assert sequence.forgotten


@_check
def a_text_may_outgrow_the_models_context_in_the_same_memory(bench: ForgettingBench) -> None:
    strategy = bench.attach()
    sequence = bench.start(bench.tokens(5 * bench.budget))
    bench.step([sequence], 9)
    usage = strategy.usage()
    assert usage.used <= usage.reserved == bench.budget * strategy.cache_manager.slot_bytes
    for each in bench.evictions(sequence):
        span = each.next_position - each.positions.min()
        assert span < strategy.model.config.max_context, "positions span more than the model was trained on"
    strategy.close(sequence)
    assert strategy.usage().used == 0


@_check
def the_same_text_keeps_the_same_tokens(bench: ForgettingBench) -> None:
    """So score() may keep no state, and draw nothing that the text does not seed."""
    text = bench.tokens(2 * bench.budget)
    other = bench.tokens(3 * bench.budget + 5)
    kept: dict[int, list[Survivors]] = {}  # by the text's length
    for order in ([text, other, text], [other, text]):
        bench.attach()
        for tokens in order:
            evictions = bench.evictions(bench.start(tokens))
            for now, before in zip(evictions, kept.setdefault(len(tokens), evictions), strict=True):
                is_same = np.array_equal(now.indices, before.indices) and np.array_equal(
                    now.positions, before.positions
                )
                assert is_same, "the choice depends on other calls"


@_check
def a_system_prompt_stays(bench: ForgettingBench) -> None:
    sequence = bench.attach().open()
    sequence.protected = count = bench.budget // 3
    bench.prefill([sequence], [bench.tokens(4 * bench.budget)])
    assert sequence.forgotten
    for each in bench.evictions(sequence):
        assert (each.indices[:, :, :count] == np.arange(count)).all()


@_check
def rows_of_a_batch_evict_on_their_own(bench: ForgettingBench) -> None:
    strategy = bench.attach()
    batch = [strategy.open() for _ in range(3)]
    bench.prefill(batch, [bench.tokens(count) for count in (3, bench.budget - 1, bench.budget + 7)])
    for count in (1, 1, 9):
        bench.step(batch, count)


@_check
def a_truncation_brings_back_what_was_evicted_since(bench: ForgettingBench) -> None:
    strategy = bench.attach()
    sequence = bench.start(bench.tokens(2 * bench.budget))
    for length in (2 * bench.budget - 1, bench.budget + 2, bench.budget - 2):
        strategy.truncate(sequence, length)
        assert sequence.earliest_truncation <= length
        bench.step([sequence])
    assert not sequence.forgotten


@_check
def forks_and_saved_copies_forget_on_their_own(bench: ForgettingBench) -> None:
    strategy = bench.attach()
    parent = bench.start(bench.tokens(bench.budget + 3))
    child = strategy.fork(parent)
    saved = snapshot.take(strategy.cache_manager.placements, parent)
    bench.step([parent, child], bench.budget // 2)
    strategy = bench.attach()
    bench.start(bench.tokens(5))
    restored = strategy.open()
    strategy.cache_manager.restore(restored, saved)
    bench.step([restored], bench.budget // 2)


@_check
def an_interrupt_or_a_nan_after_an_eviction_leaves_a_valid_cache(bench: ForgettingBench) -> None:
    strategy = bench.attach()
    sequence = bench.start(bench.tokens(bench.budget))
    with interrupting(strategy):
        strategy.prefill([sequence], [[POISON] * 3])
    assert len(sequence) == bench.budget
    bench.step([sequence])
    strategy.prefill([sequence], [[POISON] * bench.budget])
    strategy.truncate(sequence, bench.budget + 1)
    bench.step([sequence])


@_check
def random_programs_agree_with_a_replay(bench: ForgettingBench) -> None:
    bench.attach()
    bench.run_random_program(longest=3 * bench.budget, actions=60)
