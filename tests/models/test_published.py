"""Published weights of other families than SmolLM2's, against transformers in float32."""

import pytest
import torch
import transformers

import kvchat
from kvchat.cache.sizing import attach_beside
from kvchat_weights import hub
from tests.support import STRATEGIES, exhaustive, oracle, oracle_logprobs, run_through

GRANITE = "ibm-granite/granite-4.0-350m"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
MESSAGES = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "Paris."},
    {"role": "user", "content": "Add 1234 and 567, then name three rivers."},
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "backend"),
    [(GRANITE, "native"), exhaustive(GRANITE, "torch"), exhaustive(SMOLLM3, "native"), exhaustive(SMOLLM3, "torch")],
)
def test_a_chat_has_transformers_ids_and_logprobs(model, backend, record_property):
    if model == SMOLLM3 and not hub.cached(model):
        pytest.skip(f"needs 16 GB of memory, and `kvchat models --pull {model}`")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    expected = oracle_logprobs(model, ids)[-5:]
    oracle.cache_clear()

    engine = kvchat.load(model, backend=backend, kv_dtype="f32", context=512, max_batch=1)
    assert engine.encode(MESSAGES) == ids
    actual = torch.stack([run_through(attach_beside(engine.strategy, each, 1), ids, steps=4) for each in STRATEGIES])
    worst = float((actual - expected).abs().max())
    record_property("worst", worst)
    assert worst < 0.002
