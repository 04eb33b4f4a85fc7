"""A model whose layers differ in every size. No family declares one, so the oracle is a forward pass written here."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import kvchat
from kvchat.backends.choose import choose_backend
from kvchat.cache.config_digest import config_digest
from kvchat.cache.registry import parse_strategy
from kvchat.diagnostics import conformance, forgetting_conformance, selfcheck, tiny
from kvchat.models.load_weights import load_llama
from kvchat_weights import checkpoint
from kvchat_weights.config import AttentionSpec, DenseSpec, LayerSpec
from kvchat_weights.parsing import parse_config
from kvchat_weights.rope import Rope
from tests.support import BACKENDS, STRATEGIES, byte_level_tokenizer, exhaustive, random_ids, run_through

HIDDEN = 40
VOCAB = 320
ROPE = Rope("default", 10000)
LAYERS = (
    LayerSpec(AttentionSpec(6, 2, 16, 9, ROPE), DenseSpec(50)),
    LayerSpec(AttentionSpec(3, 3, 24, None, ROPE), DenseSpec(130, "gelu")),
    LayerSpec(AttentionSpec(4, 1, 24, None, None), DenseSpec(33)),
    LayerSpec(AttentionSpec(6, 2, 16, None, Rope("default", 500)), DenseSpec(70)),
)
SETTINGS = tiny.CONFIG | {"hidden_size": HIDDEN, "vocab_size": VOCAB, "attention_bias": False}


def with_unlike_layers(raw, source):
    return replace(parse_config(raw, source), layers=LAYERS, rope=ROPE)


def random_weights():
    shapes = {"model.embed_tokens": (VOCAB, HIDDEN), "lm_head": (VOCAB, HIDDEN), "model.norm": (HIDDEN,)}
    for index, layer in enumerate(LAYERS):
        dim, inner = layer.mixer.head_dim, layer.mlp.size
        queries, keys = layer.mixer.heads * dim, layer.mixer.kv_heads * dim
        own = {
            "input_layernorm": (HIDDEN,),
            "self_attn.q_proj": (queries, HIDDEN),
            "self_attn.k_proj": (keys, HIDDEN),
            "self_attn.v_proj": (keys, HIDDEN),
            "self_attn.q_norm": (dim,),
            "self_attn.k_norm": (dim,),
            "self_attn.o_proj": (HIDDEN, queries),
            "post_attention_layernorm": (HIDDEN,),
            "mlp.gate_proj": (inner, HIDDEN),
            "mlp.up_proj": (inner, HIDDEN),
            "mlp.down_proj": (HIDDEN, inner),
        }
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
    generator = torch.Generator().manual_seed(0)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: 1 + each / 4 if "norm" in name else each / each.shape[1] ** 0.5 for name, each in noise.items()}


WEIGHTS = random_weights()


def norm(x, name):
    return F.rms_norm(x, x.shape[-1:], WEIGHTS[name], 1e-6)


def linear(x, name):
    return x @ WEIGHTS[name].T


def rotated(heads, theta):
    _, count, dim = heads.shape
    angles = torch.arange(count)[:, None] * theta ** -(torch.arange(0, dim, 2) / dim)
    turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.exp(1j * angles)
    return torch.cat((turned.real, turned.imag), dim=-1)


def attention(x, name, mixer, visible):
    q, k, v = (linear(x, f"{name}.{each}_proj").view(len(x), -1, mixer.head_dim).transpose(0, 1) for each in "qkv")
    q, k = norm(q, f"{name}.q_norm"), norm(k, f"{name}.k_norm")
    if mixer.rope:
        q, k = rotated(q, mixer.rope.theta), rotated(k, mixer.rope.theta)
    if mixer.window:
        visible = visible.triu(1 - mixer.window)
    attended = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return linear(attended.transpose(0, 1).flatten(1), f"{name}.o_proj")


def expected_logprobs(ids, visible=None):
    visible = torch.ones(len(ids), len(ids), dtype=torch.bool).tril() if visible is None else visible
    x = WEIGHTS["model.embed_tokens"][ids]
    for index, layer in enumerate(LAYERS):
        name = f"model.layers.{index}"
        x = x + attention(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", layer.mixer, visible)
        normed = norm(x, f"{name}.post_attention_layernorm")
        activation = partial(F.gelu, approximate="tanh") if layer.mlp.activation == "gelu" else F.silu
        inner = activation(linear(normed, f"{name}.mlp.gate_proj")) * linear(normed, f"{name}.mlp.up_proj")
        x = x + linear(inner, f"{name}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head").log_softmax(-1)


def assert_reply_matches(reply, tolerance=2e-4):
    prompt, tokens = reply["prompt_ids"], reply["token_ids"]
    expected = expected_logprobs(prompt + tokens)[len(prompt) - 1 : -1]
    assert reply["logprobs"] == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=tolerance)


def write_model(folder):
    folder.mkdir()
    save_file({f"{name}.weight": each for name, each in WEIGHTS.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(SETTINGS))
    (folder / "tokenizer.json").write_text(byte_level_tokenizer())
    return folder


@pytest.fixture(autouse=True)
def unlike_layers(monkeypatch):
    for module in (checkpoint, tiny):
        monkeypatch.setattr(module, "parse_config", with_unlike_layers)


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model")


def backend_named(name):
    if name != "cuda":
        return choose_backend(name, "cpu", 1)
    pytest.importorskip("triton")
    from tests.backends.cuda.support import cuda_backend

    return cuda_backend()


def attached(folder, backend, strategy):
    model = load_llama(checkpoint.open_checkpoint(str(folder)), backend_named(backend))
    return parse_strategy(strategy).attach(model, 64, 1, "f32")


EVERY_BACKEND = [*BACKENDS, pytest.param("cuda", marks=pytest.mark.slow)]


@pytest.mark.parametrize("strategy", ["paged", "static-masked"])
@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_logits_match(folder, backend, strategy):
    ids = random_ids(24)
    actual = run_through(attached(folder, backend, strategy), ids, steps=1)
    torch.testing.assert_close(actual, expected_logprobs(ids)[-2:], atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_logits_match_after_an_eviction(folder, backend):
    """Without sinks the survivors keep their distances, so a mask says all that an eviction does."""
    ids = random_ids(17)
    strategy = attached(folder, backend, "streaming:budget=16,sinks=0")
    sequence = strategy.open()
    strategy.prefill([sequence], [ids[:-1]])
    actual = strategy.step([sequence], [ids[-1:]])[0, 0].cpu().log_softmax(-1)
    visible = torch.ones(17, 17, dtype=torch.bool).tril()
    visible[-1, : sequence.forgotten] = False
    assert sequence.forgotten
    torch.testing.assert_close(actual, expected_logprobs(ids, visible)[-1], atol=2e-4, rtol=0)


@pytest.mark.parametrize(("quantize", "tolerance"), [("none", 2e-4), ("q8", 0.3)])
def test_an_engine_goes_on_from_its_saved_cache(folder, tmp_path, quantize, tolerance):
    load = partial(kvchat.load, folder, quantize=quantize, kv_dtype="f32", context=128)
    ids = random_ids(60)
    load().save_cache(tmp_path / "saved.kv", ids[:50])
    engine = load()
    engine.load_cache(tmp_path / "saved.kv")
    reply = engine.complete(ids, kvchat.Options(max_tokens=4, temperature=0, ignore_eos=True))
    assert reply.cached_tokens == 50
    assert_reply_matches(vars(reply), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "checks"),
    [
        ("paged", conformance.CHECKS),
        *(exhaustive(name, conformance.CHECKS) for name in STRATEGIES[1:]),
        exhaustive("snapkv", forgetting_conformance.FORGETTING_CHECKS),
    ],
)
def test_the_conformance_checks_pass(strategy, checks):
    for check in checks:
        check(strategy, "native")


def test_a_kernel_that_is_wrong_for_one_head_size_is_not_trusted(monkeypatch):
    config = with_unlike_layers(SETTINGS, "test")
    for faulty, passes in ((16, False), (24, False), (32, True)):

        def error(backend, *arguments, head_dim, faulty=faulty, **shape):
            return float(backend.trusts("gate") and head_dim == faulty)

        monkeypatch.setattr(selfcheck, "largest_error", error)
        assert selfcheck.SelfCheck(backend_named("cuda"), config, "auto", remember=False).passes("gate") == passes


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_change_in_any_one_layer_changes_the_name_of_saved_caches(family):
    config = parse_config(SETTINGS | {"model_type": family}, "test")
    configs = [config]
    for index, layer in enumerate(config.layers):
        changes = {"heads": 12, "kv_heads": 1, "head_dim": 8, "window": 5, "rope": Rope("default", 7)}
        mixers = [replace(layer.mixer, **{name: value}) for name, value in [*changes.items(), ("rope", None)]]
        mlps = [
            replace(layer.mlp, size=7),
            *{DenseSpec(layer.mlp.size, name) for name in ("silu", "gelu")} - {layer.mlp},
        ]
        for changed in [*(replace(layer, mixer=each) for each in mixers), *(replace(layer, mlp=each) for each in mlps)]:
            configs.append(replace(config, layers=(*config.layers[:index], changed, *config.layers[index + 1 :])))
    assert len(set(map(config_digest, configs))) == len(configs) == 17
