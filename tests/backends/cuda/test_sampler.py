"""The sampler's kernels against the torch reference, which tests/generation holds to transformers."""

import math
import random

import pytest
import torch

from kvchat.backends.cuda import sampler
from kvchat.backends.sampling_rule import Rule, SampleInput
from kvchat.backends.torch_sampler import sample_in_torch
from tests.backends.cuda.support import DEVICE, ON_GPU, extra

RULES = [Rule(0, 3, 0.5, 0), Rule(1, 0, 1, 0), Rule(0.5, 0, 1, 0.1), Rule(1, 5, 1, 0), Rule(1.7, 12, 0.8, 0.1)]


@pytest.fixture
def draw(monkeypatch):
    monkeypatch.setattr(sampler, "BLOCK", 16)  # so that a small vocabulary has several
    on_device = sampler.GraphSampler(DEVICE)

    def draw(inputs):
        moved = [each._replace(logits=each.logits.to(DEVICE), scores=each.scores.to(DEVICE)) for each in inputs]
        return on_device(moved).cpu().clone()

    return draw


@pytest.mark.parametrize("vocab", [1, extra(16), 17, extra(40)])
def test_the_same_random_number_gives_the_same_token(draw, vocab):
    torch.manual_seed(vocab)
    choose = random.Random(vocab)
    for sorts in (False, True):
        inputs = []
        for _ in range(15):
            logits = torch.randn(vocab) * 3
            scores = logits.masked_fill(torch.arange(vocab) < choose.choice([0, vocab // 2, vocab - 1]), -math.inf)
            top_k = choose.choice([0, 1, 7, 2**31 - 1]) if sorts else 0
            top_p = choose.choice([1, 0.9, 1e-30]) if sorts else 1
            rule = Rule(choose.choice([0, 1e-5, 0.6, 3]), top_k, top_p, choose.choice([0, 0.05, 1]))
            inputs.append(SampleInput(logits, scores, rule, choose.choice([1e-9, choose.random(), choose.random()])))
        torch.testing.assert_close(draw(inputs), sample_in_torch(inputs))


def test_ties_and_the_largest_random_number(draw):
    flat = torch.zeros(40)
    ends_banned = flat.masked_fill(torch.arange(40) >= 19, -math.inf)
    inputs = [
        SampleInput(flat, flat, Rule(0, 0, 1, 0), 1),
        SampleInput(flat, flat, Rule(1, 0, 0.5, 0), 1),
        SampleInput(flat, flat, Rule(1, 3, 1, 0), 1),
        SampleInput(flat, ends_banned, Rule(1e30, 0, 1, 0), 1),
    ]
    assert draw(inputs)[:, 0].tolist() == [0, 19, 2, 18]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_bad_logits_show_in_the_logprob_and_still_give_a_token_of_the_vocabulary(draw, value):
    rows = [torch.randn(40).index_fill(0, torch.tensor(where), value) for where in ([0], [39], range(40))]
    tokens, logprobs = draw([SampleInput(row, row, rule, 0.5) for row in rows for rule in RULES]).T
    assert not logprobs.isfinite().any()
    assert set(tokens.tolist()) <= set(range(40))


@pytest.mark.slow
@pytest.mark.parametrize("draws", [extra(8192 if ON_GPU else 256)])
def test_its_distribution_is_the_hosts(draw, draws):
    """A two-sample chi-squared test, on random numbers that the two sides do not share."""
    rule, choose = Rule(1.7, 12, 0.9, 0.05), random.Random(0)
    logits = torch.randn(24, generator=torch.Generator().manual_seed(0)) * 3

    def counts(sample, count):
        tokens = sample([SampleInput(logits, logits, rule, 1 - choose.random()) for _ in range(count)])[:, 0]
        return tokens.long().bincount(minlength=40).double()

    def p_value(ours, theirs):
        seen = ours + theirs > 0
        ratio = (theirs.sum() / ours.sum()).sqrt()
        statistic = ((ours * ratio - theirs / ratio)[seen] ** 2 / (ours + theirs)[seen]).sum()
        return torch.special.gammaincc((seen.sum() - 1) / 2, statistic / 2)

    ours, hosts = counts(draw, draws), counts(sample_in_torch, 10000)
    assert p_value(ours, hosts) > 0.01
    rule = rule._replace(temperature=rule.temperature * 0.6)  # the test can tell a wrong distribution
    assert p_value(ours, counts(sample_in_torch, 10000)) < 0.01
