import itertools
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

import kvchat
from kvchat import Options
from tests.support import STRATEGIES, assert_logprobs_match, edit_json

TEN = Options(max_tokens=10, ignore_eos=True, seed=3, temperature=1)
PROMPTS = ["hi", "the weather in the north " * 9, "a", "the user asks", "the weather in the north " * 10, "END"]


def test_the_public_names_resolve():
    assert all(getattr(kvchat, name).__name__ == name for name in kvchat.__all__)


def test_a_stream_adds_up_to_the_completion(engine, tiny):
    stream = engine.stream("hello", TEN)
    assert "".join(stream) == stream.completion.text == engine.complete("hello", TEN).text
    assert_logprobs_match(tiny, asdict(stream.completion))


def test_abandoned_streams_and_idle_conversations_give_up_their_places(engine):
    chats = [engine.converse() for _ in range(9)]
    for chat in chats:
        next(engine.stream("hello", TEN))
        chat.send("hello", TEN)
    assert chats[0].send("again", TEN).token_ids == chats[-1].send("again", TEN).token_ids


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_turn_computes_only_what_is_new_and_equals_a_cold_run(tiny, strategy):
    chat, held = kvchat.load(tiny, strategy=strategy, kv_dtype="f32").converse("be brief"), []
    for turn in range(4):
        reply = chat.send(f"question {turn}", TEN)
        matching = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(held, reply.prompt_ids))))
        assert reply.cached_tokens == matching  # random tokens rarely come back as the same ids
        assert_logprobs_match(tiny, asdict(reply))
        held = reply.prompt_ids + reply.token_ids[:-1]


def test_a_closed_stream_keeps_its_partial_turn_and_a_failed_one_leaves_no_trace(engine):
    chat = engine.converse()
    with chat.stream("hello", TEN) as stream:
        first = next(stream)
    assert stream.completion.finish_reason == "interrupted" and chat.messages[1]["content"].startswith(first)
    with pytest.raises(kvchat.CacheFullError):
        chat.send("x " * 2000)
    chat.stream("never read").close()
    assert len(chat.messages) == 2


@pytest.mark.parametrize("where", ["config.json", "generation_config.json"])
def test_an_eos_id_in_any_file_stops_the_reply(engine, editable, where):
    tokens = engine.complete("hello", TEN).token_ids
    edit_json(editable / where, eos_token_id=[319, tokens[4]])
    reply = kvchat.load(editable, kv_dtype="f32").complete("hello", replace(TEN, ignore_eos=False))
    assert (reply.token_ids, reply.finish_reason) == (tokens[: tokens.index(tokens[4]) + 1], "stop")


def test_a_reply_ends_with_the_context_and_a_raw_one_at_256(tiny, engine):
    reply = kvchat.load(tiny, context=40).complete("hello", Options(ignore_eos=True))
    assert (len(reply.prompt_ids + reply.token_ids), reply.finish_reason) == (40, "length")
    assert len(engine.complete("hello", Options(ignore_eos=True), raw=True).token_ids) == 256


@pytest.mark.parametrize("strategy", [*STRATEGIES, "static-masked:align=right"])
def test_each_row_of_a_batch_equals_its_solo_run(tiny, strategy):
    engine = kvchat.load(tiny, strategy=strategy, kv_dtype="f32", max_batch=3)
    options = replace(TEN, max_tokens=30, stop=["e", "t"])  # so that rows end at different times
    together = list(engine.complete_many(PROMPTS, options))
    assert len({len(reply.token_ids) for reply in together}) > 1
    for prompt, reply in zip(PROMPTS, together, strict=True):
        assert reply.token_ids == engine.complete(prompt, options).token_ids
        assert_logprobs_match(tiny, asdict(reply))
    assert not engine.strategy.sequences


@pytest.mark.parametrize(("strategy", "tokens"), [("paged", 1), *((name, 10) for name in STRATEGIES)])
def test_samples_come_from_one_prefill_however_few_fit(tiny, strategy, tokens):
    runs = []
    for max_batch in (1, 2, 16):
        engine = kvchat.load(tiny, strategy=strategy, kv_dtype="f32", max_batch=max_batch)
        replies = list(engine.complete_many(["hi", "ho"], replace(TEN, max_tokens=tokens), samples=5))
        assert [reply.cached_tokens == len(reply.prompt_ids) for reply in replies] == [False, *[True] * 4] * 2
        assert_logprobs_match(tiny, asdict(replies[4]))
        runs.append([tuple(reply.token_ids) for reply in replies])
    assert runs[0] == runs[1] == runs[2] and len(set(runs[0])) > 3


def test_a_finished_row_is_replaced_at_once(engine, monkeypatch):
    widths, step = [], engine.strategy.step
    monkeypatch.setattr(engine.strategy, "step", lambda batch, rows: widths.append(len(batch)) or step(batch, rows))
    list(engine.complete_many((f"prompt {n}" for n in range(30)), replace(TEN, max_tokens=30, stop=["e", "t"])))
    assert widths[0] == 4 and widths == sorted(widths, reverse=True)


def test_prompts_are_read_only_as_there_is_room(engine):
    numbers = itertools.count()
    replies = engine.complete_many((f"prompt {n}" for n in numbers), TEN)
    next(replies)
    replies.close()
    assert next(numbers) <= 8 and not engine.strategy.sequences


def test_one_text_is_not_taken_for_many_prompts(engine):
    with pytest.raises(kvchat.UsageError, match="list of prompts"):
        engine.complete_many("Hi you")


def test_stop_takes_none_a_text_or_texts():
    assert [Options(stop=stop).stop for stop in (None, "ab", ["a", "b"])] == [(), ("ab",), ("a", "b")]
    with pytest.raises(kvchat.UsageError, match="`stop` takes"):
        Options(stop=5)


def test_the_library_names_an_argument_and_the_command_line_its_flag(tiny, cli):
    with pytest.raises(kvchat.UsageError, match="Lower `context`"):
        kvchat.load(tiny, context=5000)
    cli("complete", "hi", "-c", 5000).assert_refused(2, "Lower --context")
    assert "raise --context" in cli("complete", "--batch", "-", "-c", 20, stdin="x" * 30).objects[0]["error"]


def test_encoding_needs_no_sound_sampling_defaults(editable, engine):
    (editable / "generation_config.json").write_text('{"top_p": 0}')
    assert kvchat.load(editable).encode("hi") == engine.encode("hi")


def test_the_time_left_counts_deeper_tokens_as_slower(engine, monkeypatch):
    clock = SimpleNamespace(perf_counter=iter(range(100)).__next__)  # a second for each pass
    monkeypatch.setattr("kvchat.generation.passes.time", clock)
    stream = engine.stream([5] * 512, kvchat.Options(max_tokens=2))
    assert engine.progress is None
    engine.advance([stream])
    read, total, seconds_left = engine.progress
    assert (read, total) == (256, 512) and 1 < seconds_left < 3
    engine.advance([stream])
    assert engine.progress is None
