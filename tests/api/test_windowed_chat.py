"""Sliding layers free their rows, and yet a chat or a file is not read again."""

from dataclasses import asdict, replace

import pytest

import kvchat
from kvchat.core.attachments import quoted
from kvchat.system.block_store import wait_for_writes
from tests.api.test_recurrent_chat import said
from tests.cache.test_checkpoints import BRIEF, computed, words
from tests.hybrids import REWRITING
from tests.models.test_windowed import form, only  # noqa: F401
from tests.support import assert_logprobs_match, exhaustive, random_ids, write_checkpoint

PAGE = 16


@only("E2B", "gpt-oss")
@pytest.mark.parametrize("seats", [1, 3])
def test_the_turn_after_a_loop_of_calls_goes_on_from_the_question(form, seats):  # noqa: F811
    engine = kvchat.load(form, chat_template=REWRITING, kv_dtype="f32", context=1024, max_batch=seats)
    messages = [said("system", "Be brief.")]
    asked = 0
    for turn in range(3):
        messages.append(said("user", words(20, turn)))
        reply = engine.complete(messages, replace(BRIEF, max_tokens=40))
        assert reply.cached_tokens > asked - 24 - PAGE  # the reply's opening, and the page that it begins in
        assert_logprobs_match(form, asdict(reply))
        asked = len(reply.prompt_ids)
        for step in range(2):
            messages += [said("assistant", "north", reasoning_content=words(60, step)), said("tool", words(30, step))]
            before, reply = reply, engine.complete(messages, BRIEF)
            assert reply.cached_tokens > len(before.prompt_ids) - PAGE


@only("E2B", "gpt-oss")
def test_a_second_question_about_a_file_in_a_new_process(form, home):  # noqa: F811
    def ask(question):
        wait_for_writes()
        engine = kvchat.load(form, disk_cache=True, kv_dtype="f32", context=1024)
        return engine.complete(f"{quoted('a.txt', words(700))}\n\n{question}", BRIEF)

    assert ask("What is it?").cached_tokens == 0
    reply = ask("the north?")
    assert computed(reply) < 64 + 20  # the file's last block, and the question
    assert_logprobs_match(form, asdict(reply))


def gemma(layers, period, **rest):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    heads = {"num_attention_heads": 8, "head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
    return "gemma4_text", heads | {"num_hidden_layers": layers, "layer_types": kinds * (layers // period)} | rest


E2B = gemma(35, 5, sliding_window=512, num_key_value_heads=1, num_kv_shared_layers=20)
A4B = gemma(30, 6, sliding_window=1024, num_key_value_heads=8, attention_k_eq_v=True, num_global_key_value_heads=2)
GPT_OSS = "gpt_oss", {"num_hidden_layers": 24, "head_dim": 16, "num_local_experts": 4}


@pytest.mark.parametrize(
    ("layout", "full", "sliding"),
    [
        exhaustive(E2B, 3 * 32, 12 * 16 * 512),
        exhaustive(A4B, 5 * 2 * 32, 25 * 8 * 16 * 1024),
        exhaustive(GPT_OSS, 12 * 2 * 16, 12 * 2 * 16 * 128),
    ],
    ids=["E2B", "26B-A4B", "gpt-oss-20b"],
)
def test_the_published_layouts_take_little_more_than_they_need(layout, full, sliding, tmp_path):
    """With narrower heads. `full` is a token's keys in the layers without a window, and `sliding` all the others'."""
    family, settings = layout
    folder = write_checkpoint(tmp_path, family, max_position_embeddings=16384, **settings)
    cache = kvchat.load(folder, kv_dtype="f16", max_batch=1, context=8192).strategy
    cache.prefill([cache.open()], [random_ids(8192)])
    usage = cache.usage()
    print(usage.reserved / (4 * (8192 * full + sliding)), usage.kept)
    assert 1 <= (usage.reserved + usage.kept) / (4 * (8192 * full + sliding)) <= 1.25
