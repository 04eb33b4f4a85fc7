import itertools
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from kvchat import Options, UsageError
from kvchat.backends.torch_sampler import sample_in_torch
from kvchat.generation.constraints.mask import Mask
from kvchat.generation.sampling import Sampler, Sampling
from tests.backends.native.test_kernels import NATIVE, each_variant

LOGITS = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 2
OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
PROMPT = LOGITS.argsort()[[0, 20, -1, -3]].tolist()

each_way = pytest.mark.parametrize("kernel", [NATIVE[0].sample_kernels, None], ids=["native", "torch"])


def draw(samplers, logits, kernel, masks=None):
    """One row after another, so that a sampler may come more than once."""
    backend = SimpleNamespace(sample_kernels=kernel, sample_tokens=sample_in_torch)
    rows = zip(samplers, logits, masks or [None] * len(samplers))
    return [Sampling(backend, [sampler], [row], [mask]).result()[0] for sampler, row, mask in rows]


def expected_distribution(temperature, top_k, top_p, min_p, repetition_penalty):
    processors = [
        hf.RepetitionPenaltyLogitsProcessor(repetition_penalty),
        hf.TemperatureLogitsWarper(temperature),
        hf.TopKLogitsWarper(top_k or 40),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ]
    return hf.LogitsProcessorList(processors)(torch.tensor([PROMPT]), LOGITS[None].clone())[0].softmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.1},
        {"top_p": 0.8, "min_p": 0.2},
        {"repetition_penalty": 2.0},
        {"temperature": 1.7, "top_k": 12, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_draws_follow_transformers_distribution(changes):
    options, expected = Options(seed=1, **OFF | changes), expected_distribution(**OFF | changes)

    def drawn(count, kernel):
        samplers = [Sampler(options, PROMPT, sample) for sample in range(count)]
        return [token for token, _ in draw(samplers, LOGITS.expand(count, -1), kernel)]

    tokens = drawn(3000, NATIVE[0].sample_kernels)
    assert drawn(200, None) == tokens[:200], "torch draws the same"
    counts = Counter(tokens)
    observed = torch.tensor([counts[token] / 3000 for token in range(40)])
    assert not observed[expected == 0].any()
    assert ((observed - expected).abs() <= 4.5 * (expected * (1 - expected) / 3000).sqrt() + 1e-3).all()


@each_variant
@given(
    vocab=st.integers(1, 300),
    temperature=st.sampled_from([0, 1e-5, 0.6, 3, 1e300]),
    top_k=st.sampled_from([0, 1, 7, 10**30]),
    top_p=st.sampled_from([1, 0.9, 1e-300]),
    min_p=st.sampled_from([0, 0.05, 1]),
    masked=st.booleans(),
)
def test_the_kernel_and_torch_draw_the_same_tokens(backend, vocab, masked, **settings):
    if settings["temperature"] > 1e3:  # all weights tie, so no order is defined
        settings["top_p"] = 1
    logits = torch.randn(8, vocab, generator=torch.Generator().manual_seed(vocab)) * 3
    masks = [Mask.of(np.arange(vocab) % 40 == 0)] * 8 if masked else None
    options = Options(seed=vocab, repetition_penalty=1.2, frequency_penalty=0.5, presence_penalty=0.25, **settings)
    native, plain = (
        draw([Sampler(options, [0])] * 8, logits, kernel, masks) for kernel in (backend.sample_kernels, None)
    )
    assert [token for token, _ in native] == [token for token, _ in plain]
    for (token, logprob), row in zip(native, logits.log_softmax(1)):
        assert logprob == pytest.approx(row[token].item(), abs=1e-5) and (not masked or token % 40 == 0)


@pytest.mark.parametrize("vocab", [1, 3, 4, 9, 31, 1002])
def test_a_mask_does_what_its_booleans_would(vocab):
    generator = np.random.default_rng(vocab)
    allowed, other = generator.random((2, vocab)) < 0.5
    scores = generator.standard_normal(vocab, dtype=np.float32)
    mask = Mask.of(allowed)
    for token, is_allowed in zip(generator.integers(vocab, size=9).tolist(), [True, False, False] * 3):
        mask[token] = allowed[token] = is_allowed
    assert np.array_equal(NATIVE[0].sample_kernels.mask(scores, mask.bits), np.where(allowed, scores, -np.inf))
    assert mask.among(np.arange(vocab)) == np.flatnonzero(allowed).tolist()
    assert np.array_equal((mask & Mask.of(other)).as_bools(), allowed & other)
    assert mask.is_empty == (not allowed.any())


@each_way
def test_frequency_and_presence_penalties_are_openais(kernel):
    sampler = Sampler(Options(temperature=0, frequency_penalty=0.4, presence_penalty=0.9), PROMPT)
    counts = torch.zeros(40)
    for token, _ in draw([sampler] * 30, LOGITS.expand(30, -1), kernel):
        assert token == (LOGITS - 0.4 * counts - 0.9 * (counts > 0)).argmax()
        counts[token] += 1


@each_way
def test_a_logit_bias_comes_before_the_penalty_and_is_no_part_of_the_logprob(kernel):
    biases = {int(LOGITS.argmax()): -100, "3": 2.5, 7: 4}
    sampler = Sampler(Options(temperature=0, logit_bias=biases, repetition_penalty=1.5), PROMPT)
    theirs = hf.SequenceBiasLogitsProcessor({(int(token),): float(bias) for token, bias in biases.items()})
    ids = list(PROMPT)
    for token, logprob in draw([sampler] * 12, LOGITS.expand(12, -1), kernel):
        seen = torch.tensor([ids])
        assert token == hf.RepetitionPenaltyLogitsProcessor(1.5)(seen, theirs(seen, LOGITS[None])).argmax()
        assert logprob == pytest.approx(LOGITS.log_softmax(0)[token].item(), abs=1e-5)
        ids.append(token)


@each_way
def test_top_p_ends_with_the_token_that_reaches_it_exactly(kernel):
    sampler = Sampler(Options(**OFF | {"top_p": 0.5}, seed=0), [])
    assert {draw([sampler], torch.zeros(1, 4), kernel)[0][0] for _ in range(50)} == {0, 1}


@each_way
def test_a_mask_that_allows_nothing_is_an_error(kernel):
    with pytest.raises(UsageError, match="allows no token"):
        draw([Sampler(Options(), [])], LOGITS[None], kernel, [Mask.of(np.zeros(40, dtype=bool))])


@each_way
def test_the_logprob_is_the_models_own_and_the_penalty_remembers_the_reply(kernel):
    sampler = Sampler(Options(temperature=0, repetition_penalty=100), [])
    tokens, logprobs = zip(*draw([sampler] * 3, LOGITS.expand(3, -1), kernel))
    assert list(tokens) == LOGITS.topk(3).indices.tolist()
    assert list(logprobs) == pytest.approx(LOGITS.log_softmax(0).topk(3).values.tolist())


@pytest.mark.parametrize("changes", [{"temperature": 0}, {}, {"top_p": 0.5}, {"min_p": 0.1}, {"top_k": 3}])
@each_way
def test_nan_logits_show_in_the_logprob(changes, kernel):
    for where, value in itertools.product([slice(None), 0, 39], [torch.nan, torch.inf]):
        logits = LOGITS.clone()
        logits[where] = value
        ((_, logprob),) = draw([Sampler(Options(**OFF | changes), [])], logits[None], kernel)
        assert not math.isfinite(logprob), (where, value)


def test_defaults_come_from_the_checkpoint_where_it_sets_them():
    options = Options(top_k=3).with_defaults({"top_k": 20, "top_p": 0.9})
    assert (options.top_k, options.top_p, options.temperature, options.min_p) == (3, 0.9, 0.6, 0.05)
    assert Options().with_defaults({"do_sample": False, "temperature": 0.7}).temperature == 0
