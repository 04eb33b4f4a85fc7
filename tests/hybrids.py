"""Tiny checkpoints with recurrent layers."""

import json
import shutil

import torch
from safetensors.torch import save_file

from tests.gguf_files import stacked_experts
from tests.support import write_checkpoint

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
