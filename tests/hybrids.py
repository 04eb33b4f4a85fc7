"""Tiny checkpoints with recurrent layers."""

import json
import shutil

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from tests.gguf_files import byte_level_keys, expert_pieces, finish, stacked_experts
from tests.support import oracle, write_checkpoint, write_parrot
from tests.tool_use import like_qwen

_QWEN = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 36,
}
_LFM2 = {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 36}
HYBRIDS = {
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN | _EXPERTS | {"shared_expert_intermediate_size": 28},
    "lfm2": _LFM2 | {"block_multiple_of": 20, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
}
QWEN = "qwen3_5_text"
# As Qwen3.5's: the prompt opens the reasoning, which is dropped from all replies before the last question.
REWRITING = like_qwen(
    "{% set last = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' and not m.content.startswith('<tool_response>') %}"
    "{% set last.question = loop.index %}{% endif %}{% endfor %}",
    keeps_reasoning="loop.index > last.question",
)


def write_agent(folder):
    """It answers anything with some reasoning, and then a call."""
    call = "\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    return write_parrot(folder, ["Hm.", "\n</think>\n\n", "<tool_call>", call], family=QWEN, **HYBRIDS[QWEN])


def write_hybrid(folder, family=QWEN, **changes):
    return write_checkpoint(folder, family, **HYBRIDS[family] | changes)


def as_published(source, folder):
    """A Qwen3.5 inside its multimodal wrapper, with stacked experts, and a layer that guesses ahead."""
    shutil.copytree(source, folder)
    text = json.loads((source / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    wrapper = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    config = {"model_type": text["model_type"].removesuffix("_text"), "architectures": [wrapper], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink()

    weights = stacked_experts(source)
    tensors = {name.replace("model.", "model.language_model."): each for name, each in weights.items()}
    attending = f"model.layers.{text['layer_types'].index('full_attention')}."
    for name, each in weights.items():
        if name.startswith(attending):
            tensors[name.replace(attending, "mtp.layers.0.")] = each.clone()
    hidden = text["hidden_size"]
    for name in ("mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "model.visual.merger.norm"):
        tensors[f"{name}.weight"] = torch.ones(hidden)
    tensors["mtp.fc.weight"] = torch.ones(hidden, 2 * hidden)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _tiled(tensor, config, axis=0, width=None):
    """The value heads, which come last along the axis, in the order in which they take the key heads."""
    heads = torch.arange(config.linear_num_value_heads * (width or config.linear_value_head_dim))
    order = heads.view(config.linear_num_key_heads, -1, width or config.linear_value_head_dim).transpose(0, 1).flatten()
    before = tensor.shape[axis] - len(order)
    return tensor.index_select(axis, torch.cat((torch.arange(before), before + order)))


def _as_converted(name, tensor, config):
    if "linear_attn" not in name:
        return tensor + 1 if "norm" in name and config.model_type.startswith("qwen") else tensor.squeeze()
    if name.endswith(("A_log", "dt_bias", "in_proj_a.weight", "in_proj_b.weight")):
        return _tiled(-tensor.exp() if "A_log" in name else tensor, config, width=1)
    return tensor if "norm" in name else _tiled(tensor.squeeze(), config, axis=int("out_proj" in name))


def _gguf_keys(config):
    raw = config.to_dict()
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": raw.get("norm_eps") or config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "expert_count": raw.get("num_experts"),
        "expert_used_count": raw.get("num_experts_per_tok"),
        "expert_feed_forward_length": raw.get("moe_intermediate_size"),
    }
    if config.model_type.startswith("lfm2"):
        return keys | {
            "attention.head_count_kv": [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types],
            "shortconv.l_cache": config.conv_L_cache,
            "leading_dense_block_count": raw.get("num_dense_layers"),
            "expert_weights_scale": raw.get("routed_scaling_factor"),
        }
    return keys | {
        "block_count": config.num_hidden_layers + 1,
        "nextn_predict_layers": 1,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "rope.dimension_count": config.head_dim // 4,
        "expert_shared_feed_forward_length": raw.get("shared_expert_intermediate_size"),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def as_gguf(folder, path, merged=False):
    """As llama.cpp's converter writes it. `python -m benchmarks.families` tries that converter itself."""
    model = oracle(str(folder))
    config = model.config
    architecture = config.model_type.removesuffix("_text").replace("_", "")
    (enum,) = [each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(enum, config.num_hidden_layers)
    tensors = {}
    for name, tensor in model.state_dict().items():
        stored = _as_converted(name, tensor, config).contiguous().numpy()
        spelled = name.replace("dt_bias", "dt_proj.bias").replace("expert_bias", "expert_bias.bias")
        if ".experts." in name:
            tensors |= expert_pieces(name, stored, "stacked")
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            tensors[names.get_name(spelled, (".weight", ".bias"))] = stored
    for name in list(tensors) if merged else ():
        for first, second, both in (
            ("attn_qkv", "attn_gate", "attn_qkv_gate"),
            ("ssm_beta", "ssm_alpha", "ssm_beta_alpha"),
        ):
            if f".{first}." in name:
                halves = [tensors.pop(name), tensors.pop(name.replace(first, second))]
                tensors[name.replace(first, both)] = np.concatenate(halves)
    keys = _gguf_keys(config)
    keys["feed_forward_length"] = next((len(each) for name, each in tensors.items() if ".ffn_up." in name), None)
    if "nextn_predict_layers" in keys:
        tensors[f"blk.{config.num_hidden_layers}.nextn.enorm.weight"] = np.ones(config.hidden_size, np.float32)

    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({f"{architecture}.{key}": value for key, value in keys.items()} | byte_level_keys()).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    return finish(writer, path)
