"""Under paged, layers with a sliding window free the rows that it has left behind."""

import random
from dataclasses import asdict, replace

import pytest
import torch

import kvchat
from kvchat.backends.choose import choose_backend
from kvchat.cache import snapshot
from kvchat.cache.registry import parse_strategy
from kvchat.diagnostics.bench import Bench
from kvchat.diagnostics.tiny import tiny_model
from tests.generation.test_scheduler import passes_of
from tests.support import (
    BACKENDS,
    STRATEGIES,
    assert_logprobs_match,
    exhaustive,
    oracle_logprobs,
    random_ids,
    write_gemma,
)

GREEDY = kvchat.Options(temperature=0, max_tokens=8, ignore_eos=True)
TEXT = "the weather is fine in the north. END 12 345 xyz "


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """A window of 12, and so a margin of 48."""
    return write_gemma(tmp_path_factory.mktemp("gemma"), 12)


def load(model, **settings):
    return kvchat.load(model, **{"kv_dtype": "f32", "max_batch": 3} | settings)


@pytest.mark.parametrize("backend", ["native", exhaustive("torch")])
@pytest.mark.slow
def test_gemma_3_s_layout_takes_under_three_tenths_at_8192_tokens(tmp_path, backend):
    model = write_gemma(tmp_path, 512, max_position_embeddings=8192)
    engine = load(model, backend=backend, max_batch=16)
    paged = engine.strategy
    engine.complete(random_ids(7400), replace(GREEDY, max_tokens=792))
    usage, every_row = paged.usage(), 8192 * paged.cache_manager.slot_bytes
    touched = sum(
        next(each.pool._untouched) * 16 * each.cache_group.slot_bytes for each in paged.cache_manager.placements
    )
    assert usage.kept <= touched <= 0.3 * every_row


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_near_truncation_is_free_and_a_far_one_computes_again(gemma, backend):
    paged, ids = load(gemma, backend=backend).strategy, random_ids(400)
    expected = oracle_logprobs(gemma, ids)
    paged.prefill([sequence := paged.open()], [ids])
    assert 400 - 48 - 16 < sequence.earliest_truncation <= 400 - 48
    for back, is_free in ((0, True), (1, False)):
        length, before = sequence.earliest_truncation - back, sequence.computed
        paged.truncate(sequence, length)
        assert (sequence.computed == before) is is_free
        logits = paged.step([sequence], [ids[length : length + 3]])[0]
        torch.testing.assert_close(logits.log_softmax(-1), expected[length : length + 3], atol=0.002, rtol=0)


@pytest.mark.parametrize(("resumed_with", "undone"), [("paged", TEXT * 9), *((each, "short") for each in STRATEGIES)])
def test_a_chat_is_right_after_an_undo_and_a_resume(gemma, tmp_path, undone, resumed_with):
    chat = load(gemma).converse()
    chat.send(TEXT * 8, GREEDY)
    chat.send(undone, replace(GREEDY, max_tokens=1))
    chat.undo()
    reply = chat.send("and?", GREEDY)
    assert_logprobs_match(gemma, asdict(reply))
    assert (reply.cached_tokens > 100) == (undone == "short")

    chat.save_cache(tmp_path / "kv")
    later = load(gemma, strategy=resumed_with).converse(transcript=chat.transcript)
    later.load_cache(tmp_path / "kv")
    reply = later.send("so?", GREEDY)
    assert_logprobs_match(gemma, asdict(reply))
    assert reply.cached_tokens > 100
    later.messages[0]["content"] = TEXT * 4  # the file lacks the rows that this would go on from
    assert_logprobs_match(gemma, asdict(later.send("then?", GREEDY)))


