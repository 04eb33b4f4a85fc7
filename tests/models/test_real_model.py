"""SmolLM2-135M-Instruct against transformers in float32."""

import functools
import itertools
from dataclasses import asdict

import pytest
import tokenizers
import torch
import transformers

import kvchat
from kvchat.cache.sizing import attach_beside
from kvchat_weights import open_checkpoint
from tests.support import (
    REAL_MODEL,
    STRATEGIES,
    assert_logprobs_match,
    exhaustive,
    oracle,
    oracle_logprobs,
    run_through,
)

pytestmark = pytest.mark.slow
STORY = " ".join(f"On day {day} the ferry left the harbour at dawn with {day * 7} crates." for day in range(1, 30))


@functools.lru_cache(maxsize=1)
def real(backend):
    return kvchat.load(REAL_MODEL, backend=backend, kv_dtype="f32", context=512, max_batch=1)


@functools.cache
def story():
    ids = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)(STORY).input_ids[:270]
    return ids, oracle_logprobs(REAL_MODEL, ids)


@pytest.mark.parametrize(
    ("strategy", "lengths"),  # the steps cross 128 and 256 too
    [
        ("paged", (126, 258)),
        ("static-masked", (126,)),
        ("block-mask-sliced", (126, 130)),
        *(exhaustive(name, (126, 130, 254, 258)) for name in STRATEGIES),
    ],
)
@pytest.mark.parametrize("backend", ["native", exhaustive("torch")])
def test_logprobs_match_transformers(backend, strategy, lengths, record_property):
    ids, expected = story()
    worst = 0
    for length in lengths:
        actual = run_through(attach_beside(real(backend).strategy, strategy, 1), ids[: length + 3], steps=3)
        worst = max(worst, float((actual - expected[length - 1 : length + 3]).abs().max()))
    record_property("worst", worst)
    assert worst < 0.0001  # as docs/performance.md says


def test_a_greedy_chat_gives_transformers_answers():
    tokenizer, chat = transformers.AutoTokenizer.from_pretrained(REAL_MODEL), real("native").converse()
    published = tokenizers.Tokenizer.from_file(str(open_checkpoint(REAL_MODEL).folder / "tokenizer.json"))
    for question in ("What is the capital of France?", "And of Italy? It has  3 syllables."):
        messages = [*chat.messages, {"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt = published.encode(text).ids
        expected = oracle(REAL_MODEL).generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0].tolist()
        reply = chat.send(question, kvchat.Options(temperature=0, max_tokens=20))
        assert reply.prompt_ids + reply.token_ids == expected
        assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
        assert_logprobs_match(REAL_MODEL, asdict(reply))
    assert len(reply.prompt_ids) - reply.cached_tokens < 30


@pytest.mark.exhaustive
def test_twenty_turns_of_lists_and_code_each_reuse_all_of_the_last():
    chat = kvchat.load(REAL_MODEL, context=2048, max_batch=1).converse()
    replies = []
    for number, topic in enumerate(["rivers", "planets", "metals", "birds", "cities"] * 4):
        question = (
            f"Write a Python function that counts {topic}." if number % 2 else f"Give a numbered list of {topic}."
        )
        replies.append(chat.send(question, kvchat.Options(temperature=0, max_tokens=40)))
    texts = "".join(reply.text for reply in replies)
    assert "\n\n2" in texts and "```" in texts
    for earlier, later in itertools.pairwise(replies):
        assert later.cached_tokens == len(earlier.prompt_ids + earlier.token_ids) - 1  # the last was never fed
