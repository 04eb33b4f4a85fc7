"""Tiny checkpoints of Gemma 4's forms and of gpt-oss."""

import json
import shutil

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.gguf_files import byte_level_keys, expert_pieces, finish
from tests.support import edit_json, oracle, write_checkpoint

_GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 12,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 30.0,
}
_ALIKE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_E2B = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 20,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 36}
_GPT_OSS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "sliding_window": 12, "num_local_experts": 5}
FORMS = {
    "E2B": ("gemma4_text", _GEMMA | _E2B),
    "26B": ("gemma4_text", _GEMMA | _ALIKE | _EXPERTS | {"hidden_size_per_layer_input": 0}),
    "12B": ("gemma4_unified_text", _GEMMA | _ALIKE),
    "gpt-oss": ("gpt_oss", _GPT_OSS | {"num_experts_per_tok": 2, "max_position_embeddings": 131072}),
}


def write_form(folder, name, **changes):
    family, settings = FORMS[name]
    return write_checkpoint(folder, family, **settings | changes)


def as_published(source, folder):
    """A Gemma 4 inside its multimodal wrapper, with the older keys, and tensors that sharing layers never read."""
    shutil.copytree(source, folder)
    text = json.loads((source / "config.json").read_text()) | {"use_bidirectional_attention": "vision"}
    (full, *_) = text.pop("per_layer_config").values()
    text |= {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full.get("num_key_value_heads")}
    wrapper = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    config = {"model_type": text["model_type"].removesuffix("_text"), "architectures": [wrapper], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))

    weights = load_file(source / "model.safetensors")
    if text["num_kv_shared_layers"]:
        for name in ("k_proj", "v_proj", "k_norm"):
            weights[f"model.layers.3.self_attn.{name}.weight"] = weights[f"model.layers.0.self_attn.{name}.weight"] * 2
    tensors = {name.replace("model.", "model.language_model.", 1): each for name, each in weights.items()}
    for name in ("audio_tower.output_proj", "embed_audio.embedding_projection", "embed_vision.embedding_projection"):
        tensors[f"model.{name}.weight"] = torch.ones(2, 2)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def as_mxfp4(source, folder):
    """gpt-oss as it is published. The source's experts become what transformers reads from those blocks."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    shutil.copytree(source, folder)
    generator = torch.Generator().manual_seed(0)
    expanded = load_file(source / "model.safetensors")
    packed = dict(expanded)
    for name in [name for name in expanded if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        usual = 127 - int(np.log2(2 * inputs**0.5))
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(usual - 1, usual + 1, shape, generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expanded[name] = convert_moe_packed_tensors(blocks, scales, dtype=expanded[name].dtype)
    save_file(expanded, source / "model.safetensors", {"format": "pt"})
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def _gemma_keys(config):
    layers = [config.per_layer_config[number] for number in range(config.num_hidden_layers)]
    sharing = config.num_kv_shared_layers * config.use_double_wide_mlp
    widths = [config.intermediate_size] * (len(layers) - sharing) + [2 * config.intermediate_size] * sharing
    raw = config.to_dict()
    return {
        "feed_forward_length": widths if sharing else widths[0],
        "attention.head_count_kv": [each.num_key_value_heads for each in layers],
        "attention.key_length": layers[-1].head_dim,
        "attention.key_length_swa": layers[0].head_dim,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "embedding_length_per_layer_input": raw.get("hidden_size_per_layer_input", 0),
        "expert_count": raw.get("num_experts"),
        "expert_used_count": raw.get("top_k_experts"),
        "expert_feed_forward_length": raw.get("moe_intermediate_size"),
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.dimension_count": layers[-1].head_dim,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }


def _gpt_oss_keys(config):
    return {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.intermediate_size,
        "rope.freq_base": 150000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }


def _gpt_oss_experts(name, stored):
    block = f"blk.{name.split('.')[2]}"
    kind = "bias" if name.endswith("bias") else "weight"
    stored = stored.swapaxes(1, -1)
    pieces = {"down": stored} if "down" in name else {"gate": stored[:, ::2], "up": stored[:, 1::2]}
    return {f"{block}.ffn_{key}_exps.{kind}": piece for key, piece in pieces.items()}


def as_gguf(folder, path, table_type="F32"):
    """As llama.cpp's converter writes it. `python -m benchmarks.families` tries that converter itself."""
    model = oracle(str(folder))
    config = model.config
    is_gemma = "gemma" in config.model_type
    architecture = "gemma4" if is_gemma else "gpt-oss"
    (enum,) = [each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(enum, config.num_hidden_layers)
    scales = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
    tensors = {}
    for name, tensor in model.state_dict().items():
        stored = tensor.numpy()
        if ".experts." in name:
            tensors |= expert_pieces(name, stored, "fused") if is_gemma else _gpt_oss_experts(name, stored)
        elif scale := scales.get(name.split(".", 3)[-1]):
            tensors[f"blk.{name.split('.')[2]}.{scale}"] = stored
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            spelled = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
            tensors[names.get_name(spelled, (".weight", ".bias"))] = stored
    keys = (_gemma_keys if is_gemma else _gpt_oss_keys)(config) | {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
    }
    if is_gemma:
        tensors["rope_freqs.weight"] = np.float32([1, 1e30, 1e30, 1e30]).repeat(keys["attention.key_length"] // 8)

    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({f"{architecture}.{key}": value for key, value in keys.items()} | byte_level_keys()).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[table_type if name.startswith("per_layer_token") else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(tensor), kind), raw_dtype=kind)
    return finish(writer, path)
