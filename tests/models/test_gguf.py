"""GGUF's weights, against the gguf package's dequantisation and transformers running that."""

import functools
import importlib.util

import gguf
import numpy as np
import pytest
import torch

import kvchat
from kvchat.backends.choose import choose_backend
from kvchat.backends.native import variants
from kvchat.backends.native.backend import NativeBackend
from kvchat.cache.registry import parse_strategy
from kvchat.core.quantized import select, unpack
from kvchat.models import panel_store
from kvchat.models.blocks import pack_pieces
from kvchat.models.load_weights import load_llama
from kvchat_weights import blocks, open_checkpoint
from kvchat_weights.codebooks import codebook
from tests.gguf_files import BLOCK_TYPES, WIDE, Type, convert, random_blocks
from tests.models.test_families import FAMILIES, IDS, assert_matches, paged
from tests.plans import plan_of
from tests.support import FORGETTING, STRATEGIES, oracle_logprobs, run_through, write_checkpoint

ALL_TYPES = [*BLOCK_TYPES, "F16", "BF16", "F32"]
# These have settings for which GGUF has no key.
UNCONVERTIBLE = ("llama 3.1, sharded", "mistral", "qwen2", "qwen3, tuned yarn", "smollm3", "gemma 3", "granite 4, nope")
CONVERTIBLE = {name: each for name, each in FAMILIES.items() if name not in UNCONVERTIBLE} | {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "gemma 3": ("gemma3_text", FAMILIES["gemma 3"][1] | {"query_pre_attn_scalar": 16}),
}


def matrix_of(kind, outputs=37, inputs=768):
    stored = random_blocks(kind, outputs, inputs)
    return pack_pieces([blocks.BLOCK_TYPES[kind].decode(stored)]), gguf.dequantize(stored, Type[kind])


@functools.cache
def native_backend(variant):
    return NativeBackend(2, variant)


def run_natively(variant, table, body=lambda ops, x: x):
    backend = native_backend(variant)
    packed = backend.pack_matrix([table], None)
    rows = table.outputs if hasattr(table, "outputs") else len(table)
    run = backend.capture(lambda ops: ops.select_outputs(body(ops, ops.embed(packed))), [])
    return run(plan_of(list(range(rows))))


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_weights_equal_the_gguf_packages(kind):
    packed, expected = matrix_of(kind)
    assert np.array_equal(blocks.BLOCK_TYPES[kind].decode(random_blocks(kind, 37, 768)).values(), expected)
    assert np.array_equal(unpack(packed).values(), expected)
    assert np.array_equal(unpack(select(packed, range(3, 20), range(96, 544))).values(), expected[3:20, 96:544])
    for variant in variants.usable():
        assert np.array_equal(run_natively(variant, packed), expected)


def test_every_exponent_of_mxfp4_is_exact():
    stored = random_blocks("MXFP4", 250, 32)
    stored[:, 0] = range(250)  # greater ones overflow float32
    packed, expected = pack_pieces([blocks.BLOCK_TYPES["MXFP4"].decode(stored)]), gguf.dequantize(stored, Type.MXFP4)
    assert np.array_equal(unpack(packed).values(), expected)
    assert np.array_equal(run_natively(variants.usable()[0], packed), expected)


