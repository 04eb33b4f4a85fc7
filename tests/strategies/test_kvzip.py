"""kvzip against a plain version of it, and what it is for: one document, many questions."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

import kvchat
from kvchat import Options
from kvchat.cache import blocks, snapshot
from kvchat.core.attachments import quoted
from kvchat.system.block_store import wait_for_writes
from kvchat.testing import CHECKS, FORGETTING_CHECKS
from kvchat_strategies.kvzip import KVzip
from tests.strategies.kvzip_oracle import kvzip_logprobs
from tests.support import (
    BACKENDS,
    assert_logprobs_match,
    exhaustive,
    load_running_ahead,
    random_ids,
    write_checkpoint,
    write_gemma,
)

SPEC = "kvzip:keep=0.3,block=64,recent=4"
IDS = random_ids(200)
BRIEF = Options(temperature=0, max_tokens=4, ignore_eos=True)


def document(days):
    return quoted("notes.txt", " ".join(f"on day {day * 37 % 101} it is fine." for day in range(days))) + "\n\n"


SHORT = document(10)
LONG = document(40)  # enough for the disk


def load(model, strategy=SPEC, **settings):
    return kvchat.load(model, strategy=strategy, **{"kv_dtype": "f32"} | settings)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("gemma"), window=24, sliding_layers=2)


@pytest.fixture
def scored(monkeypatch):
    """The length of the text at each scoring."""
    lengths = []
    score = KVzip.score

    def noting(self, held):
        if held.layer == len(self.model.layers) - 1:
            lengths.append(int(held.indices.max()) + 1)
        return score(self, held)

    monkeypatch.setattr(KVzip, "score", noting)
    return lengths


def assert_same(reply, expected):
    assert reply.token_ids == expected.token_ids
    assert reply.logprobs == pytest.approx(expected.logprobs, abs=2e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", ["tiny", "gemma"])
def test_it_equals_its_plain_version(request, model, backend):
    model = request.getfixturevalue(model)
    strategy = load(model, backend=backend).strategy
    strategy.model.backend.chunk = 50  # a trial takes several passes
    sequence = strategy.open()
    sequence.file_ends = (10, 110, 120)
    sequence.protected = 9
    pieces = [strategy.step([sequence], [piece.tolist()])[0] for piece in np.split(np.array(IDS), [63, 64, 65, 66])]
    expected = kvzip_logprobs(model, IDS, [64, 110, 174], keep=0.3, recent=4, protected=9)
    torch.testing.assert_close(torch.cat(pieces).log_softmax(-1), expected, atol=2e-4, rtol=0)


def test_the_trial_runs_again_after_the_gap(tiny):
    found = []
    for gap in (0, 300):
        strategy = load(tiny, f"{SPEC},gap={gap}").strategy
        found.append(strategy.step([strategy.open()], [IDS[:100]])[0].log_softmax(-1))
        expected = kvzip_logprobs(tiny, IDS[:100], [64], keep=0.3, recent=4, gap=gap)
        torch.testing.assert_close(found[-1], expected, atol=2e-4, rtol=0)
    assert not torch.allclose(*found, atol=0.01)


@pytest.mark.parametrize("kv_dtype", ["f16", "q8", "q4"])
def test_the_native_kernels_weigh_rounded_rows_as_torch_does(tiny, kv_dtype, monkeypatch):
    found = []
    monkeypatch.setattr(KVzip, "score", lambda self, held: found.append(held.weights) or held.indices)
    for backend in BACKENDS:
        strategy = load(tiny, "kvzip:block=150", backend=backend, kv_dtype=kv_dtype).strategy
        strategy.prefill([strategy.open()], [IDS])
    np.testing.assert_allclose(found[0], found[2], atol=0.02)  # the first layer's, before errors add up
    assert found[0].std() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS + FORGETTING_CHECKS)
@pytest.mark.parametrize("backend", ["native", exhaustive("torch")])
def test_conformance(backend, check):
    check("kvzip", backend)


@pytest.mark.parametrize("strategy", ["kvzip", "kvzip:keep=1,block=16"])
def test_a_short_text_and_keep_1_are_exact(tiny, strategy, scored):
    reply = load(tiny, strategy).complete(SHORT + "why?", BRIEF)
    assert_logprobs_match(tiny, asdict(reply))
    assert not reply.forgotten_tokens and not scored


def test_the_bytes_are_freed_and_forks_share_the_rest(tiny):
    strategy = load(tiny, "kvzip:keep=0.25,block=256").strategy
    slot = strategy.cache_manager.slot_bytes
    sequence = strategy.open()
    strategy.prefill([sequence], [random_ids(769)])
    usage = strategy.usage()
    assert usage.used == usage.read == (4 + 764 // 4 + 1) * slot
    assert usage.reserved < usage.used + 16 * slot
    strategy.step([strategy.fork(sequence)], [[5]])
    assert strategy.usage().reserved <= usage.reserved + 32 * slot


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_memory_goes_back_to_the_system(tmp_path, backend):
    import psutil

    wide = write_checkpoint(tmp_path, head_dim=512, num_attention_heads=8, num_key_value_heads=8)
    strategy = load(wide, "kvzip:keep=0.1,block=512", backend=backend, max_batch=1).strategy
    strategy.trial = lambda tokens, start: []
    sequence = strategy.open()
    strategy.prefill([sequence], [random_ids(512)])
    whole = strategy.usage().used
    before = psutil.Process().memory_info().rss
    strategy.cache_manager.make_room(sequence)
    assert before - psutil.Process().memory_info().rss > whole / 2


@pytest.mark.parametrize("model", ["tiny", "gemma"])
def test_only_the_first_question_about_a_file_scores_it(request, model, scored):
    model = request.getfixturevalue(model)
    questions = [SHORT + question for question in ("why?", "and when is that?", "who says so?")]
    expected = [load(model).complete(question, BRIEF) for question in questions]
    once = scored[: len(scored) // 3]
    assert 0 < len(expected[0].prompt_ids) - once[-1] < 25  # right before the question

    for max_batch in (1, 3):  # one after another, and all at once
        scored.clear()
        engine = load(model, max_batch=max_batch)
        for reply, alone in zip(engine.complete_many(questions, BRIEF), expected):
            assert_same(reply, alone)
        assert scored == once
    # This reply is compressed too, and the file's rows outlast that.
    engine.complete(questions[0], replace(BRIEF, max_tokens=150))
    scored.clear()
    assert_same(engine.complete(questions[1], BRIEF), expected[1])
    assert not scored
    assert not engine.complete(questions[1], replace(BRIEF, cache_salt="other")).cached_tokens


def test_the_same_ids_without_a_file_are_compressed_elsewhere(tiny):
    engine = load(tiny)
    with_file = engine.complete(SHORT + "why?", BRIEF)
    assert_same(engine.complete(with_file.prompt_ids, BRIEF), load(tiny).complete(with_file.prompt_ids, BRIEF))
    assert_same(engine.complete(SHORT + "why?", BRIEF), with_file)


def test_a_saved_text_whose_stretch_was_put_off_is_not_compressed_without_a_trial(tiny, tmp_path):
    first = load(tiny).strategy
    sequence = first.open()
    sequence.file_ends = (155,)
    first.prefill([sequence], [IDS[:150]])
    engine = load(tiny)
    saved = snapshot.take(first.cache_manager.placements, sequence)
    assert engine.strategy.cache_manager.load(saved, None, None, None) == 128
    assert_same(engine.complete(IDS, BRIEF), load(tiny).complete(IDS, BRIEF))


def test_a_trial_that_was_given_up_leaves_nothing_behind(tiny):
    engine = load(tiny, max_batch=1)
    engine.strategy.model.backend.chunk = 32
    ids = engine.encode(document(4) + "why?")
    assert 64 + 25 < len(ids) < 96 + 20
    stream = engine.stream(ids, BRIEF)
    for _ in range(3):
        engine.advance([stream])
    stream.close()
    assert_same(*(each.complete(document(4) + "why?", BRIEF) for each in (engine, load(tiny))))


def test_no_later_turn_has_a_stretch_scored_again(gemma, scored):
    chat = load(gemma).converse()
    for days in (0, 3, 0, 1, 0, 0, 5, 1, 2, 0):
        chat.send(document(days) + "so?", replace(BRIEF, max_tokens=1))
    assert scored == sorted(set(scored))


def test_groups_adopt_only_what_all_of_them_can(gemma):
    class Split(KVzip):
        def split(self, group):
            return group.split_by(lambda spec: spec.window)[::-1]

    strategy = load(gemma, Split(keep=0.3, block=64, recent=4)).strategy
    first, second = strategy.open(), strategy.open()
    strategy.prefill([first, second], [IDS, IDS[:30]])
    expected = kvzip_logprobs(gemma, IDS[:100], [64], keep=0.3, recent=4)[-1:]
    torch.testing.assert_close(strategy.prefill([second], [IDS[30:100]]).log_softmax(-1), expected, atol=2e-4, rtol=0)


def test_a_chat_takes_turns_back_and_is_resumed_without_scoring_its_file_again(tiny, scored, tmp_path):
    chat = load(tiny).converse()
    chat.send("hello", BRIEF)
    file_end = len(chat.send(SHORT + "why?", BRIEF).prompt_ids) - 25
    chat.send("go on", replace(BRIEF, max_tokens=90))
    chat.undo()
    scored.clear()
    reply = chat.send("stop", BRIEF)
    chat.save_cache(tmp_path / "chat.kv")
    engine = load(tiny)
    resumed = engine.converse(transcript=chat.transcript)
    resumed.load_cache(tmp_path / "chat.kv")
    assert engine.complete(chat.messages[:3], BRIEF).cached_tokens >= file_end
    resumed.undo()
    assert_same(resumed.send("stop", BRIEF), reply)
    assert all(length > file_end + 25 for length in scored)
    assert_same(load(tiny).complete(chat.messages[:-1], BRIEF), reply)


@pytest.mark.slow
def test_batches_samples_drafts_and_running_ahead(repetitive):
    options = Options(temperature=0.3, seed=1, max_tokens=80, ignore_eos=True)
    prompts = ["the weather is fine " * 25, "hi", SHORT + "why?"]

    def replies(engine):
        return list(engine.complete_many(prompts, options, samples=2))

    alone = replies(load(repetitive, max_batch=1, draft="none"))
    assert all(reply.forgotten_tokens for reply in alone)
    for engine in (
        load(repetitive, max_batch=3, draft="lookup"),
        load(repetitive, max_batch=2, draft=str(repetitive)),
        load_running_ahead(repetitive, strategy=SPEC, kv_dtype="f32", max_batch=3),
    ):
        for reply, expected in zip(replies(engine), alone, strict=True):
            assert_same(reply, expected)


def test_other_replies_go_on_during_a_trial(tiny):
    engine = load(tiny, "kvzip:block=400")
    engine.strategy.model.backend.chunk = 50
    passes = []
    cache = engine.strategy.cache_manager
    forward = cache.forward
    cache.forward = lambda plan: passes.append(len(plan.tokens)) or forward(plan)
    streams = [engine.stream("hi", replace(BRIEF, max_tokens=40)), engine.stream(random_ids(420), BRIEF)]
    for _ in range(25):
        passes.clear()
        engine.advance(streams)
        assert sum(passes) <= 2 * 50 + 24
    assert streams[1].finish().forgotten_tokens


def test_the_time_left_counts_the_trials(tiny):
    engine = load(tiny, "kvzip:block=256")
    stream = engine.stream(random_ids(600), BRIEF)
    engine.advance([stream])
    (request,) = engine._frontend.scheduler.running
    assert engine.progress.seconds_left == pytest.approx(request.prefill_s * (600 + 2 * 512 - 256) / 256)


def test_ctrl_c_in_a_trial_changes_nothing(tiny):
    strategy = load(tiny).strategy
    strategy.model.backend.chunk = 30
    first, second = strategy.open(), strategy.open()
    second.salt = "apart"
    strategy.prefill([first, second], [IDS[:64]] * 2)
    cache = strategy.cache_manager
    forward = cache.forward
    runs = iter((forward, None))
    cache.forward = lambda plan: next(runs)(plan)
    with pytest.raises(TypeError):
        strategy.step([first], [[5]])
    cache.forward = forward
    assert len(first) == 64 and not first.forgotten
    torch.testing.assert_close(*strategy.step([first, second], [[5], [5]]))


@pytest.mark.parametrize(
    ("model", "kv_dtype", "backend"), [("tiny", "bf16", "torch"), ("tiny", "q4", "native"), ("gemma", "f32", "native")]
)
def test_a_new_process_reads_one_snapshot(request, model, kv_dtype, backend, scored, home, monkeypatch):
    monkeypatch.setattr(blocks, "_AT_ONCE", 5000)
    model = request.getfixturevalue(model)

    def ask(question, strategy="kvzip:block=256", **changes):
        scored.clear()
        reply = load(model, strategy, disk_cache=True, kv_dtype=kv_dtype, backend=backend).complete(
            LONG + question, replace(BRIEF, **changes)
        )
        wait_for_writes()
        return reply

    first = ask("why?")
    file_end = scored[-1]
    (stored,) = home.glob("cache/prompts/*/blocks/*")
    assert b"tokens" not in stored.read_bytes()
    assert ask("when?").cached_tokens == file_end and not scored
    again = ask("why?")
    assert again.token_ids == first.token_ids and again.logprobs == pytest.approx(first.logprobs, abs=2e-3)
    assert not ask("why?", "kvzip:block=256,keep=0.5").cached_tokens
    assert not ask("why?", cache_salt="other").cached_tokens

    stored.write_bytes(stored.read_bytes()[:-1])
    assert not ask("why?").cached_tokens
    assert ask("why?").cached_tokens == file_end


@pytest.mark.parametrize(
    ("spec", "word"),
    [("kvzip:keep=0", "above 0"), ("kvzip:keep=nan", "above 0"), ("kvzip:block=64,recent=40", "half the block")],
)
def test_options_that_cannot_work_are_refused(cli, spec, word):
    cli("complete", "hi", "-s", spec).assert_refused(2, word)


def test_a_model_with_only_sliding_layers_is_refused(tmp_path):
    with pytest.raises(kvchat.UsageError, match="without a sliding window"):
        load(write_checkpoint(tmp_path, "mistral", sliding_window=32))


def test_the_chat_draws_each_head_s_share(cli):
    outcome = cli("chat", "-s", SPEC, "-n", 2, stdin="the weather is fine " * 60 + "\n/cache")
    assert outcome.status == 0 and "Each head holds from" in outcome.err and "layer 1" in outcome.err
