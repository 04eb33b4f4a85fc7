"""The states of recurrent layers: going back, sharing, saving, and the bound on their memory."""

import random
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

import kvchat
from kvchat.cache import sizing
from kvchat.cache.registry import parse_strategy
from kvchat.cache.state_pool import MAX_KEPT, pool_bytes
from kvchat.core.attachments import quoted
from kvchat.core.states import MAX_REPLAYED
from kvchat.system.block_store import wait_for_writes
from tests.hybrids import HYBRIDS, QWEN
from tests.support import (
    BACKENDS,
    METHODS,
    STRATEGIES,
    assert_logprobs_match,
    load_running_ahead,
    oracle_logprobs,
    random_ids,
    run_through,
)

BRIEF = kvchat.Options(temperature=0, max_tokens=3, ignore_eos=True)
GROWING = f"{Path(__file__).parents[2] / 'examples/growing/kvchat_growing.py'}:Growing"


@pytest.fixture(scope="module")
def qwen(checkpoint_of):
    return checkpoint_of(QWEN, **HYBRIDS[QWEN])


def load(model, **settings):
    return kvchat.load(model, **{"kv_dtype": "f32", "max_batch": 3, "context": 1024} | settings)


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(["the", "user", "asks", "north", "fine", "weather"], k=count))


def computed(reply):
    return len(reply.prompt_ids) - reply.cached_tokens


@contextmanager
def failing_after_the_pass(strategy, error=KeyboardInterrupt):
    """The worst moment: all that a pass writes has been written."""
    manager = strategy.cache_manager
    forward = manager.forward

    def fail(plan):
        forward(plan)
        raise error

    manager.forward = fail
    try:
        yield
    finally:
        manager.forward = forward


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("family", "backend", "strategy"),
    [(QWEN, "native", each) for each in (*STRATEGIES, GROWING)]
    + [(QWEN, "torch", "paged"), ("lfm2", "native", "paged")],
)
def test_random_programs_agree_with_transformers(checkpoint_of, family, backend, strategy, seed):
    model = checkpoint_of(family, **HYBRIDS[family])
    cache = load(model, backend=backend, strategy=strategy).strategy
    draw = random.Random(seed)
    sequences = [cache.open()]
    for _ in range(70):
        sequence = draw.choice(sequences)
        tokens = random_ids(draw.choice([1, 1, 3, 12, 13, 20]), seed=draw.randrange(3))
        match draw.choice(["append"] * 4 + ["back", "far back", "fork", "close", "fail"]):
            case "append":
                actual = cache.step([sequence], [tokens])[0].log_softmax(-1)
                expected = oracle_logprobs(model, sequence.tokens)[-len(tokens) :]
                torch.testing.assert_close(actual, expected, atol=0.002, rtol=0)
            case "back":
                cache.truncate(sequence, max(len(sequence) - draw.randint(1, 14), 0))
            case "far back":
                cache.truncate(sequence, draw.randint(0, len(sequence)))
            case "fork" if len(sequences) < 3:
                sequences.append(cache.fork(sequence))
            case "close" if len(sequences) > 1:
                sequences.remove(sequence)
                cache.close(sequence)
            case "fail":
                before = list(sequence.tokens)
                with failing_after_the_pass(cache), pytest.raises(KeyboardInterrupt):
                    cache.step([sequence], [tokens])
                assert sequence.tokens == before


def test_guesses_are_taken_back_without_computing(qwen):
    cache = load(qwen).strategy
    sequence = cache.open()
    draw = random.Random(0)
    fed = 0
    for _ in range(60):
        width = draw.randint(1, MAX_REPLAYED)
        cache.step([sequence], [random_ids(width, seed=fed)])
        cache.truncate(sequence, len(sequence) - draw.randint(0, width))
        fed += width
    assert sequence.computed == fed
    actual = cache.prefill([sequence], [[5]])[0].log_softmax(-1)
    torch.testing.assert_close(actual, oracle_logprobs(qwen, sequence.tokens)[-1], atol=0.002, rtol=0)


def test_checkpoints_stay_within_their_bound_and_usage_counts_them(qwen):
    cache = load(qwen, max_batch=1).strategy
    state = 4 * 3 * (3 * (2 * 40 + 216) + 6 * 20 * 36)
    sequence = cache.open()
    for count in range(1, 20):
        cache.prefill([sequence], [random_ids(20)])
        assert cache.usage().checkpoints == min(count - 1, MAX_KEPT - 1) * state
    assert state < cache.usage().state < 4 * state
    assert cache.cache_manager.draw(80)[-1].endswith(
        "at 380 tokens; checkpoints: 240, 260, 280, 300, 320, 340, 360, 380"
    )
    cache.truncate(sequence, 250)
    assert sequence.computed == 380 + 10
    cache.close(sequence)
    assert cache.usage().state == cache.usage().checkpoints == 0


def test_a_draft_models_states_count_against_the_room(qwen):
    engine = load(qwen)
    config, backend = engine.strategy.model.config, engine.strategy.model.backend
    room = 3 * pool_bytes(config, 4)
    size = sizing.choose_size(parse_strategy("paged"), config, backend, sizing.Wish(16, None, "auto"), room, config)
    assert size.max_batch > 1 and 2 * pool_bytes(config, size.max_batch) - pool_bytes(config, 1) < room


