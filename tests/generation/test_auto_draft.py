"""Drafts are on by default, so nothing but the number of steps may differ from `draft="none"`."""

import json
from dataclasses import asdict, dataclass, replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import kvchat
from kvchat.plugin import PagedView, SlabStrategy
from kvchat_strategies.paged import Paged
from tests.generation.test_scheduler import passes_of
from tests.support import STRATEGIES, load_running_ahead, write_gemma, write_parrot

PROMPT = "the weather is fine " * 5
OPTIONS = kvchat.Options(temperature=0.05, seed=1, max_tokens=100, ignore_eos=True)
WORDS = [f"<{number}>" for number in range(30)]
ROUNDED = ("logprobs", "top_logprobs", "timings")


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return write_parrot(tmp_path_factory.mktemp("parrot"), WORDS)


def both(model, use, **settings):
    """What `use` gives by default and without drafts. The default must have kept guesses, and dropped others."""
    results, passes = [], []
    for draft in ({}, {"draft": "none"}):
        engine = kvchat.load(model, **{"kv_dtype": "f32"} | settings | draft)
        passes.append(passes_of(engine))
        results.append(use(engine))
    drafted, plain = passes
    assert len(drafted) < len(plain)
    assert sum(outputs for _, outputs in drafted) > sum(outputs for _, outputs in plain)
    return results


def assert_same(reply, expected):
    exact = [{name: value for name, value in asdict(each).items() if name not in ROUNDED} for each in (reply, expected)]
    assert exact[0] == exact[1]
    assert reply.logprobs == pytest.approx(expected.logprobs, abs=2e-4)
    likeliest = [[[top.id for top in row] for row in each.top_logprobs or ()] for each in (reply, expected)]
    assert likeliest[0] == likeliest[1]


@pytest.mark.parametrize(
    "settings",
    [
        *({"strategy": name} for name in STRATEGIES),
        *({"strategy": f"{name}:budget=64,block=16"} for name in ("streaming", "keydiff")),
        {"strategy": "snapkv:budget=64,block=32"},
        {"strategy": "block-mask-sliced:window=24,block_size=16"},
        {"quantize": "q4", "kv_dtype": "q8"},
    ],
    ids=str,
)
def test_a_chat_and_its_saved_cache_are_the_same(repetitive, tmp_path, settings):
    def chat(engine):
        chat = engine.converse()
        replies = [chat.stream(text, replace(OPTIONS, top_logprobs=2)).finish() for text in (PROMPT, "more")]
        chat.save_cache(tmp_path / "kv")
        return replies, load_file(tmp_path / "kv")

    (replies, saved), (expected, expected_saved) = both(repetitive, chat, **settings)
    for pair in zip(replies, expected):
        assert_same(*pair)
    assert saved.keys() == expected_saved.keys()
    for name, array in saved.items():
        np.testing.assert_allclose(array, expected_saved[name], atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.3}, {"frequency_penalty": 0.01, "top_p": 0.9}, {"regex": "(ab[cd]){60}", "ignore_eos": False}],
    ids=str,
)
def test_seeds_penalties_and_constraints_give_the_same_reply(repetitive, options):
    assert_same(*both(repetitive, lambda engine: engine.complete(PROMPT, replace(OPTIONS, **options))))


def test_wrong_guesses_are_not_kept_for_reuse(repetitive):
    def kept(engine):
        engine.complete(PROMPT, OPTIONS)
        return engine.strategy.usage().kept

    drafted, plain = both(repetitive, kept, strategy="paged:page_size=2")
    assert drafted == plain


def test_wrong_guesses_cost_no_page_of_a_text_that_goes_on_as_they_do(parrot):
    def cached(draft):
        engine = kvchat.load(parrot, strategy="paged:page_size=2", draft=draft, max_batch=1)
        long = engine.encode(f"a{''.join(WORDS[:20])}z" * 20, raw=True)
        for prompt, max_tokens in ((long, 1), (long[: 22 * 4 + 1], 40), (long, 1)):
            reply = engine.complete(prompt, kvchat.Options(temperature=0, max_tokens=max_tokens))
        return reply.cached_tokens

    assert cached("auto") == cached("none") > 400


def test_a_subclass_of_paged_that_drops_rows_gets_no_guesses(parrot):
    class Dropping(Paged):
        def first_held(self, sequence):
            return super().first_held(sequence)

    assert not kvchat.load(parrot, strategy=Dropping(), context=64).strategy.suits_drafts


def test_sliding_layers_compute_nothing_again(tmp_path):
    def reply(engine):
        passes = passes_of(engine)
        reply = engine.complete(PROMPT, replace(OPTIONS, temperature=0, max_tokens=300))
        assert all(tokens == outputs for tokens, outputs in passes[1:])
        return reply

    assert_same(*both(write_gemma(tmp_path, 4, sliding_layers=1), reply, strategy="paged:page_size=4"))


