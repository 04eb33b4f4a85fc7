from collections import Counter
from dataclasses import asdict

import pytest

import kvchat
from kvchat import Options
from kvchat.generation.drafting import MAX_DRAFTED, Acceptance, Draft, guesses_worth_checking
from kvchat.generation.repetition import Repetition
from tests.support import STRATEGIES, assert_logprobs_match, edit_json, oracle_logprobs


def counting_steps(engine):
    widths, step = [], engine.strategy.step
    engine.strategy.step = lambda batch, rows: widths.append(len(rows[0])) or step(batch, rows)
    return widths


@pytest.mark.parametrize(
    ("strategy", "draft", "temperature"),
    [
        ("paged", "lookup", 0),
        ("paged", "itself", 0.3),
        ("static-masked", "itself", 0),
        ("block-mask-sliced", "lookup", 0.3),
    ],
)
def test_drafting_does_not_change_the_reply(repetitive, strategy, draft, temperature):
    tiny, engine = repetitive, kvchat.load(repetitive, kv_dtype="f32", draft="none")
    drafting = kvchat.load(tiny, strategy=strategy, kv_dtype="f32", draft=draft.replace("itself", str(tiny)))
    options, widths = (
        Options(temperature=temperature, seed=1, max_tokens=200, ignore_eos=True),
        counting_steps(drafting),
    )
    prompt = "the weather is fine " * 5
    reply = drafting.complete(prompt, options)
    assert reply.token_ids == engine.complete(prompt, options).token_ids
    assert_logprobs_match(tiny, asdict(reply))
    assert max(widths) > 1 and len(widths) < 199, "no guess was accepted"


@pytest.mark.parametrize(("strategy", "draft"), list(zip(STRATEGIES, ["itself", "lookup", "itself"])))
def test_drafts_work_in_batches_and_samples(repetitive, strategy, draft):
    settings = {"strategy": strategy, "kv_dtype": "f32", "max_batch": 2, "context": 160}
    drafting = kvchat.load(repetitive, draft=draft.replace("itself", str(repetitive)), **settings)
    shapes, step = [], drafting.strategy.step
    drafting.strategy.step = lambda batch, rows: shapes.append((len(rows), len(rows[0]))) or step(batch, rows)
    prompts = ["the weather is fine " * 5, "hi", "the user asks " * 9]
    options = Options(temperature=0.05, seed=1, ignore_eos=True)  # to the end of the context, at different times

    replies = list(drafting.complete_many(prompts, options, samples=2))
    plain = kvchat.load(repetitive, draft="none", **settings).complete_many(prompts, options, samples=2)
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in plain]
    assert any(rows == 2 and width > 1 for rows, width in shapes)
    assert sum(rows for rows, _ in shapes) < sum(len(reply.token_ids) - 1 for reply in replies)


@pytest.mark.slow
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
    acceptance = Acceptance()
    for _ in range(10):
        acceptance.learn([1, 2, 3], [1, 2, 3, 4])
    assert acceptance.promising_length == MAX_DRAFTED
    for _ in range(15):
        acceptance.learn([1, 2, 3], [9])
    assert acceptance.promising_length == 1


def test_lookup_guesses_what_followed_the_last_time():
    def guesses(tokens):
        return [token for token, _ in Repetition(tokens).foresee(3)]

    assert guesses([*range(20), *range(5)]) == [5, 6, 7]
    assert guesses([1, 2, 7, 1, 2, 8, 9, 1, 2]) == [8, 9, 1]
    assert guesses([1, 2, 1, 2]) == [1, 2, 1]
    assert guesses([1, 2, 3, 4]) == guesses([1]) == []


def test_lookup_stops_after_wrong_guesses_and_starts_again_without_checking_any():
    tokens = [1, 2, 3, 100]
    repetition = Repetition(tokens)

    def is_drafting_after(endings):
        for number, ending in endings:
            tokens.extend([number, 0, 1, 2, 3, ending])
        tokens.extend([-len(tokens), 0, 1, 2, 3])
        ((_, chance),) = repetition.foresee(1)
        tokens.append(ending)
        return guesses_worth_checking([Draft(0, [], 1, chances=[chance])])

    assert is_drafting_after([(10, 100)])
    assert not is_drafting_after((1000 + each, 2000 + each) for each in range(30))
    assert is_drafting_after((3000 + each, 100) for each in range(10))


def test_a_batch_checks_guesses_only_if_all_rows_are_nearly_sure():
    def width(*rates):
        return guesses_worth_checking([Draft(0, [], 3, chances=[rate, rate**2, rate**3]) for rate in rates])

    assert width(0.7) == width(*[0.95] * 8) == 3
    assert width(0.2) == width(*[0.7] * 8) == width(*[1] * 6, 0.1, 0.1) == 0


def test_drafts_stop_at_the_end_of_the_context(tiny):
    reply = kvchat.load(tiny, context=40, draft=str(tiny)).complete("a", Options(temperature=0, ignore_eos=True))
    assert len(reply.prompt_ids + reply.token_ids) == 40


def test_a_draft_model_with_another_tokenizer_is_refused(cli, editable):
    other = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    edit_json(editable / "tokenizer.json", model=other, added_tokens=[])
    cli("complete", "hi", "--draft", editable).assert_refused(2, "another tokenizer")
