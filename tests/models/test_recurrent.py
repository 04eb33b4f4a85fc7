"""Qwen3.5 and LFM2, against transformers."""

import json
import random
from types import SimpleNamespace

import pytest
import torch

import kvchat
from kvchat.api.loader import shard_for
from kvchat.backends.native import variants
from kvchat.backends.native.backend import NativeBackend
from kvchat.cache.registry import parse_strategy
from kvchat.diagnostics.recompute import recompute
from kvchat.models.load_weights import load_llama
from kvchat_weights import CheckpointError, open_checkpoint
from kvchat_weights.parsing import parse_config
from tests.hybrids import HYBRIDS, QWEN, as_gguf, as_published, write_hybrid
from tests.models.test_experts import backend_named
from tests.models.test_families import IDS, assert_matches, paged
from tests.support import STRATEGIES, edit_json, exhaustive, oracle_logprobs, random_ids, run_through, slow

QWENS = [family for family in HYBRIDS if family.startswith("qwen")]
on_every_backend_and_strategy = pytest.mark.parametrize(
    ("backend", "strategy"),
    [
        *(("native", each) for each in STRATEGIES),
        ("torch", "paged"),
        *(exhaustive("torch", each) for each in STRATEGIES[1:]),
        *(exhaustive("cuda", each) for each in STRATEGIES),
    ],
)


@pytest.fixture(params=HYBRIDS)
def hybrid(request, checkpoint_of):
    return checkpoint_of(request.param, **HYBRIDS[request.param])


def divergence(exact, actual):
    return (exact.exp() * (exact - actual)).sum(-1)


def in_ragged_batches(strategy, texts):
    """Yields a text's number, a length, and the log-probabilities there."""
    draw = random.Random(0)
    sequences = [strategy.open() for _ in texts]
    while live := [number for number, text in enumerate(texts) if len(sequences[number]) < len(text)]:
        batch = [sequences[number] for number in live]
        rows = [texts[number][len(sequences[number]) :][: draw.choice([1, 1, 5, 12, 13, 70, 150])] for number in live]
        yield from zip(live, map(len, batch), strategy.prefill(batch, rows).cpu().log_softmax(-1))


def beside_the_oracle(model, backend, strategy, kv_dtype, longest):
    """transformers' log-probabilities and ours, as [places, vocab], for three texts in ragged batches."""
    checkpoint, device = open_checkpoint(str(model)), backend_named(backend)
    device.suit(checkpoint.config, is_exact=True)
    attached = parse_strategy(strategy).attach(load_llama(checkpoint, device), longest + 20, 3, kv_dtype)
    texts = [random_ids(length, seed=length) for length in (longest, 97, 41)]
    expected = [oracle_logprobs(model, text) for text in texts]
    found = [(expected[number][length - 1], actual) for number, length, actual in in_ragged_batches(attached, texts)]
    return map(torch.stack, zip(*found))


@pytest.mark.parametrize("kv_dtype", ["f32", "auto"])
@on_every_backend_and_strategy
def test_long_texts_in_uneven_chunks_and_ragged_batches(hybrid, backend, strategy, kv_dtype):
    exact, actual = beside_the_oracle(hybrid, backend, strategy, kv_dtype, longest=620)
    assert divergence(exact, actual).max() < 1e-5
    assert kv_dtype != "f32" or (exact - actual).abs().max() < 0.002


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "lfm2_moe"])
def test_the_cuda_kernels_in_steps_that_are_padded_and_taken_back(family, tmp_path):
    kinds = HYBRIDS[family]["layer_types"][1:3]  # the interpreter is slow
    heads = {"linear_num_value_heads": 4, "linear_value_head_dim": 18}
    hybrid = write_hybrid(tmp_path, family, num_hidden_layers=2, layer_types=kinds, **heads)
    model = load_llama(open_checkpoint(str(hybrid)), backend_named("cuda"))
    strategy = parse_strategy("paged").attach(model, 64, 3, "f32")
    expected = oracle_logprobs(hybrid, IDS)
    sequences = [strategy.open() for _ in range(3)]
    strategy.prefill(sequences, [IDS[:18], IDS[:9], IDS[:1]])
    strategy.truncate(sequences[1], 8)
    logits = strategy.step(sequences, [IDS[len(each) :][:5] for each in sequences]).cpu().log_softmax(-1)
    torch.testing.assert_close(logits, torch.stack([expected[at : at + 5] for at in (18, 8, 1)]), atol=0.002, rtol=0)
    logits = strategy.step(sequences[1:2], [IDS[13:14]]).cpu().log_softmax(-1)
    torch.testing.assert_close(logits[0, 0], expected[13], atol=0.002, rtol=0)
    assert [each.computed for each in sequences] == [23, 15, 6]


