"""A program that runs under commit 567f409. Do not adapt it to later changes."""

import kvchat


def main(model, strategy):
    engine = kvchat.load(model, strategy=strategy, kv_dtype="f32", context=256, max_batch=3, threads=1)
    options = kvchat.Options(temperature=1, seed=5, max_tokens=8, ignore_eos=True)

    reply = engine.complete("hello", options, system="be brief")
    assert (len(reply.token_ids), len(reply.logprobs), reply.finish_reason) == (8, 8, "length")
    assert reply.timings.decode_s > 0

    with engine.stream("hello", options, system="be brief") as stream:
        assert "".join(stream) == reply.text == stream.completion.text

    results = list(engine.complete_many(["hello", " "], options, system="be brief", samples=2))
    assert results[0].token_ids == reply.token_ids != results[1].token_ids
    assert isinstance(results[2], kvchat.UsageError) and len(results) == 3

    first, second = engine.converse(system="be brief"), engine.converse(system="be long")
    assert first.send("hello", options).text == reply.text
    second.send("another matter", options)
    again = first.stream("again", options).finish()
    assert again.cached_tokens >= len(reply.prompt_ids)
    assert again.text == engine.complete(first.messages[:-1], options, system=first.system).text
    first.system, first.messages = None, first.messages[:2]
    first.send("once more", options)
    assert [message["role"] for message in first.messages] == ["user", "assistant"] * 2

    cache = engine.strategy
    sequence = cache.open()
    assert sequence in cache.sequences and sequence.seat < cache.max_batch
    vocab = cache.prefill([sequence], [reply.prompt_ids]).shape[1]
    assert cache.step([sequence], [[5, 6]]).shape == (1, 2, vocab)
    cache.truncate(sequence, 3)
    engine.complete("in between", options)
    assert sequence.tokens == reply.prompt_ids[:3] and cache.usage().used > 0
    cache.close(sequence)
    try:
        cache.prefill([cache.open()], [[5] * 257])
    except kvchat.CacheFullError:
        return
    raise AssertionError("257 tokens fit a context of 256")