def test_a_busy_chat_takes_no_checkpoint_that_another_needs(qwen):
    engine = load(qwen, max_batch=3)
    chats = [engine.converse(words(40, seed)) for seed in range(3)]
    for turn in range(8):
        for chat in chats[: 3 if turn in (0, 7) else 2]:
            reply = chat.send(f"question {turn}", BRIEF)
            assert not turn or computed(reply) < 50
    assert_logprobs_match(qwen, asdict(reply))


@pytest.mark.parametrize("strategy", ["paged", "static-masked", GROWING])
def test_a_system_prompt_is_computed_once_even_in_one_batch(qwen, strategy):
    engine = load(qwen, strategy=strategy)
    replies = list(engine.complete_many([f"{n}?" for n in range(5)], BRIEF, system=words(600)))
    assert sum(map(computed, replies)) < len(replies[0].prompt_ids) + 256  # a pass may hold the end of two
    for reply in replies:
        assert_logprobs_match(qwen, asdict(reply))


def test_nothing_is_shared_between_salts(qwen):
    engine = load(qwen)
    salted = [engine.complete("hi", replace(BRIEF, cache_salt=salt), system=words(99)) for salt in "aba"]
    assert [bool(reply.cached_tokens) for reply in salted] == [False, False, True]


def test_raw_prompts_go_on_from_near_their_end_and_from_where_they_parted(qwen):
    engine = load(qwen)
    text = random_ids(900)
    engine.complete(text, BRIEF)
    assert computed(engine.complete(text, BRIEF)) == 1
    assert engine.complete(text[:850] + [5] * 9, BRIEF).cached_tokens == 704
    replies = [engine.complete(text[:400] + [token] * 20, BRIEF) for token in (5, 6)]
    assert [reply.cached_tokens for reply in replies] == [0, 384]
    assert_logprobs_match(qwen, asdict(replies[1]))


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_samples_share_a_prefill_and_paused_replies_go_on(qwen, runs_ahead):
    engine = (load_running_ahead if runs_ahead else kvchat.load)(qwen, kv_dtype="f32", max_batch=2)
    options = kvchat.Options(seed=1, max_tokens=30, ignore_eos=True)
    streams = engine.stream_samples(words(50), options, samples=4)
    for stream in streams * 3:
        next(stream)
    replies = [stream.finish() for stream in streams]
    assert len({reply.text for reply in replies}) == 4 and sum(map(computed, replies[1:])) < 30
    for reply in replies:
        assert_logprobs_match(qwen, asdict(reply))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_second_question_about_a_file_in_a_new_process(qwen, backend, home):
    def ask(question, **settings):
        wait_for_writes()
        return load(qwen, disk_cache=True, **settings).complete(f"{quoted('a.txt', words(700))}\n\n{question}", BRIEF)

    assert ask("What is it?").cached_tokens == 0
    reply = ask("the north?", backend=backend, strategy="static-masked")
    assert computed(reply) < 20
    assert_logprobs_match(qwen, asdict(reply))

    files = sorted(home.glob("cache/prompts/*/blocks/*"), key=lambda path: path.stat().st_size)
    for damaged in (files[-1], files[0]):  # the state, and a block
        damaged.write_bytes(damaged.read_bytes()[:-1])
        reply = ask("the user?")
        assert reply.cached_tokens == 0
        assert_logprobs_match(qwen, asdict(reply))
        assert computed(ask("the weather?")) < 20


def test_a_saved_prompt_and_another_strategy_get_the_state(qwen, tmp_path):
    engine = load(qwen)
    first = engine.complete(words(80), replace(BRIEF, max_tokens=40))
    engine.save_cache(tmp_path / "kv", first.prompt_ids)
    other = load(qwen, backend="torch", strategy="static-masked")
    assert other.load_cache(tmp_path / "kv") == first.prompt_ids
    other.switch_strategy("paged")
    again = other.complete(words(80), BRIEF)
    assert computed(again) == 1 and again.token_ids == first.token_ids[:3]


@pytest.mark.parametrize("strategy", ["snapkv:budget=128", "kvzip:block=32", f"{METHODS}/quest.py:Quest"])
def test_approximate_strategies_give_one_answer_however_the_text_came(qwen, strategy):
    text = random_ids(150)
    expected = run_through(load(qwen, strategy=strategy, backend="torch").strategy, text, steps=1)[-1]
    cache = load(qwen, strategy=strategy).strategy
    sequence = cache.open()
    for start in range(0, 140, 7):
        cache.prefill([sequence], [text[start : start + 7] + [9] * 3])
        cache.truncate(sequence, start + 7)
    actual = cache.prefill([sequence], [text[140:]])[0].log_softmax(-1)
    torch.testing.assert_close(actual, expected, atol=0.002, rtol=0)


def test_a_trial_of_several_passes_leaves_the_state_as_it_was(checkpoint_of):
    """Its one attention layer comes last, so what that evicts does not reach the state."""
    model = checkpoint_of(QWEN, **HYBRIDS[QWEN] | {"layer_types": ["linear_attention"] * 3 + ["full_attention"]})
    text = random_ids(320)

    def state(strategy):
        cache = load(model, strategy=strategy).strategy
        sequence = cache.open()
        cache.prefill([sequence], [text])
        return sequence.forgotten, sequence.checkpoints.as_arrays(sequence.seat, len(text), [len(text)])["states"]

    (forgotten, actual), (_, expected) = state("kvzip:block=300"), state("paged")
    assert forgotten
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
