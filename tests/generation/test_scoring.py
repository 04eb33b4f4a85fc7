"""Log-probabilities of prompts and of alternatives, against transformers."""

from dataclasses import replace

import pytest
import torch

import kvchat
from kvchat import Options, UsageError
from kvchat.generation import passes
from tests.support import STRATEGIES, load_running_ahead, oracle_logprobs, random_ids

SCORED = Options(temperature=1, seed=0, max_tokens=4, ignore_eos=True, prompt_logprobs=True, top_logprobs=3)


def assert_scores_match(model, reply):
    ids = reply.prompt_ids + reply.token_ids
    expected = oracle_logprobs(model, ids)[:-1]
    assert reply.prompt_logprobs[0] is reply.prompt_top_logprobs[0] is None
    chosen = reply.prompt_logprobs[1:] + reply.logprobs
    torch.testing.assert_close(torch.tensor(chosen), expected[range(len(ids) - 1), ids[1:]], atol=0.002, rtol=0)
    tops = reply.prompt_top_logprobs[1:] + reply.top_logprobs
    for token, logprob, top, row in zip(ids[1:], chosen, tops, expected, strict=True):
        assert [each.logprob for each in top] == pytest.approx(row.topk(3).values.tolist(), abs=0.002)
        assert [each.logprob for each in top] == pytest.approx(row[[each.id for each in top]].tolist(), abs=0.002)
        assert all(each.logprob == logprob for each in top if each.id == token)


@pytest.mark.parametrize("way", [*STRATEGIES, "snapkv", "lookup", "ahead"])
def test_scores_are_transformers_even_if_the_prompt_is_cached(tiny, way):
    load = load_running_ahead if way == "ahead" else kvchat.load
    settings = {"lookup": {"draft": "lookup"}, "ahead": {}}.get(way, {"strategy": way})
    engine = load(tiny, kv_dtype="f32", max_batch=4, **settings)
    ids = random_ids(300)
    engine.complete(ids, Options(max_tokens=1))
    unscored = {"prompt": ids[:9], "options": {"prompt_logprobs": False, "top_logprobs": None}}
    *replies, plain, _ = engine.complete_many([ids, ids[:1], ids[:257], unscored], SCORED, samples=2)
    for reply in replies:
        assert_scores_match(tiny, reply)
    assert plain.prompt_logprobs is plain.top_logprobs is None
    assert engine.complete(ids, Options(max_tokens=1)).cached_tokens > 256


def test_a_prompt_is_scored_in_bounded_passes(tiny, engine, monkeypatch):
    monkeypatch.setattr(passes, "MAX_LOGITS", 320 * 7)
    manager = engine.strategy.cache_manager
    forward, outputs = manager.forward, []
    manager.forward = lambda plan: outputs.append(len(plan.outputs)) or forward(plan)
    assert_scores_match(tiny, engine.complete(random_ids(50), SCORED))
    assert max(outputs) == 7


def test_a_cache_that_forgets_scores_as_it_generates(tiny):
    engine = kvchat.load(tiny, strategy="keydiff:budget=32", kv_dtype="f32")
    written = engine.complete(random_ids(10), replace(SCORED, max_tokens=90))
    scored = engine.complete(written.prompt_ids + written.token_ids, SCORED)
    assert scored.forgotten_tokens and scored.prompt_logprobs[10:] == pytest.approx(written.logprobs, abs=0.002)


def test_asking_changes_no_token_and_deltas_add_up(engine):
    whole = engine.complete("hi", replace(SCORED, max_tokens=30))
    assert (
        whole.token_ids
        == engine.complete("hi", Options(temperature=1, seed=0, max_tokens=30, ignore_eos=True)).token_ids
    )
    deltas = list(engine.stream("hi", replace(SCORED, max_tokens=30)).deltas())
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [top[0].id for delta in deltas for top in delta.top_logprobs] == [top[0].id for top in whole.top_logprobs]
    assert [delta.prompt_logprobs is not None for delta in deltas] == [True] + [False] * 29
    assert [delta.finish_reason for delta in deltas] == [None] * 29 + ["length"]


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [([1, 999], {}, "from 0 to 319"), ([1, "a"], {}, "whole numbers"), ("hi", {"top_logprobs": 321}, "vocabulary")],
)
def test_bad_input_is_refused(engine, prompt, options, words):
    with pytest.raises(UsageError, match=words):
        engine.complete(prompt, Options(**options))
