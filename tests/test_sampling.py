from collections import Counter

import pytest
import torch
import transformers as hf

from kvchat import ModelError, Options
from kvchat.sampling import Sampler, draw

LOGITS = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 2
OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
PROMPT = LOGITS.argsort()[[0, 20, -1, -3]].tolist()


def expected_distribution(temperature, top_k, top_p, min_p, repetition_penalty):
    processors = [
        hf.RepetitionPenaltyLogitsProcessor(repetition_penalty),
        hf.TemperatureLogitsWarper(temperature),
        hf.TopKLogitsWarper(top_k or 40),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ]
    return hf.LogitsProcessorList(processors)(torch.tensor([PROMPT]), LOGITS[None].clone())[0].softmax(-1)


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
@pytest.mark.parametrize("logits", [LOGITS.numpy(), LOGITS], ids=["as on a CPU", "as on a GPU"])
def test_draws_follow_transformers_distribution(changes, logits):
    options, expected = Options(seed=1, **OFF | changes), expected_distribution(**OFF | changes)
    counts = Counter(int(Sampler(options, PROMPT, sample).choose(logits)[0]) for sample in range(3000))
    observed = torch.tensor([counts[token] / 3000 for token in range(40)])
    assert not observed[expected == 0].any()
    assert ((observed - expected).abs() <= 4.5 * (expected * (1 - expected) / 3000).sqrt() + 1e-3).all()


def test_the_logprob_is_the_models_own_and_the_penalty_remembers_the_reply():
    sampler = Sampler(Options(temperature=0, repetition_penalty=100), [])
    tokens, logprobs = zip(*draw([sampler] * 3, LOGITS.expand(3, -1)))
    assert list(tokens) == LOGITS.topk(3).indices.tolist()
    assert list(logprobs) == pytest.approx(LOGITS.log_softmax(0).topk(3).values.tolist())


@pytest.mark.parametrize("changes", [{"temperature": 0}, {}, {"top_p": 0.5}, {"min_p": 0.1}, {"top_k": 3}])
def test_nan_logits_are_an_error(changes):
    with pytest.raises(ModelError, match="NaN"):
        draw([Sampler(Options(**OFF | changes), [])], LOGITS[None] * torch.nan)


def test_defaults_come_from_the_checkpoint_where_it_sets_them():
    options = Options(top_k=3).with_defaults({"top_k": 20, "top_p": 0.9})
    assert (options.top_k, options.top_p, options.temperature, options.min_p) == (3, 0.9, 0.6, 0.05)
    assert Options().with_defaults({"do_sample": False, "temperature": 0.7}).temperature == 0