@pytest.mark.parametrize("kind", ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"])
def test_every_point_of_a_grid_is_the_gguf_packages(kind):
    theirs, ours = getattr(gguf.quants, kind), codebook(kind.lower())
    theirs.init_grid()
    assert np.array_equal(ours.levels[ours.grid], theirs.grid[0, 0])


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_weights_take_little_more_than_in_the_file(kind):
    most = 1.03 if kind in BLOCK_TYPES[:10] else 1.13
    assert matrix_of(kind, outputs=32)[0].nbytes <= most * random_blocks(kind, 32, 768).nbytes


@pytest.mark.parametrize("variant", variants.usable())
@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_native_products_round_only_the_activations(kind, variant):
    packed, weights = matrix_of(kind, outputs=150)
    matrix = native_backend(variant).pack_matrix([packed], None)
    generator = np.random.default_rng(0)
    for rows in (1, 2, 3, 5, 13):
        # Codes times a scale for each 32, which rounding gives back.
        codes = generator.integers(-127, 128, (rows, 24, 32))
        codes[..., 0] = 127
        x = (codes * generator.uniform(0.001, 0.02, (rows, 24, 1))).reshape(rows, -1).astype(np.float32)
        actual = run_natively(variant, x, lambda ops, x: ops.linear(x, matrix))
        np.testing.assert_allclose(actual, x.astype(np.float64) @ weights.T, atol=2e-5)


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_every_family_matches_transformers(name, tmp_path):
    model_type, changes = CONVERTIBLE[name]
    folder = write_checkpoint(tmp_path / "source", model_type, **changes)
    assert_matches(folder, paged(convert(folder, tmp_path / "model.gguf", ["F16", "F32", "BF16"])))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The checkpoint, and the file: every matrix has another type than its neighbours."""
    folder = write_checkpoint(tmp_path_factory.mktemp("source"), **WIDE)
    return folder, convert(folder, tmp_path_factory.mktemp("mixed") / "mixed.gguf", ALL_TYPES)


@pytest.mark.parametrize("backend", ["native", "torch", pytest.param("cuda", marks=pytest.mark.slow)])
def test_mixed_types_under_every_strategy(mixed, backend):
    folder, path = mixed
    if backend != "cuda":
        chosen = choose_backend(backend, None, 2)
    elif importlib.util.find_spec("triton"):
        from tests.backends.cuda.support import cuda_backend

        chosen = cuda_backend()
    else:
        pytest.skip("needs Triton")
    model = load_llama(open_checkpoint(str(path)), chosen)
    ids = IDS[:8] if backend == "cuda" else IDS  # its interpreter is slow
    expected = oracle_logprobs(folder, ids)[-3:]
    for name in STRATEGIES + FORGETTING if backend != "cuda" else ["paged"]:
        actual = run_through(parse_strategy(name).attach(model, 64, 1, "f32"), ids, steps=2)
        if backend == "native":  # it rounds activations, which a random model magnifies
            assert (actual - expected).abs().mean() < 0.08
        else:
            torch.testing.assert_close(actual, expected, atol=0.002, rtol=0)


def test_fused_and_partly_rotated_blocks(tmp_path):
    folder = write_checkpoint(tmp_path / "source", "phi3", **WIDE, partial_rotary_factor=0.75)
    path = convert(folder, tmp_path / "phi.gguf", ["Q5_K", "Q4_0", "Q6_K"])
    assert_matches(folder, kvchat.load(path, backend="torch", kv_dtype="f32").strategy)


def test_the_packed_copy_gives_the_same_reply(mixed, cli, monkeypatch, home):
    monkeypatch.setattr(panel_store, "MIN_BYTES", 0)
    first, second = (cli("complete", "hi", "-n", 5, "--temp", 0, "--json", "-m", mixed[1]).objects[0] for _ in range(2))
    assert len(list(home.rglob("packed/mixed-gguf-*"))) == 1 and first["logprobs"] == second["logprobs"]


def test_blocks_are_not_rounded_again_but_floats_may_be(mixed, cli, editable, tmp_path):
    run = ["complete", "hi", "-n", 4, "--temp", 0, "--json", "-q", "q8", "-m"]
    asked, plain = cli(*run, mixed[1]), cli(*run, mixed[1], "-q", "none")
    assert "quantised already" in asked.err and asked.objects[0]["logprobs"] == plain.objects[0]["logprobs"]
    path = convert(editable, tmp_path / "floats.gguf")
    assert cli(*run, path).objects[0]["logprobs"] == cli(*run, editable).objects[0]["logprobs"]


def test_the_files_suppressed_tokens_are_never_written(editable, tmp_path):
    options = kvchat.Options(temperature=0, max_tokens=8, ignore_eos=True)
    usual = kvchat.load(convert(editable, tmp_path / "free.gguf")).complete("hi", options).token_ids
    path = convert(editable, tmp_path / "bound.gguf", keys={"tokenizer.ggml.suppress_tokens": usual})
    written = kvchat.load(path).complete("hi", options).token_ids
    assert len(written) == 8 and set(written).isdisjoint(usual)


def test_a_saved_cache_is_reused_and_compare_names_the_weights(mixed, cli, tmp_path):
    run = ["complete", "the weather is fine " * 9, "-n", 1, "--json", "-m", mixed[1], "--prompt-cache", tmp_path / "kv"]
    assert cli(*run).objects[0]["cached_tokens"] == 0 and cli(*run).objects[0]["cached_tokens"] > 30
    report = cli("compare", "-m", mixed[1], "-n", 2, "--prompt-tokens", 8, "--repeats", 1)
    assert report.status == 0 and "gguf weights" in report.out