def test_rows_that_a_file_lacks_are_never_offered_to_other_prompts(gemma, tmp_path, caplog):
    ids = random_ids(300)
    load(gemma).save_cache(tmp_path / "kv", ids)
    engine = load(gemma, strategy="paged:page_size=5")
    for length in range(225, 300, 4):
        engine.strategy.forget()
        assert engine.load_cache(tmp_path / "kv") == ids
        assert_logprobs_match(gemma, asdict(engine.complete([*ids[:length], 7], replace(GREEDY, max_tokens=1))))
    for settings in ({"strategy": "keydiff"}, {"context": 200}):
        assert load(gemma, **settings).load_cache(tmp_path / "kv") == [] and "lacks rows" in caplog.messages[-1]


def test_long_requests_still_share_their_system_prompt(gemma):
    engine, system = load(gemma), TEXT * 6
    first, second = (engine.complete(letter + TEXT * 9, GREEDY, system=system) for letter in "ab")
    shared = next(at for at, pair in enumerate(zip(first.prompt_ids, second.prompt_ids)) if len(set(pair)) > 1)
    assert shared - 16 <= second.cached_tokens <= shared
    assert_logprobs_match(gemma, asdict(second))


def test_after_a_long_reply_a_prompt_is_still_cached(gemma, tmp_path):
    engine, long = load(gemma, max_batch=1), replace(GREEDY, max_tokens=90)
    chat = engine.converse()
    for _ in range(2):
        chat.send(TEXT * 2, long)
    for again in (lambda: chat.retry(long), lambda: chat.stream_edit(TEXT * 2 + "or?", long).finish()):
        reply = again()
        assert len(reply.prompt_ids) - reply.cached_tokens < 40
        assert_logprobs_match(gemma, asdict(reply))
    seen = passes_of(engine)
    engine.save_cache(tmp_path / "kv", reply.prompt_ids)
    assert sum(tokens for tokens, _ in seen) <= 16


def test_of_a_growing_text_only_the_last_prompt_s_end_is_kept(gemma):
    engine, ids = load(gemma), [5]
    _, sliding = engine.strategy.cache_manager.placements
    for turn in range(4):
        reply = engine.complete(ids, replace(GREEDY, max_tokens=200))
        assert len(sliding.pool.holders) <= 3 and len(sliding.pool.kept) <= 5
        ids = ids + reply.token_ids + random_ids(30, seed=turn)


@pytest.mark.parametrize("strategy", ["paged", "streaming:budget=32"])
def test_a_saved_chat_has_nothing_that_ran_ahead_of_its_reader(gemma, tmp_path, strategy):
    engine, long = load(gemma, strategy=strategy), replace(GREEDY, max_tokens=120)
    chat = engine.converse()
    with chat.stream("hi", long) as stream:
        next(stream)
        engine.complete("other", long)
    chat.save_cache(tmp_path / "kv")
    assert engine.load_cache(tmp_path / "kv") == stream.prompt_ids + stream.completion.token_ids


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "page_size"), [(0, 1), (1, 3), (2, 16)])
def test_random_programs_agree_with_recomputation_and_lose_no_page(seed, page_size):
    bench = Bench(parse_strategy(f"paged:page_size={page_size}"), choose_backend("native", None, 1), sliding_window=3)
    bench.random = random.Random(seed)
    paged = bench.attach(context=120, max_batch=3)
    bench.run_random_program(longest=120, actions=150)
    for sequence in list(paged.sequences):
        paged.close(sequence)
    assert not any(group.pool.holders for group in paged.cache_manager.placements)


def test_the_pool_suffices_when_every_seat_is_full():
    paged = parse_strategy("paged").attach(tiny_model(choose_backend("native", None, 1)), 2000, 3)
    sequences = [paged.open() for _ in range(3)]
    for count in (250, 7, 600, 1, 85, 256):
        paged.prefill(sequences, [random_ids(count, vocab=60, seed=row) for row in range(3)])
    _, sliding = paged.cache_manager.placements
    assert sliding.cache.slots < 2000
    assert snapshot.size_of([sliding], sequences[0], len(sequences[0])) < 130 * sliding.cache_group.slot_bytes
