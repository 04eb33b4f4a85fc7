"""On a GPU each step is queued before its token is read. The state machine in test_scheduler.py covers that too."""

from dataclasses import asdict, dataclass, replace

import pytest

import kvchat
from kvchat import Options
from kvchat.backends.transfers import Download
from kvchat_strategies.paged import Paged
from tests.generation.test_scheduler import SEEDED, passes_of
from tests.support import assert_logprobs_match, edit_json, exhaustive, load_running_ahead


def test_a_step_is_queued_before_its_token_is_read_and_none_is_wasted_on_the_last(tiny, monkeypatch):
    engine = load_running_ahead(tiny)
    events, wait = passes_of(engine), Download.wait
    monkeypatch.setattr(Download, "wait", lambda self: events.append("read") or wait(self))
    engine.complete("hello", replace(SEEDED, max_tokens=4))
    step = (1, 1)
    assert events[1:] == ["read", step, step, "read", step, "read", "read"]


@pytest.mark.parametrize(
    "strategy", ["static-masked:align=right", "paged:page_size=2", exhaustive("block-mask-sliced")]
)
def test_replies_are_those_of_plain_steps(editable, strategy):
    """With penalties and banned phrases, which depend on the token just read, and up to the context's end."""
    settings = {"strategy": strategy, "kv_dtype": "f32", "max_batch": 3, "context": 64}
    options = Options(seed=1, temperature=1, repetition_penalty=1.3, ignore_eos=True)
    usual = kvchat.load(editable, **settings).complete("hello", options).token_ids
    edit_json(editable / "generation_config.json", bad_words_ids=[usual[4:6]])
    prompts = ["hello", "the weather", "hello there", "a", "hello"]

    def replies(engine):
        streams = [engine.stream(prompt, replace(options, stop=("e",) * (n % 2))) for n, prompt in enumerate(prompts)]
        return [stream.finish() for stream in streams]

    expected, actual = replies(kvchat.load(editable, **settings)), replies(load_running_ahead(editable, **settings))
    assert [(each.token_ids, each.finish_reason) for each in actual] == [
        (each.token_ids, each.finish_reason) for each in expected
    ]
    assert actual[0].token_ids[:5] == usual[:5] and actual[0].token_ids[5] != usual[5]
    assert_logprobs_match(editable, asdict(actual[2]))


def test_a_chat_goes_on_from_its_cache_after_a_stop(parrot):
    model = parrot("one ", "two")
    turns = []
    for engine in (kvchat.load(model), load_running_ahead(model)):
        chat = engine.converse()
        turns.append([chat.send(text) for text in ("hi", "again")] + [chat.retry()])
    for plain, ahead in zip(*turns):
        assert (ahead.text, ahead.prompt_ids) == ("one two", plain.prompt_ids)
        assert ahead.cached_tokens >= plain.cached_tokens


def test_a_step_that_was_not_needed_cannot_fail_a_reply(parrot):
    engine = load_running_ahead(parrot("one ", "two"))
    manager, seen = engine.strategy.cache_manager, passes_of(engine)
    forward = manager.forward

    def failing(plan):
        if len(seen) == 3:  # the prompt and both pieces
            raise kvchat.ModelError("no memory")
        return forward(plan)

    manager.forward = failing
    assert engine.complete("hi").text == "one two"


def test_a_plugin_that_may_read_tokens_gets_the_real_ones_through_step(tiny):
    reserved, stepped = [], []

    @dataclass(eq=False)
    class Watching(Paged):
        def reserve(self, span):
            reserved.extend(span.tokens)
            super().reserve(span)

        def step(self, sequences, tokens):
            stepped.extend(tokens[0])
            return super().step(sequences, tokens)

    reply = load_running_ahead(tiny, strategy=Watching()).complete("hello", SEEDED)
    assert reserved == reply.prompt_ids + stepped and stepped == reply.token_ids[:-1]
