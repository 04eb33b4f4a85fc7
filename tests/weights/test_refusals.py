import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvchat.backends import base
from tests.support import edit_json, write_checkpoint

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def refused(cli, editable):
    return lambda *words, model=editable: cli("complete", "hi", "-m", model).assert_refused(1, *words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gemma2"}, ["architecture 'gemma2'", "Llama, Mistral"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["LlamaForSequenceClassification"]),
        ({"model_type": "granite", "num_local_experts": 8}, ["granite with experts", "Mixtral"]),
        ({"quantization_config": {"quant_method": "gptq"}}, ["GPTQ", "--quantize q4"]),
        ({"quantization_config": {"quant_method": "awq"}}, ["AWQ"]),
        ({"quantization_config": {"quant_method": "fp8"}}, ["FP8"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, ["RoPE type 'dynamic'"]),
        ({"rope_parameters": {"rope_type": "longrope"}}, ["short_factor", "4 positive numbers"]),
        ({"model_type": "granitemoehybrid", "architectures": None}, ["Mamba"]),
        ({"model_type": "gemma3", "architectures": None}, ["text_config"]),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, ["architecture 'mistral4'"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"hidden_act": "gelu"}, ["activation 'gelu'"]),
        ({"is_causal": False}, ["both directions"]),
        ({"hidden_size": "48"}, ["hidden_size", "whole number"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads", "divisor"]),
        ({"intermediate_size": 64}, ["has the shape", "config implies"]),
        ({"num_hidden_layers": 1}, ["model.layers.1", "does not explain"]),
        ({"num_hidden_layers": 3}, ["lacks the tensor model.layers.2"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers"]),
    ],
)
def test_configs(refused, editable, changes, words):
    edit_json(editable / "config.json", **changes)
    refused(*words)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.safetensors", POINTER, ["Git LFS pointer", "git lfs pull"]),
        ("tokenizer.json", POINTER, ["Git LFS pointer"]),
        ("model.safetensors", "", ["truncated"]),
        ("config.json", '{"model_type": ', ["config.json is truncated"]),
        ("tokenizer.json", "{}", ["tokenizer.json is truncated or damaged"]),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": 1}}', ["tokenizer_config.json", "damaged"]),
        ("generation_config.json", '{"top_p": 7}', ["generation_config.json", "top_p"]),
        ("config.json", None, ["no config.json"]),
        ("tokenizer.json", None, ["neither tokenizer.json nor tokenizer.model"]),
    ],
)
def test_files(refused, editable, name, content, words):
    (editable / name).unlink() if content is None else (editable / name).write_text(content)
    refused(*words)


def test_pickled_weights(refused, editable):
    pickled = (editable / "model.safetensors").rename(editable / "pytorch_model.bin")
    refused("pickled", "safetensors")
    refused("no GGUF file", "a folder", model=pickled)


@pytest.mark.parametrize(
    ("name", "dtype", "word"),
    [
        ("model.layers.0.self_attn.q_proj.bias", torch.float32, "does not explain"),
        ("model.norm.weight", torch.int8, "I8"),
    ],
)
def test_tensors(refused, editable, name, dtype, word):
    path = editable / "model.safetensors"
    save_file(load_file(path) | {name: torch.ones(48, dtype=dtype)}, path)
    refused(name, word)


def test_a_missing_shard(refused, tmp_path):
    folder = write_checkpoint(tmp_path / "sharded", shard="20KB")
    (shard := max(folder.glob("model-*"))).unlink()
    refused(f"{shard.name} is missing", model=folder)


@pytest.mark.parametrize("target", ["../model.safetensors", "{outside}", "..\\model.safetensors", "weights.bin"])
def test_an_index_cannot_point_outside_its_checkpoint(refused, editable, target):
    outside = (editable / "model.safetensors").rename(editable.parent / "model.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(outside), target.format(outside=outside))}
    (editable / "model.safetensors.index.json").write_text(json.dumps(index))
    refused("not a safetensors file inside the checkpoint")


def test_too_large_for_memory_says_how_much_and_what_would_fit(refused, cli, editable, monkeypatch):
    working = 300_344_064  # with the activations of 256 tokens
    monkeypatch.setattr(base, "available_memory", lambda: working + 200_000)
    refused("1 sequence needs 131.1 kB", "--context 562")
    assert cli("complete", "hi", "-n", 1, "-c", 562).status == 0
    monkeypatch.setattr(base, "available_memory", lambda: working + 100_000)
    refused("weights need 128.0 kB", "--quantize q8 would need")


def test_a_trainers_class_name_and_stored_sines_change_nothing(cli, editable):
    run = ["complete", "hi", "-n", 4, "--temp", 0, "--json"]
    edit_json(editable / "config.json", architectures=["FSDPLlamaForCausalLM"])
    cached = {f"model.layers.0.self_attn.rotary_emb.{name}_cached": torch.ones(4, 8) for name in ("cos", "sin")}
    save_file(load_file(editable / "model.safetensors") | cached, editable / "model.safetensors")
    assert cli(*run, "-m", editable).objects[0]["logprobs"] == cli(*run).objects[0]["logprobs"]
