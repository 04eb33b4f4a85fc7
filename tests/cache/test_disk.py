"""The prefix cache on disk. Each engine stands for a process: it has nothing in memory."""

import errno
import random
import shutil
import stat
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import kvchat
from kvchat.system import block_store
from kvchat.system.block_store import wait_for_writes
from tests.support import BACKENDS, STRATEGIES, assert_logprobs_match, edit_json, random_ids, write_gemma

BRIEF = kvchat.Options(temperature=0, max_tokens=3, ignore_eos=True)
TEXT = random_ids(600)
WHOLE_BLOCKS = 576
GROWING = Path(__file__).parents[2] / "examples/growing/kvchat_growing.py"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("gemma"), window=24, sliding_layers=2)


@pytest.fixture
def blocks(home):
    def listed():
        wait_for_writes()
        return sorted(home.glob("cache/prompts/*/blocks/*"), key=lambda path: int(path.name.rpartition("-")[2]))

    return listed


def load(model, **settings):
    return kvchat.load(model, **{"disk_cache": True, "kv_dtype": "f32", "max_batch": 1} | settings)


def ask(model, ids=TEXT, options=BRIEF, **settings):
    return load(model, **settings).complete(ids, options)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", ["tiny", "gemma"])
def test_any_exact_strategy_goes_on_from_any_block(request, model, backend, strategy):
    model = request.getfixturevalue(model)
    assert ask(model).cached_tokens == 0
    for shared, expected in ((600, WHOLE_BLOCKS), (330, 320)):
        reply = ask(model, TEXT[:shared] + random_ids(620 - shared, seed=shared), backend=backend, strategy=strategy)
        assert reply.cached_tokens == expected
        assert_logprobs_match(model, asdict(reply))


@pytest.mark.parametrize("strategy", ["static-masked", "keydiff:budget=700"])
def test_paged_reads_what_another_strategy_wrote(gemma, strategy):
    ask(gemma, strategy=strategy)
    reply = ask(gemma, TEXT[:WHOLE_BLOCKS])
    assert reply.cached_tokens == WHOLE_BLOCKS - 1
    assert_logprobs_match(gemma, asdict(reply))


@pytest.mark.parametrize("kv_dtype", ["f16", "bf16", "q8", "q4"])
def test_each_cache_type_comes_back_as_it_was(tiny, kv_dtype):
    engine = load(tiny, kv_dtype=kv_dtype)
    engine.complete(TEXT, BRIEF)
    from_memory = engine.complete(TEXT[:WHOLE_BLOCKS] + TEXT[:9], BRIEF)
    from_disk = ask(tiny, TEXT[:WHOLE_BLOCKS] + TEXT[:9], kv_dtype=kv_dtype)
    assert from_disk.cached_tokens == from_memory.cached_tokens == WHOLE_BLOCKS
    assert from_disk.logprobs == from_memory.logprobs


@pytest.mark.parametrize("strategy", ["streaming:budget=200", "snapkv:budget=256"])
def test_a_cache_that_forgets_is_served_until_its_first_eviction(tiny, blocks, strategy):
    cold = ask(tiny, strategy=strategy)
    assert len(blocks()) == int(strategy.rpartition("=")[2]) // 32
    assert_logprobs_match(tiny, asdict(ask(tiny)))
    warm = ask(tiny, strategy=strategy)
    assert 190 <= warm.cached_tokens <= 256
    assert warm.logprobs == pytest.approx(cold.logprobs, abs=1e-4)


def test_another_mask_neither_reads_nor_writes(tiny, blocks):
    cold = ask(tiny, strategy="block-mask-sliced:window=50")
    assert not blocks()
    ask(tiny)
    assert ask(tiny, strategy="block-mask-sliced:window=50").logprobs == cold.logprobs


def test_a_faulty_plugin_spoils_nobody_and_its_repair_counts(tiny, tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(GROWING.read_text().replace("(window, self.recent)", "(window, 9)"))
    ask(tiny, strategy=f"{path}:Growing")
    assert ask(tiny, strategy=f"{path}:Growing").cached_tokens == WHOLE_BLOCKS
    path.write_text(GROWING.read_text())
    for strategy, expected in ((f"{path}:Growing", 0), ("paged", 0), (f"{GROWING}:Growing", WHOLE_BLOCKS)):
        reply = ask(tiny, strategy=strategy)
        assert reply.cached_tokens == expected
        assert_logprobs_match(tiny, asdict(reply))


@pytest.mark.parametrize("through_a_file", [False, True])
def test_a_plugin_s_rows_do_not_become_a_built_in_strategy_s(tiny, tmp_path, through_a_file):
    path = tmp_path / "mine.py"
    path.write_text(GROWING.read_text().replace("(window, self.recent)", "(window, 9)"))
    engine = load(tiny, strategy=f"{path}:Growing")
    engine.complete(TEXT, BRIEF)
    engine.switch_strategy("paged")
    if through_a_file:
        engine.save_cache(tmp_path / "text.kv", TEXT)
        engine = load(tiny)
        engine.load_cache(tmp_path / "text.kv")
    assert engine.complete(TEXT, BRIEF).cached_tokens
    assert_logprobs_match(tiny, asdict(ask(tiny)))


def test_a_built_in_strategy_s_saved_rows_are_kept(tiny, tmp_path, blocks):
    kvchat.load(tiny, kv_dtype="f32").save_cache(tmp_path / "text.kv", TEXT)
    engine = load(tiny)
    engine.load_cache(tmp_path / "text.kv")
    engine.complete(TEXT, BRIEF)
    assert len(blocks()) == 18


def test_other_conditions_find_nothing(editable):
    ask(editable)
    assert ask(editable, kv_dtype="f16").cached_tokens == 0
    salted = replace(BRIEF, cache_salt="mine")
    assert [ask(editable, options=salted).cached_tokens for _ in range(2)] == [0, WHOLE_BLOCKS]
    edit_json(editable / "config.json", rms_norm_eps=0.1)
    assert ask(editable).cached_tokens == 0
    weights = load_file(editable / "model.safetensors")
    save_file({name: each * 2 for name, each in weights.items()}, editable / "model.safetensors", {"format": "pt"})
    assert ask(editable).cached_tokens == 0


def test_it_is_off_unless_asked_and_passes_over_short_prompts(tiny, blocks, monkeypatch):
    kvchat.load(tiny).complete(TEXT, BRIEF)
    ask(tiny, TEXT[:511])
    monkeypatch.setenv("KVCHAT_KV_BUDGET_MB", "0")
    ask(tiny)
    assert not blocks()


def test_files_show_nothing_and_only_their_owner_opens_them(tiny, blocks, home):
    engine = load(tiny)
    engine.complete(TEXT, BRIEF)
    stored = b"".join(path.read_bytes() for path in blocks())
    assert engine.strategy.cache.fetch(0, 1)[0, 0, 0, 0].tobytes() not in stored
    counts = np.bincount(np.frombuffer(stored, np.uint8))
    assert counts.max() < 2 * counts.min()
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o77 for path in (home / "cache/prompts").rglob("*"))


