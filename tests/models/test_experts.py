"""Mixtures of experts, against transformers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import kvchat
from kvchat.api.loader import shard_for
from kvchat.backends.choose import choose_backend
from kvchat.backends.native import variants
from kvchat.backends.native.backend import NativeBackend
from kvchat.cache.registry import parse_strategy
from kvchat.cache.sizing import room_beside_weights
from kvchat.core.quantized import unpack
from kvchat.diagnostics.compare import kl_limit
from kvchat.models.load_weights import load_llama
from kvchat.models.quantization.model import QuantizedWeights
from kvchat_weights import CheckpointError, open_checkpoint
from tests.gguf_files import WIDE, convert, stacked_experts
from tests.models.test_families import IDS, MULTIPLIERS, WINDOW, assert_matches, paged
from tests.support import (
    FORGETTING,
    STRATEGIES,
    edit_json,
    exhaustive,
    oracle_logprobs,
    random_ids,
    run_through,
    slow,
    write_checkpoint,
)

QWEN = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 36, "head_dim": 16}
MIXTURES = {
    "granite": ("granitemoe", MULTIPLIERS | {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen": ("qwen3_moe", QWEN | {"norm_topk_prob": True}),
    "qwen, partly dense": (
        "qwen3_moe",
        QWEN | WINDOW | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    ),
}
PUBLISHED = ["granite", "mixtral", "qwen"]


def backend_named(name):
    if name != "cuda":
        return choose_backend(name, None, 2)
    pytest.importorskip("triton")
    from tests.backends.cuda.support import cuda_backend

    return cuda_backend()


def write_mixture(folder, name, **changes):
    model_type, settings = MIXTURES[name]
    return write_checkpoint(folder, model_type, **settings | changes)


@pytest.fixture(params=MIXTURES)
def mixture(request, checkpoint_of):
    model_type, changes = MIXTURES[request.param]
    return checkpoint_of(model_type, **changes)


@pytest.mark.parametrize("backend", ["native", "torch", slow("cuda")])
def test_every_mixture_matches_transformers(mixture, backend):
    model, expected = load_llama(open_checkpoint(str(mixture)), backend_named(backend)), oracle_logprobs(mixture, IDS)
    names = ["paged"] if backend == "cuda" else [*STRATEGIES, *(f"{each}:budget=56" for each in FORGETTING)]
    for name in names:
        assert_matches(mixture, parse_strategy(name).attach(model, 64, 1, "f32"), expected)


@pytest.mark.parametrize("mixture", PUBLISHED, indirect=True)
def test_stacked_as_transformers_has_them_in_memory(mixture, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((mixture / name).read_bytes())
    save_file(stacked_experts(mixture), tmp_path / "model.safetensors")
    assert_matches(mixture, paged(tmp_path))


@pytest.mark.parametrize(
    ("name", "layout"), [*((name, "stacked") for name in PUBLISHED), ("qwen", "fused"), ("mixtral", "one each")]
)
def test_as_gguf(name, layout, tmp_path):
    folder = write_mixture(tmp_path / "source", name)
    assert_matches(folder, paged(convert(folder, tmp_path / "model.gguf", ["F16", "F32", "BF16"], experts=layout)))


def test_a_stack_of_one_expert(tmp_path):
    folder = write_mixture(tmp_path, "granite", num_local_experts=1, num_experts_per_tok=1)
    assert_matches(folder, paged(folder))


@pytest.mark.parametrize("backend", ["native", "torch", exhaustive("cuda")])
def test_experts_in_blocks(backend, tmp_path):
    # All are chosen, so that the native kernels' rounding changes no choice.
    folder = write_mixture(tmp_path, "mixtral", **WIDE | {"intermediate_size": 256}, num_experts_per_tok=4)
    path = convert(folder, tmp_path / "model.gguf", ["Q4_K", "IQ3_S", "Q2_K", "MXFP4", "IQ2_XS"])
    ids = IDS[:8] if backend == "cuda" else IDS  # its interpreter is slow
    model = load_llama(open_checkpoint(str(path)), backend_named(backend))
    errors = run_through(parse_strategy("paged").attach(model, 64, 1, "f32"), ids, steps=2)
    errors = (errors - oracle_logprobs(folder, ids)[-3:]).abs()
    assert errors.mean() < 0.08 if backend == "native" else errors.max() < 0.002


@pytest.mark.parametrize("variant", variants.usable())
def test_a_token_gets_the_same_from_any_pass_and_any_number_of_threads(variant, checkpoint_of):
    model_type, changes = MIXTURES["qwen"]
    folder, ids = checkpoint_of(model_type, **changes), random_ids(120)
    expected = oracle_logprobs(folder, ids)
    for threads, width in [(1, 120), (3, 120), (2, 7), (5, 1)]:
        model = load_llama(open_checkpoint(str(folder)), NativeBackend(threads, variant))
        cache = parse_strategy("paged").attach(model, 128, 1, "f32")
        sequence = cache.open()
        logits = [cache.step([sequence], [ids[start : start + width]])[0] for start in range(0, len(ids), width)]
        torch.testing.assert_close(torch.cat(logits).log_softmax(-1), expected, atol=0.002, rtol=0)


@pytest.mark.parametrize(
    ("backend", "quantize"), [("native", "q8"), ("native", "q4"), exhaustive("cuda", "q8"), slow("cuda", "q4")]
)
def test_back_ends_agree_on_quantised_experts(backend, quantize, checkpoint_of):
    folder = checkpoint_of("qwen3_moe", **QWEN | {"num_experts_per_tok": 7})
    ids = IDS[:20] if backend == "cuda" else IDS

    def logprobs(name):
        model = load_llama(open_checkpoint(str(folder)), backend_named(name), quantize)
        return run_through(parse_strategy("paged").attach(model, 64, 1, "f32"), ids, steps=2)

    expected = logprobs("torch")
    assert (logprobs(backend) - expected).abs().mean() < (0.08 if backend == "native" else 0.002)
    assert (expected - oracle_logprobs(folder, ids)[-3:]).abs().mean() < (0.1 if quantize == "q8" else 0.6)


def test_an_expert_that_calibration_never_reaches_is_quantised_as_well_and_routers_not_at_all(tmp_path):
    checkpoint = open_checkpoint(str(write_mixture(tmp_path, "qwen", moe_intermediate_size=64)))
    weights = QuantizedWeights(checkpoint, "q4", 1, calibration=[5])  # one token reaches three of seven
    for expert in range(7):
        for projection in ("gate", "up", "down"):
            name = f"model.layers.0.mlp.experts.{expert}.{projection}_proj.weight"
            exact = checkpoint.tensors.read(name).float()
            assert (unpack(weights.take(name)).values() - exact).norm() < 0.1 * exact.norm()
    (router,) = load_llama(checkpoint, backend_named("torch"), "q4", calibration=[5]).layers[0].experts.router
    assert router.weight.equal(checkpoint.tensors.read("model.layers.0.mlp.router.weight").float())


@pytest.mark.parametrize("backend", ["native", "torch", slow("cuda")])
def test_scores_that_are_not_numbers_spoil_only_their_own_text(backend, tmp_path):
    folder = write_mixture(tmp_path, "mixtral")
    expected = oracle_logprobs(folder, [3, 4])[-1]
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][9] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    cache = parse_strategy("paged").attach(
        load_llama(open_checkpoint(str(folder)), backend_named(backend)), 64, 2, "f32"
    )
    spoilt, clean = cache.prefill([cache.open(), cache.open()], [[9, 9], [3, 4]]).cpu()
    assert spoilt.isnan().all() and np.allclose(clean.log_softmax(-1), expected, atol=0.002)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_experts_per_tok": 8}, "num_experts_per_tok is 8 but must be a whole number from 1 to 7"),
        ({"mlp_only_layers": 1}, "mlp_only_layers is 1"),
        ({"mlp_only_layers": ["0"]}, "a list of layers' numbers"),
        ({"num_local_experts": 6}, "config"),
        ({"num_local_experts": 8}, "config"),
    ],
)
def test_a_config_that_does_not_fit_its_experts_is_refused(changes, words, tmp_path):
    edit_json(write_mixture(tmp_path, "qwen") / "config.json", **changes)
    with pytest.raises(CheckpointError, match=words):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize("mixture", ["granite"], indirect=True)
@pytest.mark.parametrize("parallel", ["tensor", "sequence"])
def test_a_mixture_is_not_split_and_no_remedy_says_so(mixture, parallel):
    config, backend = open_checkpoint(str(mixture)).config, backend_named("torch")
    with pytest.raises(kvchat.UsageError, match="mixture of experts cannot be split"):
        shard_for(config, SimpleNamespace(parallel=parallel))
    backend.free_memory = lambda: 0
    for stored_bytes in (0.5, 2):
        with pytest.raises(kvchat.ModelError, match="The weights need") as refusal:
            room_beside_weights(config, backend, "none", stored_bytes)
        assert "split" not in str(refusal.value)


@pytest.mark.parametrize("mixture", ["granite"], indirect=True)
def test_compare_holds_a_mixture_to_a_limit_only_in_float32(mixture):
    limits = [kl_limit(kvchat.load(mixture, kv_dtype=each).strategy, is_exact=True) for each in ("auto", "f16")]
    assert limits == [1e-6, None]


@pytest.mark.parametrize("mixture", ["qwen"], indirect=True)
def test_batches_and_drafts_give_transformers_greedy_replies(mixture):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(mixture, dtype=torch.float32)
    prompts, options = ["a b a b a b a", "hello"], kvchat.Options(max_tokens=12, temperature=0, ignore_eos=True)
    for draft in ("lookup", str(mixture)):
        engine = kvchat.load(mixture, draft=draft)
        for prompt, stream in zip(prompts, [engine.stream(each, options, raw=True) for each in prompts]):
            ids = engine.encode(prompt, raw=True)
            expected = oracle.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12, eos_token_id=None)
            assert list(stream.finish().token_ids) == expected[0, len(ids) :].tolist()


@pytest.mark.parametrize("mixture", ["granite"], indirect=True)
def test_by_default_nothing_is_rounded_before_a_router_unless_the_weights_are(mixture):
    assert_matches(mixture, kvchat.load(mixture).strategy)
    loaded = [kvchat.load(mixture, **settings).strategy for settings in ({}, {"quantize": "q8"}, {"kv_dtype": "f16"})]
    assert [each.cache_group.dtype for each in loaded] == ["f32", "f16", "f16"]
