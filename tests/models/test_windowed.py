"""Gemma 4 and gpt-oss, against transformers."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import kvchat
from kvchat.api.loader import shard_for
from kvchat.cache.registry import parse_strategy
from kvchat.cache.sizing import room_beside_weights
from kvchat.models.load_weights import load_llama
from kvchat_weights import CheckpointError, open_checkpoint
from kvchat_weights.parsing import parse_config
from kvchat_weights.shapes import LAYER_INPUTS
from tests.models.test_experts import backend_named
from tests.models.test_families import IDS, assert_evictions_replay, assert_matches, paged
from tests.models.test_recurrent import beside_the_oracle, divergence, on_every_backend_and_strategy
from tests.support import (
    BACKENDS,
    METHODS,
    assert_logprobs_match,
    edit_json,
    exhaustive,
    load_running_ahead,
    oracle_logprobs,
    random_ids,
    run_through,
    slow,
)
from tests.windowed import FORMS, as_gguf, as_mxfp4, as_published, write_form

GPT_OSS_20B = {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64}
GPT_OSS_20B |= {"num_hidden_layers": 24, "num_local_experts": 32}


@pytest.fixture(params=FORMS)
def form(request, checkpoint_of):
    family, settings = FORMS[request.param]
    return checkpoint_of(family, **settings)


def only(*names):
    return pytest.mark.parametrize("form", names, indirect=True)


@pytest.mark.parametrize("kv_dtype", ["f32", "auto"])
@on_every_backend_and_strategy
def test_far_past_the_windows_in_ragged_batches(form, backend, strategy, kv_dtype):
    exact, actual = beside_the_oracle(form, backend, strategy, kv_dtype, longest=300)
    assert divergence(exact, actual).mean() < 1e-5
    assert kv_dtype != "f32" or (exact - actual).abs().max() < 0.002


@pytest.mark.slow
@only("E2B", exhaustive("26B"), "gpt-oss")
def test_the_cuda_kernels_in_a_prefill_and_in_padded_steps(form):
    strategy = parse_strategy("paged").attach(
        load_llama(open_checkpoint(str(form)), backend_named("cuda")), 64, 3, "f32"
    )
    expected = oracle_logprobs(form, IDS)
    sequences = [strategy.open() for _ in range(3)]
    logits = strategy.prefill(sequences, [IDS[:18], IDS[:9], IDS[:1]]).cpu().log_softmax(-1)
    torch.testing.assert_close(logits, expected[[17, 8, 0]], atol=0.002, rtol=0)
    logits = strategy.step(sequences, [IDS[len(each) :][:2] for each in sequences]).cpu().log_softmax(-1)
    torch.testing.assert_close(logits, torch.stack([expected[at : at + 2] for at in (18, 9, 1)]), atol=0.002, rtol=0)


@only("E2B", "gpt-oss")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "strategy", ["block-mask-sliced", "snapkv:budget=56", "kvzip:keep=1", f"{METHODS}/selective.py:Selective:mass=1"]
)
def test_other_ways_to_attend_while_they_keep_everything(form, backend, strategy):
    assert_matches(form, kvchat.load(form, backend=backend, strategy=strategy, kv_dtype="f32", context=64).strategy)


@only("E2B", "gpt-oss")
@pytest.mark.parametrize("strategy", ["snapkv:budget=32", "kvzip:block=32"])
def test_the_back_ends_evict_alike(form, strategy):
    text = random_ids(100)
    caches = [kvchat.load(form, backend=each, strategy=strategy, kv_dtype="f32").strategy for each in BACKENDS]
    native, reference = (run_through(cache, text, steps=3) for cache in caches)
    torch.testing.assert_close(native, reference, atol=0.002, rtol=0)
    assert (native - oracle_logprobs(form, text)[-4:]).abs().max() > 0.01


@only("gpt-oss")
def test_sinks_stay_in_the_softmax_after_an_eviction(form):
    cache = kvchat.load(form, backend="torch", strategy="streaming:budget=16,block=4", kv_dtype="f32").strategy
    assert_evictions_replay(cache)


@only("E2B")
def test_tokens_that_are_still_on_the_device_get_their_rows(form):
    options = kvchat.Options(temperature=1, seed=0, max_tokens=20, ignore_eos=True)
    assert_logprobs_match(form, vars(load_running_ahead(form, kv_dtype="f32").complete(IDS, options)))


@only("E2B")
def test_layers_that_share_a_cache_get_only_the_wanted_tokens(form, monkeypatch):
    from kvchat.backends.torch_ops import TorchOps

    rows = []
    gated_linear = TorchOps.gated_linear
    monkeypatch.setattr(
        TorchOps, "gated_linear", lambda ops, x, *rest: rows.append(len(x)) or gated_linear(ops, x, *rest)
    )
    cache = kvchat.load(form, backend="torch").strategy
    cache.prefill([cache.open()], [IDS])
    assert rows == [45, 45, 1, 1, 1]
    assert sum(len(each.cache_group.layers) for each in cache.cache_manager.placements) == 3


@only("E2B", "26B", "12B")
def test_the_text_half_of_a_published_checkpoint(form, tmp_path):
    assert_matches(form, paged(as_published(form, tmp_path / "published")))


def test_as_gguf(form, tmp_path):
    assert_matches(form, paged(as_gguf(form, tmp_path / "model.gguf")))


def test_the_table_of_layers_inputs_is_only_mapped_even_in_blocks(tmp_path):
    folder = write_form(tmp_path / "model", "E2B", hidden_size_per_layer_input=32)
    checkpoint = open_checkpoint(str(as_gguf(folder, tmp_path / "model.gguf", table_type="Q8_0")))
    weights = load_file(folder / "model.safetensors")
    weights = {name: each.float() for name, each in weights.items()} | {
        LAYER_INPUTS: checkpoint.tensors.read(LAYER_INPUTS)
    }
    rounded = write_form(tmp_path / "rounded", "E2B", hidden_size_per_layer_input=32)
    save_file(weights, rounded / "model.safetensors", {"format": "pt"})
    backend = backend_named("native")
    packed = []
    pack_matrix = backend.pack_matrix
    backend.pack_matrix = lambda parts, bias: pack_matrix([packed.append(each.shape) or each for each in parts], bias)
    assert_matches(rounded, parse_strategy("paged").attach(load_llama(checkpoint, backend), 64, 1, "f32"))
    assert (320, 48) in packed and (320, 5 * 32) not in packed


@pytest.mark.parametrize("backend", [*BACKENDS, slow("cuda")])
def test_mxfp4_in_safetensors(backend, tmp_path):
    source = write_form(tmp_path / "source", "gpt-oss")
    checkpoint, device = open_checkpoint(str(as_mxfp4(source, tmp_path / "published"))), backend_named(backend)
    device.suit(checkpoint.config, is_exact=False)
    model = load_llama(checkpoint, device)
    strategy = parse_strategy("paged").attach(model, 64, 1, "f32")
    if backend == "native":  # it rounds the activations
        assert divergence(oracle_logprobs(source, IDS)[-21:], run_through(strategy, IDS, steps=20)).median() < 0.002
    else:
        assert_matches(source, strategy)
        assert all(part.format.name == "mxfp4" for part in model.layers[0].experts.weights.gate_up)


def test_quantising_beside_mxfp4_rounds_only_the_rest(tmp_path):
    source = write_form(tmp_path / "source", "gpt-oss")
    checkpoint, device = open_checkpoint(str(as_mxfp4(source, tmp_path / "published"))), backend_named("torch")
    device.suit(checkpoint.config, is_exact=False)
    model = load_llama(checkpoint, device, "q8", calibration=random_ids(99))
    layer = model.layers[0]
    assert (layer.mixer_out[0].format.name, layer.experts.weights.down[0].format.name) == ("q8", "mxfp4")
    actual = run_through(parse_strategy("paged").attach(model, 64), IDS, steps=20)
    assert divergence(oracle_logprobs(source, IDS)[-21:], actual).median() < 0.01


@only("E2B", "26B", "gpt-oss")
@pytest.mark.parametrize(("quantize", "most"), [("q8", 0.05), exhaustive("q4", 1)])
def test_quantised(form, quantize, most):
    model = load_llama(open_checkpoint(str(form)), backend_named("native"), quantize, calibration=random_ids(99))
    actual = run_through(parse_strategy("paged").attach(model, 64), IDS, steps=20)
    assert 1e-6 < divergence(oracle_logprobs(form, IDS)[-21:], actual).median() < most


def test_the_last_layer_sees_everything_whatever_the_config_says(tmp_path):
    folder = write_form(tmp_path, "12B")
    edit_json(folder / "config.json", layer_types=["sliding_attention", "full_attention"] + ["sliding_attention"] * 2)
    assert_matches(folder, paged(folder))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("E2B", {"num_kv_shared_layers": 3}, "a layer of each kind has its own"),
        ("E2B", {"use_bidirectional_attention": "all"}, "attends in both directions"),
        ("E2B", {"per_layer_config": {"2": {"sliding_window": 4}}}, "head_dim or num_key_value_heads"),
        ("E2B", {"attention_k_eq_v": True}, "v_proj.weight, which its config does not explain"),
        ("E2B", {"hidden_activation": "silu"}, "must be gelu_pytorch_tanh"),
        ("gpt-oss", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, "another number than 1"),
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit other than 7"),
        ("gpt-oss", {"quantization_config": {"quant_method": "awq"}}, "has AWQ weights"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(checkpoint_of, name, changes, words, tmp_path):
    family, settings = FORMS[name]
    for file in checkpoint_of(family, **settings).iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(CheckpointError, match=words):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize("name", ["12B", "gpt-oss"])
def test_keys_that_transformers_ignores_or_fills_in(name, tmp_path):
    ignored = {"hidden_activation": "silu"} if name == "gpt-oss" else {}
    edit_json(write_form(tmp_path, name) / "config.json", rope_parameters=None, **ignored)
    assert_matches(tmp_path, paged(tmp_path))


@pytest.mark.parametrize(
    ("form", "missing"),
    [("12B", "rope_freqs"), ("gpt-oss", "sliding_window"), ("gpt-oss", "freq_base")],
    indirect=["form"],
)
def test_a_gguf_file_that_lacks_a_setting_is_refused(form, missing, tmp_path):
    path = as_gguf(form, tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes().replace(missing.encode(), missing.upper().encode()))
    with pytest.raises(CheckpointError, match=missing):
        open_checkpoint(str(path))


def test_the_room_beside_mxfp4_grows_with_quantising_the_rest(monkeypatch):
    config = parse_config({"model_type": "gpt_oss", "vocab_size": 201088} | GPT_OSS_20B, "it")
    backend = backend_named("native")
    monkeypatch.setattr(backend, "free_memory", lambda: 13.5e9)
    with pytest.raises(kvchat.ModelError, match=r"q8.* would need 12"):
        room_beside_weights(config, backend, "none", 0.6575)
    assert room_beside_weights(config, backend, "q8", 0.6575) > 0


def test_blocks_without_their_scales_are_refused(tmp_path):
    folder = as_mxfp4(write_form(tmp_path / "source", "gpt-oss"), tmp_path / "published")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"down_proj_blocks .* lacks scales"):
        open_checkpoint(str(folder))


@only("E2B")
def test_it_is_not_split(form):
    with pytest.raises(kvchat.UsageError, match="shared keys and values cannot be split"):
        shard_for(open_checkpoint(str(form)).config, SimpleNamespace(parallel="tensor"))