def test_texts_that_begin_alike_are_stored_once(tiny, blocks):
    ask(tiny)
    ask(tiny, TEXT[:320] + random_ids(280, seed=1))
    assert len(blocks()) == 18 + 8


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_block_is_a_miss_and_is_written_again(gemma, blocks, seed):
    ask(gemma)
    chance = random.Random(seed)
    first, second, third, fourth = chance.sample(blocks(), 4)
    content = bytearray(first.read_bytes())
    content[chance.randrange(len(content))] ^= 1
    first.write_bytes(content)
    second.write_bytes(second.read_bytes()[: chance.choice([0, 5, 1000])])
    shutil.copy(third, fourth)
    replies = [ask(gemma) for _ in range(2)]
    for reply in replies:
        assert_logprobs_match(gemma, asdict(reply))
    assert replies[0].cached_tokens < replies[1].cached_tokens == WHOLE_BLOCKS


def test_rows_that_are_not_finite_are_not_kept(editable, blocks):
    weights = load_file(editable / "model.safetensors")
    weights["model.embed_tokens.weight"][305] = float("nan")
    save_file(weights, editable / "model.safetensors", {"format": "pt"})
    with pytest.raises(kvchat.ModelError):
        ask(editable, [*TEXT[:300], 305, *TEXT[300:]])
    assert_logprobs_match(editable, asdict(ask(editable)))


def test_rows_that_a_saved_cache_lacks_are_not_kept(gemma, blocks, tmp_path):
    kvchat.load(gemma, kv_dtype="f32").save_cache(tmp_path / "text.kv", TEXT)
    engine = load(gemma, strategy="static-masked")
    engine.load_cache(tmp_path / "text.kv")
    assert engine.complete(TEXT + TEXT[:50], BRIEF).cached_tokens == 600
    assert not blocks()


def test_a_scored_prompt_is_computed_whole(tiny):
    ask(tiny)
    reply = ask(tiny, options=replace(BRIEF, prompt_logprobs=True))
    assert reply.cached_tokens == 0 and len(reply.prompt_logprobs) == 600


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("model", ["tiny", "gemma"])
def test_a_batch_keeps_only_what_its_lines_share(request, blocks, model, samples):
    model = request.getfixturevalue(model)
    prompts = [TEXT + random_ids(100, seed=seed) for seed in range(1, 4)] + [random_ids(600, seed=9)]
    for _ in range(2):
        replies = list(load(model, max_batch=2).complete_many(prompts, BRIEF, samples=samples))
        assert len(blocks()) == 18
    assert replies[0].cached_tokens >= WHOLE_BLOCKS
    assert_logprobs_match(model, asdict(replies[0]))


def test_a_chat_keeps_its_system_prompt_and_first_files(tiny, blocks):
    engine = load(tiny)
    engine.converse().send("q" * 700, BRIEF)
    assert not blocks()
    files = f"a.txt:\n```\n{'x' * 260}\n```\n\n"
    chat = engine.converse("z" * 260)
    reply = chat.send(files + "q" * 100, BRIEF)
    chat.send(files + "Again?", BRIEF)
    opening = len(engine.encode(files, system="z" * 260)) - 4
    assert len(blocks()) == opening // 32 < len(reply.prompt_ids) // 32 - 2


def test_it_comes_along_to_another_strategy(tiny):
    ask(tiny)
    engine = load(tiny)
    engine.switch_strategy("static-masked")
    assert engine.complete(TEXT, BRIEF).cached_tokens == WHOLE_BLOCKS


def test_a_full_disk_fails_no_reply(tiny, blocks, monkeypatch, caplog):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(block_store.BlockStore, "_add", no_room)
    assert_logprobs_match(tiny, asdict(ask(tiny)))
    assert not blocks() and caplog.text.count("No space left") == 1
