import gc
import random
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace

import pytest

import kvchat
from kvchat import Options
from tests.support import STRATEGIES, assert_logprobs_match, exhaustive, load_running_ahead, write_gemma

SEEDED = Options(max_tokens=12, ignore_eos=True, seed=3, temperature=1)
LONG = "the weather in the north, 12 345 END. " * 50  # about three chunks
POISON = "~~~"


def passes_of(engine):
    """Each pass through the model, as its numbers of tokens and of outputs."""
    manager, seen = engine.strategy.cache_manager, []
    forward = manager.forward
    manager.forward = lambda plan: seen.append((len(plan.tokens), len(plan.outputs))) or forward(plan)
    return seen


def poison(engine, how):
    """Whatever has POISON in its prompt gives NaN, or raises."""
    prefill = engine.strategy.prefill

    def poisoned(sequences, rows):
        guilty = [POISON in engine.decode(sequence.tokens + row) for sequence, row in zip(sequences, rows)]
        if how == "raise" and any(guilty):
            raise RuntimeError("poisoned")
        logits = prefill(sequences, rows)
        logits[guilty] = float("nan")
        return logits

    engine.strategy.prefill = poisoned


@pytest.mark.parametrize("strategy", ["paged", *map(exhaustive, STRATEGIES[1:])])
def test_a_seed_gives_one_reply_through_every_entry_point_alone_and_among_others(tiny, cli, strategy):
    settings = {"strategy": strategy, "kv_dtype": "f32", "max_batch": 4}
    expected = kvchat.load(tiny, **settings).complete("hello", SEEDED)
    assert_logprobs_match(tiny, asdict(expected))
    entry_points = [
        lambda engine: engine.complete("hello", SEEDED),
        lambda engine: engine.stream("hello", SEEDED).finish(),
        lambda engine: list(engine.complete_many([LONG, "hello", "hi"], SEEDED))[1],
        lambda engine: next(engine.complete_many(["hello"], SEEDED, samples=3)),
        lambda engine: engine.converse().send("hello", SEEDED),
    ]
    for draft in ("none", "lookup", str(tiny)):
        engine = kvchat.load(tiny, draft=draft, **settings)
        for others in (0, 2):
            for entry_point in entry_points:
                streams = [engine.stream(f"other {n}", replace(SEEDED, max_tokens=99)) for n in range(others)]
                assert entry_point(engine).token_ids == expected.token_ids
                del streams
    flags = ["-s", strategy, "--kv-dtype", "f32", "-n", 12, "--ignore-eos", "--seed", 3, "--temp", 1, "--json"]
    for command in (["complete"], ["complete", "--batch", "-"], ["chat"]):
        assert cli(*command, *flags, stdin="hello").objects[0]["token_ids"] == expected.token_ids


def test_open_streams_share_their_steps(engine):
    seen = passes_of(engine)
    streams = [engine.stream(f"prompt {number}", SEEDED) for number in range(4)]
    assert [len(stream.finish().token_ids) for stream in streams] == [12] * 4
    assert seen[1:] == [(4, 4)] * 11


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_running_reply_waits_for_one_chunk_of_a_long_prompt(tiny, parrot, strategy):
    model = parrot("tick ", "tock ", endless=True)
    engine = kvchat.load(model, strategy=strategy, context=4500, max_batch=2, draft="none")
    running = engine.stream("go")
    next(running)
    seen = passes_of(engine)
    arriving = engine.stream("x" * 4000, SEEDED, raw=True)
    while arriving.progress[0] < 4000:
        seen.clear()
        next(running)
        (prefilled, _), (decoded, _) = seen
        assert prefilled <= 256 and decoded <= 2


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one(engine):
    long = engine.stream(LONG, SEEDED)
    engine.complete("hi", replace(SEEDED, max_tokens=1))
    cached, total = long.progress
    assert cached <= 256 < total