@pytest.mark.parametrize(
    ("options", "context", "said", "reason"),
    [
        ({}, 200, 30, "stop"),
        ({"stop": ["<19><2"]}, 200, 19, "stop"),
        ({"max_tokens": 19}, 200, 19, "length"),
        ({}, 50, 19, "length"),
    ],
)
def test_a_reply_ends_amid_right_guesses(parrot, options, context, said, reason):
    engine = kvchat.load(parrot, context=context, strategy="static-masked:align=right")
    prompt = engine.encode("".join(WORDS) + "a", raw=True)[-31:]
    passes = passes_of(engine)
    reply = engine.complete(prompt, kvchat.Options(temperature=0, **options))
    assert reply.text == "".join(WORDS[:said]) and reply.finish_reason == reason
    assert len(passes) < said * 2 / 3


def test_a_batch_drafts_no_more_than_one_pass_holds(parrot):
    class Narrow(Paged):
        max_pass_tokens = 24

    engine = kvchat.load(parrot, strategy=Narrow(), max_batch=8)
    passes = passes_of(engine)
    replies = engine.complete_many(["".join(WORDS)], kvchat.Options(temperature=0), samples=8)
    assert [reply.text for reply in replies] == ["".join(WORDS)] * 8
    assert (24, 24) in passes and len(passes) < 32


def test_a_reply_that_is_closed_ends_where_its_reader_stands_and_so_does_its_cache(parrot, tmp_path):
    engine = kvchat.load(parrot)
    chat = engine.converse()
    with chat.stream("".join(WORDS), kvchat.Options(temperature=0)) as stream:
        read = [next(stream) for _ in range(28)]
        assert stream.is_done
    reply = stream.completion
    assert read == WORDS[:28] and reply.text == "".join(read) and reply.finish_reason == "interrupted"
    chat.save_cache(tmp_path / "kv")
    assert engine.load_cache(tmp_path / "kv") == reply.prompt_ids + reply.token_ids


def test_the_command_line_drafts_by_default(cli, parrot, monkeypatch):
    widths = []
    reserve = Paged.reserve
    monkeypatch.setattr(Paged, "reserve", lambda self, span: widths.append(span.outputs) or reserve(self, span))
    for command, text, stdin in (("complete", ["".join(WORDS)], ""), ("chat", [], "".join(WORDS))):
        widths.clear()
        result = cli(command, *text, "-m", parrot, "--json", stdin=stdin)
        assert json.loads(result.out)["text"] == "".join(WORDS) and max(widths) > 1


@dataclass(eq=False)
class Slabs(SlabStrategy):
    def select(self, spans, window):
        table = np.array([[span.sequence.seat] for span in spans], np.int32)
        lengths = np.array([span.stop for span in spans], np.int32)
        return PagedView(self.context, table, lengths, [len(span.tokens) for span in spans], window)


class Stepping(Slabs):
    def step(self, sequences, tokens):
        return super().step(sequences, tokens)


class Approximate(Paged):
    approximate = True


class Dropping(Slabs):
    def first_held(self, sequence):
        return 0


def is_drafting(engine):
    passes = passes_of(engine)
    assert engine.complete("".join(WORDS), kvchat.Options(temperature=0)).text == "".join(WORDS)
    return max(outputs for _, outputs in passes) > 1


@pytest.mark.parametrize("plugin", [Stepping, Approximate, Dropping])
def test_a_plugin_that_could_tell_gets_guesses_only_on_request(parrot, plugin, caplog):
    assert is_drafting(kvchat.load(parrot, strategy=plugin(), draft="lookup"))
    engine = kvchat.load(parrot, strategy=Slabs())
    assert is_drafting(engine)
    engine.switch_strategy(plugin())
    assert not is_drafting(engine) and not caplog.records


def test_a_gpu_gets_guesses_only_on_request(parrot):
    assert is_drafting(load_running_ahead(parrot, draft="lookup"))
    assert not is_drafting(load_running_ahead(parrot))


def test_guesses_do_not_fill_a_plugin_s_pool(parrot):
    class Pooled(Slabs):
        def reserve(self, span):
            if span.stop > len(prompt) + 10:
                raise kvchat.CacheFullError("The pool is full.")

    engine = kvchat.load(parrot, strategy=Pooled())
    prompt = engine.encode("".join(WORDS))
    assert engine.complete(prompt, kvchat.Options(temperature=0, stop=["<10>"])).text == "".join(WORDS[:10])
    with pytest.raises(kvchat.CacheFullError, match="pool"):
        engine.complete(prompt, kvchat.Options(temperature=0))
