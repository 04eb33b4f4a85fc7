import copy
import gc
import re
import weakref
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import kvchat
from kvchat import Options, Transcript
from tests.promises.programs.backwards import Backwards
from tests.support import STRATEGIES, assert_logprobs_match

TEN = Options(max_tokens=10, ignore_eos=True, seed=3, temperature=1)
LONG = "the weather in the north, 12 345 END. " * 10


def turn(question, reply="fine"):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def test_retry_continue_and_undo(engine, tiny):
    chat = engine.converse()
    first = chat.send("hello", TEN)
    second = chat.retry(TEN)
    assert second.prompt_ids == first.prompt_ids and second.token_ids != first.token_ids
    assert chat.messages == turn("hello", second.text)

    with chat.stream_retry(TEN) as stream:
        next(stream)
    assert chat.messages == turn("hello", second.text), "a retry that is cut short changes nothing"

    chat.messages[1]["content"] = "the weather"
    more = chat.continue_reply(TEN)
    assert more.prompt_ids == engine.encode("hello", assistant_prefix="the weather")
    assert chat.messages == turn("hello", "the weather" + more.text)
    assert_logprobs_match(tiny, asdict(more))

    assert chat.undo() == "hello" and chat.messages == []
    for action in (chat.undo, chat.retry, chat.continue_reply):
        with pytest.raises(kvchat.UsageError, match="no turn"):
            action()


def test_a_saved_chat_goes_on_in_another_engine_with_its_settings_and_cache(engine, tiny, tmp_path):
    chat = engine.converse("be brief", transcript=Transcript(settings={"max_tokens": 4, "ignore_eos": True}))
    first = chat.send(LONG)
    chat.transcript.save(tmp_path / "chat.json")
    chat.save_cache(tmp_path / "chat.kv")

    other = kvchat.load(tiny, strategy="static-masked", kv_dtype="f32")
    resumed = other.converse(transcript=Transcript.load(tmp_path / "chat.json"))
    assert resumed.transcript == chat.transcript and resumed.transcript.model == str(tiny)
    assert resumed.load_cache(tmp_path / "chat.kv") == first.prompt_ids + first.token_ids[:-1]
    reply = resumed.send("next")
    assert reply.cached_tokens >= len(first.prompt_ids) and len(reply.token_ids) == 4
    assert_logprobs_match(tiny, asdict(reply))


def test_a_prompts_cache_is_saved_and_loaded(engine, tiny, tmp_path):
    ids = engine.complete(LONG, TEN).prompt_ids
    engine.save_cache(tmp_path / "kv", ids)
    other = kvchat.load(tiny, kv_dtype="f32")
    assert other.load_cache(tmp_path / "kv") == ids
    assert other.complete(LONG, TEN).cached_tokens == len(ids) - 1


def test_saving_never_loses_a_file(engine, tmp_path):
    notes, chat = tmp_path / "notes.txt", engine.converse()
    notes.write_text("mine")
    with pytest.raises(kvchat.UsageError, match="holds nothing"):
        chat.save_cache(tmp_path / "kv")
    with pytest.raises(kvchat.UsageError, match="no file"):
        chat.load_cache(tmp_path / "kv")
    chat.send("hello", TEN)
    with pytest.raises(kvchat.UsageError, match="not a KV cache"):
        chat.save_cache(notes)
    with pytest.raises(kvchat.UsageError, match="not a conversation"):
        chat.transcript.save(notes)
    chat.messages.pop()
    with pytest.raises(kvchat.UsageError, match="half a turn"):
        chat.transcript.save(notes)
    assert notes.read_text() == "mine"


