"""However a reply is scheduled, a cache that forgets gives what it gives to that text alone."""

from dataclasses import replace

import pytest
import torch

import kvchat
from kvchat import Options
from tests.strategies import eviction_oracle
from tests.support import exhaustive, load_running_ahead

OPTIONS = Options(temperature=0.3, seed=1, max_tokens=50, ignore_eos=True)
PROMPTS = ["the weather is fine " * 25, "hi", "the weather is fine " * 7, "the weather is fine " * 26]


def settings(name, **more):
    return {"strategy": f"{name}:budget=40,block=8", "kv_dtype": "f32", "context": 64} | more


def assert_is_the_methods(model, name, reply, protected=4):
    ids = reply.prompt_ids + reply.token_ids
    rows = eviction_oracle.evicting_logprobs(model, ids[:-1], getattr(eviction_oracle, name), 40, 8, protected)
    expected = rows[len(reply.prompt_ids) - 1 :][range(len(reply.token_ids)), reply.token_ids]
    torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["snapkv", exhaustive("streaming"), exhaustive("keydiff")])
def test_batches_samples_drafts_and_running_ahead(repetitive, name):
    def replies(engine):
        return list(engine.complete_many(PROMPTS, OPTIONS, samples=2, raw=True))

    alone = replies(kvchat.load(repetitive, **settings(name, max_batch=1, draft="none")))
    assert_is_the_methods(repetitive, name, alone[-1])
    assert len(alone[0].prompt_ids) > 64 and all(reply.forgotten_tokens for reply in alone)
    for engine in (
        kvchat.load(repetitive, **settings(name, max_batch=3)),
        kvchat.load(repetitive, **settings(name, max_batch=2, draft="lookup")),
        kvchat.load(repetitive, **settings(name, max_batch=2, draft=str(repetitive))),
        load_running_ahead(repetitive, **settings(name, max_batch=3)),
    ):
        for reply, expected in zip(replies(engine), alone, strict=True):
            assert reply.token_ids == expected.token_ids
            assert reply.logprobs == pytest.approx(expected.logprobs, abs=2e-4)


def test_a_system_prompt_is_kept_and_one_that_is_too_long_is_reported(tiny, caplog):
    engine = kvchat.load(tiny, **settings("keydiff"))
    short = replace(OPTIONS, max_tokens=5)
    reply = engine.complete(PROMPTS[0], short, system="fine")
    before_the_question = len(engine.encode("<|im_start|>system\nfine<|im_end|>\n<|im_start|>user\n", raw=True))
    assert_is_the_methods(tiny, "keydiff", reply, protected=before_the_question)
    assert not caplog.text
    engine.complete("hi", short, system=PROMPTS[0])
    assert "only the first 20 are safe" in caplog.text


def test_what_was_evicted_under_another_system_prompt_is_not_reused(tiny):
    name = "keydiff"
    engine = kvchat.load(tiny, **settings(name))
    one = replace(OPTIONS, max_tokens=1)
    ids = engine.encode(PROMPTS[0], system="fine")
    before_the_question = len(engine.encode("<|im_start|>system\nfine<|im_end|>\n<|im_start|>user\n", raw=True))
    for is_repeated in (False, True):
        raw, chat = engine.complete(ids, one), engine.complete(PROMPTS[0], one, system="fine")
        assert_is_the_methods(tiny, name, raw)
        assert_is_the_methods(tiny, name, chat, protected=before_the_question)
        assert raw.cached_tokens == chat.cached_tokens == (len(ids) - 1) * is_repeated


def test_a_chat_s_cache_that_was_cut_back_serves_no_other_request(tiny):
    template = "{% for m in messages %}{{ m.content if m.role == 'user' else 'ok' }}|{% endfor %}"
    engine = kvchat.load(tiny, chat_template=template, **settings("streaming"))
    chat = engine.converse()
    chat.send(PROMPTS[0], replace(OPTIONS, max_tokens=12))
    second = chat.send(PROMPTS[2], replace(OPTIONS, max_tokens=1))
    assert second.cached_tokens
    assert_is_the_methods(tiny, "streaming", engine.complete(second.prompt_ids, OPTIONS))


def test_a_reply_ends_at_the_length_of_the_context_unless_told_otherwise(tiny):
    engine = kvchat.load(tiny, **settings("streaming"))
    assert len(engine.complete("hi", Options(ignore_eos=True)).token_ids) == 64
    assert len(engine.complete("hi", Options(ignore_eos=True, max_tokens=1100)).token_ids) == 1100
