"""Every family, as transformers writes it, on every back end and strategy."""

import importlib.util
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import kvchat
from kvchat.cache.registry import parse_strategy
from kvchat.models.load_weights import load_llama
from kvchat_weights import open_checkpoint
from tests.support import BACKENDS, STRATEGIES, edit_json, oracle_logprobs, random_ids, run_through, write_checkpoint

IDS = random_ids(45)
TRAINED = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
YARN = {"rope_type": "yarn", "factor": 4.0} | TRAINED
WINDOW = {"use_sliding_window": True, "sliding_window": 12}


def rope(settings, theta=100.0):
    return {"rope_parameters": settings | {"rope_theta": theta}}


FAMILIES = {
    "llama 2": ("llama", {"num_key_value_heads": 6, "dtype": torch.float16}),
    "llama 3.1, sharded": ("llama", rope(LLAMA3) | {"shard": "20KB"}),
    "llama 3.2": ("llama", rope(LLAMA3) | {"tie_word_embeddings": True, "head_dim": 20}),
    "codellama, linear": ("llama", rope({"rope_type": "linear", "factor": 4.0}, 1e6) | {"dtype": torch.float32}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 12}),
    "nemo": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "qwen2": ("qwen2", WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen2.5, yarn": ("qwen2", rope(YARN)),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3, tuned yarn": (
        "qwen3",
        rope(YARN | {"mscale": 1.5, "mscale_all_dim": 0.7, "beta_fast": 4, "truncate": False}),
    ),
    "smollm3": ("smollm3", WINDOW | {"num_hidden_layers": 4, "no_rope_layer_interval": 2}),
}


def assert_matches(folder, strategy, expected=None):
    expected = oracle_logprobs(folder, IDS) if expected is None else expected
    torch.testing.assert_close(run_through(strategy, IDS, steps=2), expected[-3:], atol=0.002, rtol=0)


def paged(folder):
    return kvchat.load(folder, kv_dtype="f32").strategy


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    model_type, changes = FAMILIES[request.param]
    return write_checkpoint(tmp_path_factory.mktemp("family"), model_type, **changes)


@pytest.mark.parametrize("backend", [*BACKENDS, pytest.param("cuda", marks=pytest.mark.slow)])
def test_every_family_matches_transformers(family, backend):
    if backend != "cuda":
        model = kvchat.load(family, backend=backend).strategy.model
    elif importlib.util.find_spec("triton"):
        from tests.backends.cuda.support import cuda_backend

        model = load_llama(open_checkpoint(str(family)), cuda_backend())
    else:
        pytest.skip("needs Triton")
    for name in STRATEGIES:
        assert_matches(family, parse_strategy(name).attach(model, 64, 1, "f32"))


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_the_spelling_of_transformers_4(family, tmp_path, type_key):
    for path in family.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    config = json.loads((family / "config.json").read_text())
    scaling = config["rope_parameters"]
    theta, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
    old = {"rope_theta": theta, "rope_scaling": None if kind == "default" else scaling | {type_key: kind}}
    derived = ["rope_parameters", "dtype", "layer_types", "no_rope_layers"]
    edit_json(tmp_path / "config.json", remove=derived, torch_dtype=config["dtype"], **old)
    assert_matches(family, paged(tmp_path))


@pytest.mark.parametrize("stored", ["as the head", "twice", "differing"])
def test_tied_embeddings_however_they_are_stored(tmp_path, stored):
    folder = write_checkpoint(tmp_path, tie_word_embeddings=True)
    tensors, expected = load_file(folder / "model.safetensors"), oracle_logprobs(folder, IDS)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    embedding = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = embedding.flip(0) if stored == "differing" else embedding.clone()
    if stored == "as the head":
        del tensors["model.embed_tokens.weight"]
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    save_file(tensors, folder / "model.safetensors")
    strategy = paged(folder)
    assert (strategy.model.head is strategy.model.embedding) == (stored != "differing")
    assert_matches(folder, strategy, expected.flip(1) if stored == "differing" else expected)


def test_the_index_decides_which_files_are_read(tmp_path):
    folder = write_checkpoint(tmp_path, shard="20KB")
    save_file({"tok_embeddings.weight": torch.ones(2, 2)}, folder / "consolidated.safetensors")
    assert_matches(folder, paged(folder))


def test_a_long_context_model_gets_a_modest_cache(editable):
    edit_json(editable / "config.json", max_position_embeddings=131072)
    assert kvchat.load(editable).strategy.context == 8192
