"""What one request can learn of another's text from the tokens that it reuses."""

from dataclasses import dataclass

import pytest

import kvchat
from kvchat import Options
from kvchat.diagnostics.conformance import texts_with_different_salts_share_nothing
from kvchat_strategies.static_masked import StaticMasked
from tests.support import FORGETTING, STRATEGIES, random_ids

SECRET = random_ids(46)


@dataclass(eq=False)
class Hoarding(StaticMasked):
    """Keeps a copy of every token's row, and gives them out one by one."""

    def set_up(self):
        self.rows = {}
        return super().set_up()

    def key(self, sequence, tokens):
        return tuple(tokens)

    def committed(self, span):
        for place in range(span.start, span.stop):
            slot = self.first_slot(span.sequence) + place
            self.rows[self.key(span.sequence, span.sequence.tokens[: place + 1])] = self.cache.read(slot, slot + 1)

    def adopt(self, sequence, tokens):
        for count in range(len(tokens)):
            row = self.rows.get(self.key(sequence, sequence.tokens + tokens[: count + 1]))
            if row is None:
                return count
            self.cache.write(self.first_slot(sequence) + len(sequence) + count, row)
        return len(tokens)

    def draw(self, width):
        return [str(sequence.tokens) for sequence in self.sequences]


class HoardingBySalt(Hoarding):
    adopts_by_salt = True

    def key(self, sequence, tokens):
        return (sequence.salt, *tokens)


class Boasting(Hoarding):
    adopts_by_salt = True


BUILT_IN = [*STRATEGIES, *FORGETTING, "kvzip"]
EVERY_STRATEGY = pytest.mark.parametrize("strategy", [*BUILT_IN, Hoarding(), HoardingBySalt()], ids=str)


def cached(engine, ids, salt=None):
    return engine.complete(ids, Options(max_tokens=1, cache_salt=salt)).cached_tokens


@EVERY_STRATEGY
def test_salts_share_nothing_and_each_reuses_its_own(tiny, strategy):
    for salts in (["a", None, "b"], [None, "None"]):
        engine = kvchat.load(tiny, strategy=strategy, context=128, max_batch=4)
        assert [cached(engine, SECRET, salt) for salt in salts] == [0] * len(salts)
        assert [cached(engine, SECRET, salt) for salt in salts] == [45] * len(salts)
        engine.switch_strategy("paged")
        assert cached(engine, SECRET, salts[0]) == 45 and cached(engine, SECRET, "c") == 0


@EVERY_STRATEGY
@pytest.mark.parametrize("seats", [1, 3])
def test_a_guess_reuses_whole_pages_however_much_of_it_is_right(tiny, strategy, seats):
    engine = kvchat.load(tiny, strategy=strategy, context=128, max_batch=seats)
    for right in (15, 33, 34, 45):
        for rest in ([1, 1], [1], []):
            engine.strategy.forget()
            cached(engine, SECRET)
            assert cached(engine, SECRET[:right] + rest) == right // 16 * 16


@pytest.mark.parametrize(("strategy", "reused"), [("paged", 32), (HoardingBySalt(), 32), (Hoarding(), 0)], ids=str)
def test_only_an_adopt_that_knows_salts_is_used_beside_them(tiny, caplog, strategy, reused):
    engine = kvchat.load(tiny, strategy=strategy, context=128, max_batch=1)
    assert [cached(engine, SECRET, salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, reused]
    assert caplog.text.count("adopts_by_salt") == (0 if reused else 1)


def test_the_checks_catch_an_adopt_that_only_claims_to_know_salts():
    for honest in (Hoarding(), HoardingBySalt()):
        texts_with_different_salts_share_nothing(honest, "native")
    with pytest.raises(AssertionError, match="another salt"):
        texts_with_different_salts_share_nothing(Boasting(), "native")


def test_a_draft_model_reuses_nothing_of_another_salt(tiny):
    engine = kvchat.load(tiny, draft=str(tiny), max_batch=1)
    (sequence,) = engine._frontend.scheduler._drafter._sequences
    for salt in ("a", "b"):
        before = sequence.computed
        engine.complete(SECRET, Options(max_tokens=4, ignore_eos=True, cache_salt=salt))
        assert sequence.computed - before > len(SECRET)


def test_a_cache_file_is_saved_and_loaded_under_a_salt(tiny, tmp_path):
    saving, loading = kvchat.load(tiny), kvchat.load(tiny)
    saving.save_cache(tmp_path / "a.kv", SECRET, cache_salt="a")
    loading.load_cache(tmp_path / "a.kv", cache_salt="a")
    for engine in (saving, loading):
        assert [cached(engine, SECRET, salt) for salt in (None, "a")] == [0, 45]


def test_another_salt_s_system_prompt_does_not_change_a_saved_cache(tiny, tmp_path):
    engine = kvchat.load(tiny, strategy="streaming:budget=32")
    ids = engine.complete("the weather " * 30, Options(max_tokens=1, cache_salt="a"), system="fine").prompt_ids
    engine.save_cache(tmp_path / "b.kv", ids, cache_salt="b")
    assert cached(engine, ids, "b") == len(ids) - 1


def test_a_chat_s_cache_file_is_loaded_under_a_salt(tiny, tmp_path):
    options = Options(max_tokens=1, cache_salt="a")
    chat = kvchat.load(tiny).converse()
    ids = chat.send("the weather " * 20, options).prompt_ids
    chat.save_cache(tmp_path / "a.kv")
    engine = kvchat.load(tiny)
    later = engine.converse(transcript=chat.transcript)
    later.load_cache(tmp_path / "a.kv", cache_salt="a")
    assert cached(engine, ids) == 0 and later.send("more", options).cached_tokens >= len(ids)


def test_a_drawing_shows_only_one_salt_s_open_texts(tiny):
    engine = kvchat.load(tiny, strategy=Hoarding(), context=128)
    cached(engine, [4, 4])
    streams = [engine.stream(ids, Options(cache_salt=salt)) for ids, salt in (([5], None), ([6], "a"), ([7], "b"))]
    engine.advance(streams)
    assert (engine.draw_cache(80), engine.draw_cache(80, cache_salt="a")) == (["[5]"], ["[6]"])