def test_without_a_cache(hybrid):
    logits = recompute(paged(hybrid).model, IDS, outputs=len(IDS))
    torch.testing.assert_close(logits.log_softmax(-1), oracle_logprobs(hybrid, IDS), atol=0.002, rtol=0)


@pytest.mark.parametrize("hybrid", QWENS, indirect=True)
def test_the_text_half_of_a_published_checkpoint(hybrid, tmp_path):
    published = as_published(hybrid, tmp_path / "published")
    assert_matches(hybrid, paged(published))
    assert open_checkpoint(str(published)).eos_ids == {2}


@pytest.mark.parametrize("hybrid", [QWEN], indirect=True)
def test_a_head_that_only_the_text_config_ties(hybrid, tmp_path):
    raw = json.loads((as_published(hybrid, tmp_path / "published") / "config.json").read_text())
    raw["text_config"]["tie_word_embeddings"] = True
    assert parse_config(raw, "it").tied
    assert not parse_config(raw | {"tie_word_embeddings": False}, "it").tied


@pytest.mark.parametrize(
    ("hybrid", "merged"), [*((each, False) for each in HYBRIDS), (QWEN, True)], indirect=["hybrid"]
)
def test_as_gguf(hybrid, merged, tmp_path):
    assert_matches(hybrid, paged(as_gguf(hybrid, tmp_path / "model.gguf", merged)))


@pytest.mark.parametrize("variant", variants.usable())
def test_a_token_gets_the_same_from_any_pass_and_any_number_of_threads(variant, checkpoint_of):
    checkpoint = open_checkpoint(str(checkpoint_of(QWEN, **HYBRIDS[QWEN])))

    def logits(threads, width):
        strategy = parse_strategy("paged").attach(load_llama(checkpoint, NativeBackend(threads, variant)), 64, 1, "f32")
        sequence = strategy.open()
        return torch.cat([strategy.step([sequence], [IDS[at : at + width]])[0] for at in range(0, 40, width)])

    assert logits(1, 1).equal(logits(3, 5))
    torch.testing.assert_close(logits(2, 40), logits(1, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("hybrid", [QWEN, "qwen3_5_moe_text", "lfm2"], indirect=True)
@pytest.mark.parametrize(("quantize", "most"), [("q8", 0.05), slow("q4", 0.6)])
def test_quantised(hybrid, quantize, most):
    model = load_llama(open_checkpoint(str(hybrid)), backend_named("native"), quantize, calibration=random_ids(99))
    actual = run_through(parse_strategy("paged").attach(model, 64), IDS, steps=20)
    exact = oracle_logprobs(hybrid, IDS)[-21:]
    assert 1e-6 < divergence(exact, actual).median() < most


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {"layer_types": None, "full_attn_idxs": [1], "conv_L_cache": 5, "block_ffn_dim_multiplier": 2}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        (QWEN, {"layer_types": None, "attention_bias": True, "linear_num_value_heads": 2}),
    ],
)
def test_other_settings(family, changes, tmp_path):
    folder = write_hybrid(tmp_path, family, **changes)
    edit_json(folder / "config.json", remove=["layer_types"] if "layer_types" in changes else [])
    assert_matches(folder, paged(folder))


def test_lfm2s_own_keys_overrule_the_usual_ones(tmp_path):
    folder = write_hybrid(tmp_path, "lfm2", norm_eps=0.1)
    edit_json(folder / "config.json", ["tie_word_embeddings"], block_ff_dim=72, intermediate_size=9, tie_embedding=True)
    assert_matches(folder, paged(folder))


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        (QWEN, {"linear_num_value_heads": 5}, "a multiple of linear_num_key_heads"),
        (QWEN, {"linear_conv_kernel_dim": 3}, "conv1d.weight .* has the shape"),
        (QWEN, {"layer_types": ["linear_attention"] * 4}, "has no attention layer"),
        (QWEN, {"layer_types": ["conv"] * 4}, "layer_types"),
        ("lfm2", {"conv_bias": True}, "has biases in its convolutions"),
        ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, "has the architecture"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(family, changes, words, tmp_path):
    edit_json(write_hybrid(tmp_path, family) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=words):
        open_checkpoint(str(tmp_path))


def test_it_is_not_split(checkpoint_of):
    config = open_checkpoint(str(checkpoint_of(QWEN, **HYBRIDS[QWEN]))).config
    with pytest.raises(kvchat.UsageError, match="recurrent layers cannot be split"):
        shard_for(config, SimpleNamespace(parallel="sequence"))
