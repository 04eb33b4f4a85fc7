"""Which of a GGUF file's tensors make the model, and how they are named."""

import re

from ..config import Config
from ..layout import TensorLayout
from ..mapping import Stored
from .header import Header

_PAIR_NEIGHBOURS = ("llama", "ministral3", "smollm3", "granite", "granitemoe", "mixtral")
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm token_embd_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q attn_qkv",
    "self_attn.gate_proj": "attn_q attn_qkv",
    "self_attn.k_proj": "attn_k attn_qkv",
    "self_attn.v_proj": "attn_v attn_qkv",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "attention_out_norm": "post_attention_norm",
    "post_attention_layernorm": "ffn_norm post_attention_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp_out_norm": "post_ffw_norm",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.{}.gate_proj": "ffn_gate_exps ffn_gate_up_exps ffn_gate.{}",
    "mlp.experts.{}.up_proj": "ffn_up_exps ffn_gate_up_exps ffn_up.{}",
    "mlp.experts.{}.down_proj": "ffn_down_exps ffn_down.{}",
    "mlp.expert_bias": "exp_probs_b.bias",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp ffn_gate",
    "mlp.shared_expert.up_proj": "ffn_up_shexp ffn_up",
    "mlp.shared_expert.down_proj": "ffn_down_shexp ffn_down",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv attn_qkv_gate",
    "linear_attn.in_proj_z": "attn_gate attn_qkv_gate",
    "linear_attn.in_proj_b": "ssm_beta ssm_beta_alpha",
    "linear_attn.in_proj_a": "ssm_alpha ssm_beta_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_model_projection": "/per_layer_model_proj",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "mlp.router_scale": "ffn_gate_inp.scale",
    "mlp.expert_scales": "ffn_down_exps.scale",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv1d": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
}
_FUSED_GATE = {"mlp.gate_proj": "ffn_up"}


def layout_of(config: Config) -> TensorLayout:
    names = _NAMES | _FUSED_GATE if config.family == "phi3" else _NAMES
    return TensorLayout(names, "blk", pairs_neighbours=config.family in _PAIR_NEIGHBOURS, rates_are_logs=False)


def weights_of(header: Header, config: Config) -> dict[str, Stored]:
    """Without RoPE's settings, which a file also keeps as tensors, and the last blocks if those only guess ahead."""
    blocks = header.keys[f"{header.keys['general.architecture']}.block_count"]
    guessing = [rf"blk\.{number}\." for number in range(len(config.layers), blocks)]
    unused = re.compile("|".join([r"rope_freqs\.", "rope_factors_", *guessing]))
    return {name: tensor for name, tensor in header.tensors.items() if not unused.match(name)}
