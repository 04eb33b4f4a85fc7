"""Strategies that drop rows or keep a state, written with only what the strategy guide shows."""

from dataclasses import asdict, dataclass

import numpy as np
import pytest

import kvchat
from kvchat.plugin import PagedView, SlabStrategy
from kvchat_strategies.keydiff import KeyDiff
from tests.support import assert_logprobs_match, random_ids, write_checkpoint

GREEDY = kvchat.Options(temperature=0, max_tokens=30, ignore_eos=True)
IDS = random_ids(200)


@dataclass(eq=False)
class Compact(SlabStrategy):
    """For a model whose window is under 32. When a sequence has 64 rows, it drops the older half."""

    saves_state: bool = False

    def set_up(self):
        self.dropped = [0] * self.max_batch
        return 64 * self.max_batch

    def first_held(self, sequence):
        return self.dropped[sequence.seat]

    def extents(self, sequence, start, stop):
        first = self.first_held(sequence)
        assert first <= start <= stop <= first + 64
        return [range(64 * sequence.seat + start - first, 64 * sequence.seat + stop - first)]

    def select(self, spans, window):
        lengths = np.array([span.stop - self.first_held(span.sequence) for span in spans], np.int32)
        table = np.array([[span.sequence.seat] for span in spans], np.int32)
        return PagedView(64, table, lengths, [len(span.tokens) for span in spans], window)

    def room(self, sequence):
        return self.first_held(sequence) + 64 - len(sequence)

    def make_room(self, sequence):
        self.cache.copy(64 * sequence.seat + 32, 64 * sequence.seat, 32)
        self.dropped[sequence.seat] += 32
        sequence.earliest_truncation = max(sequence.earliest_truncation, len(sequence))

    def release(self, sequence, start, stop):
        if not start:
            self.dropped[sequence.seat] = 0

    def export_state(self, sequence):
        return {"dropped": np.array([self.first_held(sequence)])} if self.saves_state else {}

    def import_state(self, sequence, state):
        self.dropped[sequence.seat] = int(state["dropped"][0])


@dataclass(eq=False)
class Recent(SlabStrategy):
    approximate = True

    def is_exact(self, sequence):
        return len(sequence) <= 16

    def select(self, spans, window):
        lengths = np.array([span.stop for span in spans], np.int32)
        table = np.array([[span.sequence.seat] for span in spans], np.int32)
        return PagedView(self.context, table, lengths, [len(span.tokens) for span in spans], 16)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=20)


def load(model, strategy, **settings):
    return kvchat.load(model, strategy=strategy, kv_dtype="f32", max_batch=1, **settings)


@pytest.mark.parametrize("saves_state", [False, True])
def test_one_that_drops_rows_is_saved_and_restored(mistral, tmp_path, saves_state):
    load(mistral, Compact(saves_state)).save_cache(tmp_path / "kv", IDS)
    assert load(mistral, Compact(saves_state), context=128).load_cache(tmp_path / "kv") == []
    engine = load(mistral, Compact(saves_state))
    engine.load_cache(tmp_path / "kv")
    reply = engine.complete([*IDS, 5], GREEDY)
    assert reply.cached_tokens == 200
    assert_logprobs_match(mistral, asdict(reply))


@pytest.mark.parametrize(("writer", "reader"), [(Recent(), "paged"), ("paged", Recent())], ids=str)
@pytest.mark.parametrize("length", [16, 17])
def test_rows_are_shared_only_while_both_strategies_are_exact(tiny, tmp_path, writer, reader, length):
    load(tiny, writer).save_cache(tmp_path / "kv", IDS[:length])
    assert bool(load(tiny, reader).load_cache(tmp_path / "kv")) == (length == 16)


def test_groups_with_different_budgets_are_refused(tiny):
    class ByLayer(KeyDiff):
        def split(self, group):
            return [type(group)({number: spec}, group.dtype) for number, spec in group.layers.items()]

        def set_up(self):
            self.budget = 32 + 32 * min(self.cache_group.layers)
            return super().set_up()

    with pytest.raises(kvchat.UsageError, match="one budget"):
        load(tiny, ByLayer())