@pytest.mark.parametrize("how", ["nan", "raise"])
def test_a_request_fails_alone(engine, how):
    expected = engine.complete("hello", SEEDED).token_ids
    poison(engine, how)
    bad, good = engine.stream(POISON, SEEDED), engine.stream("hello", SEEDED)
    assert good.finish().token_ids == expected
    with pytest.raises(kvchat.ModelError if how == "nan" else RuntimeError):
        bad.finish()
    assert bad.error and not engine.strategy.sequences


def test_a_batch_goes_on_after_nan_or_a_template_that_breaks(tiny):
    template = "{{ messages[0].content }}{% if messages[0].content == 'break' %}{{ 1 / 0 }}{% endif %}"
    engine = kvchat.load(tiny, chat_template=template, max_batch=3)
    poison(engine, "nan")
    results = list(engine.complete_many(["a", POISON, "break", "b"], SEEDED, samples=2))
    assert [isinstance(result, kvchat.UsageError) for result in results] == [False, False, True, True, False, False]
    assert "NaN" in str(results[2]) and "template failed" in str(results[3])


def test_streams_take_turns_at_one_seat(tiny):
    engine = kvchat.load(tiny, kv_dtype="f32", max_batch=1)
    options = replace(SEEDED, max_tokens=60)
    expected = [engine.complete(prompt, options).text for prompt in ("one", "two")]
    seen = passes_of(engine)
    streams, texts = [engine.stream(prompt, options) for prompt in ("one", "two")], ["", ""]
    for _ in range(61):
        texts = [text + next(stream, "") for text, stream in zip(texts, streams)]
    assert texts == expected
    assert sum(tokens > 1 for tokens, _ in seen) == 2, "a change of turn computes a text again"


@pytest.mark.parametrize(
    ("load", "settings"),
    [
        *((kvchat.load, {"strategy": name}) for name in (*STRATEGIES, "snapkv:budget=40,block=8")),
        (kvchat.load, {"kv_dtype": "q4"}),
        (load_running_ahead, {"strategy": "paged"}),
        (load_running_ahead, {"strategy": "snapkv:budget=40,block=8"}),
    ],
)
def test_replies_that_keep_losing_their_seats_end_the_same_and_are_not_computed_again(tiny, load, settings):
    engine = load(tiny, **{"kv_dtype": "f32", "max_batch": 2} | settings)
    prompts = [LONG[:400], "hi " * 30, "the user " * 30, "END " * 30]  # each is read in 16 bits, alone or not
    options = [replace(SEEDED, cache_salt=prompt) for prompt in prompts]
    expected = [engine.complete(*each) for each in zip(prompts, options)]
    engine.strategy.forget()
    seen = passes_of(engine)
    streams = [engine.stream(*each) for each in zip(prompts, options)]
    chance = random.Random(0)
    most_paused = 0
    while not all(stream.is_done for stream in streams):
        order = chance.sample(streams, len(streams))
        engine.advance(order)
        engine.advance(order)
        most_paused = max(most_paused, engine.paused_bytes)
    for stream, alone in zip(streams, expected):
        assert stream.finish().token_ids == alone.token_ids
        assert stream.completion.logprobs == pytest.approx(alone.logprobs, abs=1e-3)
    assert most_paused and not engine.paused_bytes
    needed = sum(len(reply.prompt_ids + reply.token_ids) for reply in expected)
    assert sum(tokens for tokens, _ in seen) <= needed + 16  # a GPU's step ahead is lost, and so are snapkv's queries


@pytest.mark.parametrize("load", [kvchat.load, load_running_ahead])
def test_replies_that_change_places_in_every_round_still_end(tiny, load):
    engine = load(tiny, max_batch=1)
    streams = [engine.stream(prompt, SEEDED) for prompt in "ab"]
    for _ in range(2 * 12 * 4):
        streams.reverse()
        engine.advance(streams)
    assert all(stream.is_done for stream in streams)