def test_chats_and_open_streams_survive_a_switch_of_strategy(engine, tiny):
    expected = engine.complete("hello", TEN).text
    chat, stream = engine.converse(), engine.stream("hello", TEN)
    text = next(stream)
    first = chat.send(LONG, replace(TEN, max_tokens=1))
    old = weakref.ref(engine.strategy)
    engine.switch_strategy("static-masked")
    gc.collect()
    assert old() is None
    reply = chat.send("next", TEN)
    assert reply.strategy == "static-masked" and reply.cached_tokens >= len(first.prompt_ids)
    assert_logprobs_match(tiny, asdict(reply))
    assert text + "".join(stream) == expected


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_chats_keep_their_caches_while_there_are_seats(tiny, strategy):
    engine = kvchat.load(tiny, strategy=strategy, kv_dtype="f32", max_batch=4)
    chats = [engine.converse(LONG) for _ in range(3)]
    firsts = [chat.send(f"{number} {LONG}", TEN) for number, chat in enumerate(chats)]
    assert firsts[1].cached_tokens > 64, "their system prompt is the same"
    for number in range(5):
        engine.complete(f"something else {number}", TEN)
    for chat, first in zip(chats, firsts):
        reply = chat.send("next", TEN)
        assert reply.cached_tokens >= len(first.prompt_ids)
        assert_logprobs_match(tiny, asdict(reply))


def test_a_dropped_chat_holds_nothing(engine):
    gc.disable()
    try:
        engine.converse().send("hello", TEN)
        chat = engine.converse()
        next(chat.stream("in the middle", TEN))
        del chat
        assert engine.strategy.usage().used == 0 and not engine.strategy.sequences
    finally:
        gc.enable()


def test_only_the_chats_own_sequence_is_shown(engine):
    chat = engine.converse()
    reply = chat.send("hello", TEN)
    engine.complete(LONG, TEN)
    with chat.cached() as sequence:
        assert engine.strategy.usage().used == len(sequence) * engine.strategy.cache_manager.slot_bytes
        assert sequence.tokens == reply.prompt_ids + reply.token_ids[:-1]
    with engine.converse().cached() as sequence:
        assert sequence is None and not engine.strategy.usage().used


def test_a_system_message_among_the_messages_is_used_even_after_an_overflow(tiny, tmp_path):
    engine = kvchat.load(tiny, context=128)
    chat = engine.converse()
    chat.messages.append({"role": "system", "content": "be brief"})
    opening = engine.encode("x", system="be brief")[:12]
    assert all(chat.send(f"question {number}", TEN).prompt_ids[:12] == opening for number in range(6))
    assert chat.transcript.hidden
    chat.transcript.save(tmp_path / "chat.json")
    assert Transcript.load(tmp_path / "chat.json").system == "be brief"
    chat.system = "be long"
    with pytest.raises(kvchat.UsageError, match="system prompt of their own"):
        chat.send("which?", TEN)


@pytest.mark.parametrize("in_place", [False, True])
def test_messages_replaced_after_an_overflow_are_all_seen(tiny, in_place):
    engine = kvchat.load(tiny, context=256)
    chat = engine.converse()
    while not chat.transcript.hidden:
        chat.send("q" * 50, TEN)
    shorter = [message for number in range(chat.transcript.turns + 1) for message in turn(str(number))]
    if in_place:
        for message, new in zip(chat.messages, shorter):
            message.update(new)
    else:
        chat.messages = shorter
    reply = chat.send("next", TEN)
    assert reply.prompt_ids == engine.encode(chat.messages[:-1])


def test_an_edit_after_an_overflow_outlasts_saving(tiny, tmp_path):
    engine = kvchat.load(tiny, context=256)
    chat = engine.converse()
    while not chat.transcript.hidden:
        chat.send("q" * 50, TEN)
    chat.transcript.save(tmp_path / "chat.json")
    transcript = Transcript.load(tmp_path / "chat.json")
    assert transcript.hidden == chat.transcript.hidden
    transcript.messages = [*turn("a"), *turn("b"), *turn("c")]
    transcript.save(tmp_path / "chat.json")
    resumed = engine.converse(transcript=Transcript.load(tmp_path / "chat.json"))
    assert resumed.send("next", TEN).prompt_ids == engine.encode(resumed.messages[:-1])


