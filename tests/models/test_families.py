"""Every family, as transformers writes it, on every back end and strategy."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import kvchat
from kvchat.cache.registry import parse_strategy
from kvchat.diagnostics.replay import replay
from kvchat.models.load_weights import load_llama
from kvchat_weights import open_checkpoint
from tests.support import (
    BACKENDS,
    FORGETTING,
    SHAPE,
    STRATEGIES,
    byte_level_tokenizer,
    edit_json,
    exhaustive,
    oracle_logprobs,
    random_ids,
    randomized,
    run_through,
    write_checkpoint,
)

IDS = random_ids(45)
TRAINED = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
YARN = {"rope_type": "yarn", "factor": 4.0} | TRAINED
WINDOW = {"use_sliding_window": True, "sliding_window": 12}
MULTIPLIERS = {
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.2,
    "logits_scaling": 0.8,
}
DENSE = MULTIPLIERS | {"num_local_experts": 0, "layer_types": ["attention"] * 2, "shared_intermediate_size": 80}
DENSE["mamba_n_heads"] = 4  # unused, but checked
FACTORS = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
PHI_4_MINI = {
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75} | FACTORS
}
GEMMA = {
    "num_hidden_layers": 6,
    "head_dim": 16,
    "query_pre_attn_scalar": 200,
    "sliding_window": 12,
    "final_logit_softcapping": 5.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    },
}
MINISTRAL = {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}


def rope(settings, theta=100.0):
    return {"rope_parameters": settings | {"rope_theta": theta}}


# tests/promises pins a digest for each. Add to them, and change none.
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
    "granite": ("granite", MULTIPLIERS | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "granite 4": ("granitemoehybrid", DENSE | {"position_embedding_type": "rope", "tie_word_embeddings": True}),
    "granite 4, nope": ("granitemoehybrid", DENSE),
    "phi-3": ("phi3", {"sliding_window": 12}),
    "phi-4-mini, short": ("phi3", PHI_4_MINI | {"original_max_position_embeddings": 64}),
    "gemma 3": ("gemma3_text", GEMMA),
    "ministral 3": ("ministral3", rope(YARN | MINISTRAL) | {"head_dim": 16}),
}


def assert_matches(folder, strategy, expected=None):
    expected = oracle_logprobs(folder, IDS) if expected is None else expected
    torch.testing.assert_close(run_through(strategy, IDS, steps=2), expected[-3:], atol=0.002, rtol=0)


def assert_evictions_replay(cache):
    sequence = cache.open()
    logits = []
    evictions = {}
    for token in IDS:
        logits.append(cache.step([sequence], [[token]])[0])
        if survivors := cache.survivors(sequence):
            evictions[survivors.length] = survivors
    expected = replay(cache.model, IDS, [(cache.cache_group, list(evictions.values()))])
    torch.testing.assert_close(torch.cat(logits), expected, atol=0.002, rtol=0)


def paged(folder):
    return kvchat.load(folder, kv_dtype="f32").strategy


@pytest.fixture(params=FAMILIES)
def family(request, checkpoint_of):
    model_type, changes = FAMILIES[request.param]
    return checkpoint_of(model_type, **changes)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_family_matches_transformers(family, backend):
    model, expected = kvchat.load(family, backend=backend).strategy.model, oracle_logprobs(family, IDS)
    for name in STRATEGIES:
        assert_matches(family, parse_strategy(name).attach(model, 64, 1, "f32"), expected)


# Between them, these use every operation. The others differ from them only in what the host computes.
WITH_OWN_OPERATIONS = ["llama 3.2", "qwen3", "smollm3", "granite", "phi-4-mini, short", "gemma 3", "ministral 3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "strategy"),
    [
        (name, strategy) if name in WITH_OWN_OPERATIONS and strategy == "paged" else exhaustive(name, strategy)
        for name in FAMILIES
        for strategy in STRATEGIES
    ],
    indirect=["family"],
)
def test_every_family_matches_transformers_on_cuda(family, strategy):
    pytest.importorskip("triton")
    from tests.backends.cuda.support import cuda_backend

    model = load_llama(open_checkpoint(str(family)), cuda_backend())
    assert_matches(family, parse_strategy(strategy).attach(model, 64, 1, "f32"))


@pytest.mark.parametrize(
    ("family", "type_key"),
    [*((name, "type") for name in FAMILIES), ("llama 3.2", "rope_type"), ("phi-4-mini, short", "rope_type")],
    indirect=["family"],
)
def test_the_spelling_of_transformers_4(family, tmp_path, type_key):
    shutil.copytree(family, tmp_path, dirs_exist_ok=True)
    config = json.loads((family / "config.json").read_text())
    scaling = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    theta, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
    old = {"rope_theta": theta, "rope_scaling": None if kind == "default" else scaling | {type_key: kind}}
    derived = ["rope_parameters", "dtype", "layer_types", "no_rope_layers"]
    if config["model_type"] == "granitemoehybrid":
        derived.remove("layer_types")
    if config["model_type"] == "gemma3_text":
        old["rope_local_base_freq"] = config["rope_parameters"]["sliding_attention"]["rope_theta"]
    if kind == "longrope":
        old["rope_scaling"][type_key] = "su"
        old["partial_rotary_factor"] = old["rope_scaling"].pop("partial_rotary_factor")
    edit_json(tmp_path / "config.json", remove=derived, torch_dtype=config["dtype"], **old)
    assert_matches(family, paged(tmp_path))


def test_longrope_takes_its_long_factors_only_in_a_longer_context(tmp_path, caplog):
    folder = write_checkpoint(tmp_path, "phi3", **PHI_4_MINI | TRAINED)
    short = paged(folder)
    assert short.context == 32 and not caplog.text
    expected = oracle_logprobs(folder, IDS[:32])[-3:]
    torch.testing.assert_close(run_through(short, IDS[:32], steps=2), expected, atol=0.002, rtol=0)
    assert_matches(folder, kvchat.load(folder, kv_dtype="f32", context=64).strategy)
    assert "long RoPE factors" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granite 4", "phi-4-mini, short", "gemma 3", "ministral 3"])
def test_the_newer_families_under_caches_that_forget_and_quantised(name, checkpoint_of):
    model_type, changes = FAMILIES[name]
    folder = checkpoint_of(model_type, **changes)
    model = kvchat.load(folder, backend="torch").strategy.model
    for each in FORGETTING:
        assert_matches(folder, parse_strategy(f"{each}:budget=56").attach(model, 64, 1, "f32"))
    quantized = run_through(kvchat.load(folder, quantize="q8").strategy, IDS, steps=2)
    assert (quantized - oracle_logprobs(folder, IDS)[-3:]).abs().mean() < 0.4  # unrelated ones differ by about 2

    # Evicting moves keys to other positions, with each layer's own RoPE.
    cache = parse_strategy("streaming:budget=16,block=4").attach(model, 64, 1, "f32")
    assert_evictions_replay(cache)


@pytest.mark.parametrize(("outer", "name"), [("gemma3", "gemma 3"), ("mistral3", "ministral 3"), ("mistral3", "nemo")])
def test_the_text_half_of_a_model_that_sees(outer, name, tmp_path):
    model_type, changes = FAMILIES[name]
    text = SHAPE | changes | {"model_type": model_type, "final_logit_softcapping": None}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(outer, text_config=text, vision_config=vision | {"image_size": 28})
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(byte_level_tokenizer())
    with torch.no_grad():
        expected = model.eval()(torch.tensor([IDS])).logits[0].log_softmax(-1)
    assert_matches(tmp_path, paged(tmp_path), expected)
    # As transformers names them in memory.
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(tmp_path, paged(tmp_path), expected)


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
    cache = kvchat.load(editable).strategy
    assert (cache.context, cache.max_batch, cache.cache.slots) == (131072, 16, 16 * 8192)
    assert kvchat.load(editable, strategy="static-masked").strategy.context == 8192