def test_an_open_stream_is_collected_with_its_engine_in_silence(tiny, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (complaints := []).append)
    cycle = [kvchat.load(tiny).stream("hi", SEEDED)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    assert not complaints


def test_without_room_for_a_copy_a_reply_is_computed_again_only_once(tiny):
    engine = kvchat.load(tiny, strategy="static-masked", kv_dtype="f32", max_batch=1, context=100)
    options = replace(SEEDED, max_tokens=30)
    prompts = [[token] * 60 for token in (5, 6, 7)]
    expected = [engine.complete(prompt, options).token_ids for prompt in prompts]
    engine.strategy.forget()
    seen = passes_of(engine)
    streams = [engine.stream(prompt, options) for prompt in prompts]
    while not all(stream.is_done for stream in streams):
        streams.append(streams.pop(0))
        engine.advance(streams)
        engine.advance(streams)
        assert engine.paused_bytes <= 100 * engine.strategy.cache_manager.slot_bytes
    assert sorted(stream.finish().token_ids for stream in streams) == sorted(expected)
    assert 3 < sum(tokens > 1 for tokens, _ in seen) <= 6


def test_a_closed_stream_holds_only_what_was_read(engine):
    alone = engine.stream("hello", SEEDED)
    next(alone)
    alone.close()
    overtaken = engine.stream("hello", SEEDED)
    next(overtaken)
    engine.complete("another", replace(SEEDED, max_tokens=30))
    overtaken.close()
    assert overtaken.completion.finish_reason == "interrupted"
    assert overtaken.completion.token_ids == alone.completion.token_ids
    assert overtaken.completion.text == alone.completion.text


def test_the_users_sequences_come_first_and_are_never_closed(engine):
    expected = engine.complete("hello", SEEDED).text
    stream = engine.stream("hello", SEEDED)
    text = next(stream)
    own = [engine.strategy.open() for _ in range(4)]
    with pytest.raises(kvchat.CacheFullError, match="max_batch"):
        engine.complete("hi", SEEDED)
    engine.strategy.close(own.pop())
    assert text + "".join(stream) == expected
    assert engine.strategy.sequences == own


def test_abandoned_streams_do_not_pile_up_behind_one_seat(tiny):
    engine = kvchat.load(tiny, max_batch=1)
    for _ in range(5):
        engine.stream("never read", SEEDED)
        engine.complete("hello", SEEDED)
    assert not engine._frontend.scheduler.waiting


def test_a_stream_whose_sequence_the_user_closes_goes_on(engine):
    expected = engine.complete("hello", SEEDED).text
    stream = engine.stream("hello", SEEDED)
    text = next(stream)
    engine.strategy.close(*engine.strategy.sequences)
    assert engine.complete("hello", SEEDED).text == text + "".join(stream) == expected


class Machine:
    """Does random things to one engine, and checks every reply against an engine that does nothing else."""

    def __init__(self, model, strategy, draft, seed, ahead):
        self.random = random.Random(seed)
        self.solo = kvchat.load(model, strategy=strategy, kv_dtype="f32", max_batch=1, draft="none")
        load = load_running_ahead if ahead else kvchat.load
        self.engine = load(model, strategy=strategy, kv_dtype="f32", max_batch=3, draft=draft)
        self.scheduler = self.engine._frontend.scheduler
        self.streams, self.own, self.checked = [], {}, 0
        poison(self.engine, self.random.choice(["nan", "raise"]))

    def prompt(self):
        return LONG[: self.random.choice([3, 40, 40, 700])] + self.random.choice("abc")

    def options(self):
        stop = self.random.choice([(), ("e",)])
        return replace(SEEDED, seed=self.random.randrange(99), max_tokens=self.random.randrange(1, 40), stop=stop)

    def check(self, reply, prompt, options):
        self.solo.strategy.forget()
        expected = self.solo.complete(prompt, options)
        count = len(reply.token_ids) if reply.finish_reason == "interrupted" else None
        assert reply.token_ids == expected.token_ids[:count]
        assert reply.logprobs == pytest.approx(expected.logprobs[:count], abs=1e-3)
        assert count is not None or reply.text == expected.text
        self.checked += 1

    def pop_stream(self):
        return self.streams.pop(self.random.randrange(len(self.streams)))

    def submit(self):
        prompt, options = self.prompt(), self.options()
        self.streams.append((self.engine.stream(prompt, options), prompt, options))

    def step(self):
        with self.engine.strategy.model.lock:
            self.scheduler.step()

    def read(self):
        next(self.random.choice(self.streams)[0], None)

    def finish(self):
        stream, *request = self.pop_stream()
        self.check(stream.finish(), *request)

    def cancel(self):
        stream, *request = self.pop_stream()
        stream.close()
        self.check(stream.completion, *request)

    def abandon(self):
        self.pop_stream()

    def fail(self):
        with pytest.raises((kvchat.ModelError, RuntimeError), match=r"NaN|poisoned"):
            self.engine.complete(self.prompt() + POISON, self.options())

    def interrupt(self):
        """Ctrl-C during a step, or after it and before its logits are used."""
        manager = self.engine.strategy.cache_manager
        name = self.random.choice(["forward", "step_ahead" if manager.can_step_ahead else "step"])
        original = getattr(manager, name)

        def interrupted(*arguments):
            original(*arguments)
            raise KeyboardInterrupt

        setattr(manager, name, interrupted)
        with suppress(KeyboardInterrupt):
            self.step()
        setattr(manager, name, original)

    def samples(self):
        prompt, options = self.prompt(), self.options()
        self.check(next(self.engine.complete_many([prompt], options, samples=3)), prompt, options)

    def use_the_cache(self):
        strategy = self.engine.strategy
        if len(self.own) == 2 or (self.own and self.random.random() < 0.5):
            sequence, tokens = self.own.popitem()
            assert sequence.tokens == tokens
            strategy.close(sequence)
        else:
            sequence = strategy.open()
            self.own[sequence] = [5, 6, self.random.randrange(7, 90)]
            strategy.prefill([sequence], [self.own[sequence]])

    def count_seats_and_pages(self):
        manager = self.engine.strategy.cache_manager
        seats = manager.seats
        assert set(seats.open) == {*self.own, *seats.lent} and set(seats.lent) <= set(self.scheduler.running.values())
        for group in manager.placements if self.engine.strategy.name == "paged" else ():
            held = Counter(page for each in seats.open + seats.idle for page in group.tables[each.seat].pages)
            assert held == group.pool.holders and not held.keys() & group.pool.kept.keys()

    def run(self, actions):
        anytime = [*[self.submit] * 4, *[self.step] * 3, self.fail, self.interrupt, self.samples, self.use_the_cache]
        with_a_stream = [*[self.read] * 4, self.finish, self.cancel, self.abandon]
        for _ in range(actions):
            self.random.choice(anytime + with_a_stream if self.streams else anytime)()
            self.count_seats_and_pages()
        while self.streams:
            self.finish()
        for sequence in self.own:
            self.engine.strategy.close(sequence)
        self.own.clear()
        self.step()
        self.count_seats_and_pages()


@pytest.mark.parametrize(
    ("strategy", "draft", "ahead", "slides"),
    [
        ("paged", "none", False, False),
        ("paged", "lookup", False, True),
        ("paged", "none", True, False),
        ("snapkv:budget=64", "none", False, False),
        ("static-masked", "lookup", False, False),
        exhaustive("keydiff:budget=64", "itself", False, True),
        exhaustive("streaming:budget=64", "none", True, False),
        exhaustive("paged", "none", True, True),
        exhaustive("paged", "itself", False, True),
        exhaustive("static-masked", "none", True, True),
        exhaustive("block-mask-sliced", "none", False, False),
    ],
)
@pytest.mark.slow
@pytest.mark.usefixtures("eager_drafts")
def test_nothing_leaks_and_each_reply_equals_its_solo_run(tiny, tmp_path, strategy, draft, ahead, slides):
    model = write_gemma(tmp_path, window=8, sliding_layers=1) if slides else tiny
    machine = Machine(model, strategy, draft.replace("itself", str(model)), f"{strategy} {draft} {ahead}", ahead)
    machine.run(actions=150)
    cache = machine.engine.strategy
    assert machine.checked > 20
    assert not machine.scheduler.waiting and not machine.scheduler.running
    cache.forget()
    assert not any(asdict(cache.usage()).values())
    assert sorted(cache.open().seat for _ in range(3)) == [0, 1, 2]
