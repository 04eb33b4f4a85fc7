from collections import Counter
from dataclasses import asdict

import pytest
from safetensors.torch import load_file, save_file

import kvchat
from kvchat import Options
from kvchat.generation.drafting import MOST_DRAFTED, Lookup
from tests.support import STRATEGIES, assert_logprobs_match, edit_json, oracle_logprobs


@pytest.fixture
def repetitive(editable):
    """Has only four likely tokens, so that n-grams recur."""
    tensors = load_file(editable / "model.safetensors")
    head = tensors["lm_head.weight"]
    head[102:104], head[:100], head[104:] = -head[100:102], head[:100] / 20, head[104:] / 20
    save_file(tensors, editable / "model.safetensors", {"format": "pt"})
    return editable


def counting_steps(engine):
    widths, step = [], engine.strategy.step
    engine.strategy.step = lambda batch, rows: widths.append(len(rows[0])) or step(batch, rows)
    return widths


@pytest.mark.parametrize("temperature", [0, 0.3])
@pytest.mark.parametrize("draft", ["lookup", "itself"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_drafting_does_not_change_the_reply(repetitive, strategy, draft, temperature):
    tiny, engine = repetitive, kvchat.load(repetitive, kv_dtype="f32")
    drafting = kvchat.load(tiny, strategy=strategy, kv_dtype="f32", draft=draft.replace("itself", str(tiny)))
    options, widths = (
        Options(temperature=temperature, seed=1, max_tokens=200, ignore_eos=True),
        counting_steps(drafting),
    )
    prompt = "the weather is fine " * 5
    reply = drafting.complete(prompt, options)
    assert reply.token_ids == engine.complete(prompt, options).token_ids
    assert_logprobs_match(tiny, asdict(reply))
    assert temperature or (max(widths) > 1 and len(widths) < 199)


def test_sampling_keeps_its_distribution(tiny):
    """The second token is where a draft is first accepted or not."""
    engine, temperature, count = kvchat.load(tiny, kv_dtype="f32", draft=str(tiny)), 0.5, 1200
    widths = counting_steps(engine)
    replies = [
        engine.complete("a", Options(temperature=temperature, top_k=2, min_p=0, seed=seed, max_tokens=3), raw=True)
        for seed in range(count)
    ]
    assert max(widths) == 2

    def chance(prefix, token):
        top = oracle_logprobs(tiny, prefix)[-1].topk(2)
        return dict(zip(top.indices.tolist(), (top.values / temperature).softmax(0).tolist()))[token]

    prompt, seen = replies[0].prompt_ids, Counter(tuple(reply.token_ids) for reply in replies)
    chi_squared = 0
    for tokens, observed in seen.items():
        expected = count
        for index, token in enumerate(tokens):
            expected *= chance(prompt + list(tokens[:index]), token)
        chi_squared += (observed - expected) ** 2 / expected
    assert len(seen) == 8 and chi_squared < 24.3  # p = 0.001 at 7 degrees of freedom


def test_the_length_follows_acceptance():
    drafter, tokens = Lookup(), [*range(20), *range(5)]
    for _ in range(10):
        drafter.learn(3, 3)
    assert drafter.propose(tokens, room=50) == [*range(5, 5 + MOST_DRAFTED)] and drafter.propose(tokens, room=2) == [
        5,
        6,
    ]
    for _ in range(15):
        drafter.learn(3, 0)
    assert drafter.propose(tokens, room=50) == [5] and drafter.propose([1, 2, 3, 4], room=50) == []


def test_drafts_stop_at_the_end_of_the_context(tiny):
    reply = kvchat.load(tiny, context=40, draft=str(tiny)).complete("a", Options(temperature=0, ignore_eos=True))
    assert len(reply.prompt_ids + reply.token_ids) == 40


def test_what_drafting_cannot_do_is_refused(cli, editable):
    cli("complete", "hi", "--draft", "lookup", "--samples", 2).assert_refused(2, "one reply at a time")
    other = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    edit_json(editable / "tokenizer.json", model=other, added_tokens=[])
    cli("complete", "hi", "--draft", editable).assert_refused(2, "another tokenizer")