def test_undo_brings_back_what_the_model_saw_before_each_overflow(tiny):
    chat = kvchat.load(tiny, context=256).converse()
    prompts = [chat.send(f"{number} {'q' * 30}", TEN).prompt_ids for number in range(12)]
    assert len(chat.transcript.overflows) > 2
    for number in reversed(range(12)):
        question = chat.undo()
        assert copy.copy(chat).send(question, TEN).prompt_ids == prompts[number]
    assert chat.messages == [], "a copy is a branch"


def test_a_retry_brings_back_what_a_continuation_pushed_out(parrot):
    chat = kvchat.load(parrot("tick ", "tock ", endless=True), context=200).converse()
    last = [chat.send("hello", TEN) for _ in range(3)][-1]
    while not chat.transcript.hidden:
        chat.continue_reply(TEN)
    assert chat.retry(TEN).prompt_ids == last.prompt_ids and not chat.transcript.hidden


def test_messages_that_are_cleared_during_a_reply_stay_cleared(engine, caplog):
    chat = engine.converse()
    chat.send("one", TEN)
    next(chat.stream("two", TEN))
    chat.messages.clear()
    chat.send("fresh", TEN)
    assert len(chat.messages) == 2 and "changed during a reply" in caplog.text


def test_a_conversation_keeps_its_seat_while_another_can_go(tiny):
    engine = kvchat.load(tiny, strategy="static-masked", max_batch=4)
    chat = engine.converse()
    first = chat.send(LONG, TEN)
    list(engine.complete_many(["x", "y", "z"], TEN))
    list(engine.complete_many(["w"], TEN, samples=2))
    engine.strategy.open()
    engine.strategy.forget()
    assert chat.send("more", TEN).cached_tokens >= len(first.prompt_ids)


def test_nothing_is_overwritten_while_a_seat_is_empty_until_it_is_forgotten(tiny, tmp_path):
    engine = kvchat.load(tiny, strategy="static-masked", max_batch=4)
    prompts = [LONG, LONG[::-1]]
    for number, prompt in enumerate(prompts):
        engine.save_cache(tmp_path / str(number), engine.encode(prompt))  # which must be computed first
    engine.strategy.forget()
    assert engine.complete(LONG[1:], TEN).cached_tokens == 0
    for number, prompt in enumerate(prompts):
        assert engine.load_cache(tmp_path / str(number)) == engine.encode(prompt)
    for reply in [engine.complete(prompt, TEN) for prompt in prompts]:
        assert reply.cached_tokens == len(reply.prompt_ids) - 1
        assert_logprobs_match(tiny, asdict(reply), tolerance=0.02)


def test_a_reply_in_the_middle_of_a_report_overwrites_no_idle_sequence(tiny):
    engine = kvchat.load(tiny, strategy=Backwards(), kv_dtype="f32", max_batch=4)
    first, second = engine.converse(), engine.converse()
    first.send(LONG, TEN)
    second.send(LONG[::-1], TEN)
    with first.cached():
        engine.complete("hi", TEN)
    assert_logprobs_match(tiny, asdict(second.send("more", TEN)))


def test_arguments_of_the_wrong_type_are_refused(engine):
    for call in (
        lambda: engine.converse(transcript="chat.json"),
        lambda: engine.converse(transcript=Transcript(settings={"temp": 1})).send("hi"),
        lambda: engine.converse().send("hi", {"max_tokens": 1}),
        lambda: engine.complete("hi", {"max_tokens": 1}),
        lambda: engine.decode([-1]),
    ):
        with pytest.raises(kvchat.UsageError):
            call()


def test_an_earlier_system_prompts_pages_are_adopted_again(tiny):
    chat = kvchat.load(tiny, kv_dtype="f32", max_batch=1).converse()
    replies = []
    for system in (LONG, "other " * 20, LONG):
        chat.system = system
        replies.append(chat.send("hello", TEN))
    assert replies[2].cached_tokens > len(replies[0].prompt_ids) - 16  # all its whole pages
    assert_logprobs_match(tiny, asdict(replies[2]))


def test_the_examples_in_the_docs_run(tiny, tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/python.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    Path("manual.txt").write_text(LONG)
    program = "\n".join(blocks).replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(tiny))
    exec(program, {})
    assert capsys.readouterr().out and Path("river.kv").exists()
