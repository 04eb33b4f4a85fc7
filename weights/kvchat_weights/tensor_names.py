"""What each family's safetensors call the tensors of shapes.py, as TensorLayout.names."""

SHARED_MLP = {
    "mlp.gate_proj": "shared_mlp.input_linear",
    "mlp.up_proj": "shared_mlp.input_linear",
    "mlp.down_proj": "shared_mlp.output_linear",
}
PHI3 = {
    "self_attn.q_proj": "self_attn.qkv_proj",
    "self_attn.k_proj": "self_attn.qkv_proj",
    "self_attn.v_proj": "self_attn.qkv_proj",
    "mlp.gate_proj": "mlp.gate_up_proj",
    "mlp.up_proj": "mlp.gate_up_proj",
}
GEMMA3 = {
    "attention_out_norm": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
GEMMA4 = GEMMA3 | {
    "per_layer_model_projection": "/model.per_layer_model_projection",
    "mlp.router": "router.proj",
    "mlp.router_scale": "router.scale",
    "mlp.expert_scales": "router.per_expert_scale",
    "mlp.experts.{}.gate_proj": "experts.gate_up_proj experts.{}.gate_proj",
    "mlp.experts.{}.up_proj": "experts.gate_up_proj experts.{}.up_proj",
    "mlp.experts.{}.down_proj": "experts.down_proj experts.{}.down_proj",
    **{f"mlp.shared_expert.{name}_proj": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
# A tensor for each expert, or one for all: as they were first published, and as transformers has them in memory.
EXPERT = {
    "mlp.router": "mlp.gate mlp.router block_sparse_moe.gate block_sparse_moe.router.layer block_sparse_moe.router",
    **{
        f"mlp.experts.{{}}.{name}": (
            f"mlp.experts.{{}}.{name} block_sparse_moe.experts.{{}}.{mixtrals} "
            f"block_sparse_moe.{granites} mlp.experts.{stacked} block_sparse_moe.experts.{stacked}"
        )
        for name, mixtrals, granites, stacked in (
            ("gate_proj", "w1", "input_linear", "gate_up_proj"),
            ("up_proj", "w3", "input_linear", "gate_up_proj"),
            ("down_proj", "w2", "output_linear", "down_proj"),
        )
    },
}
QWEN3_5 = EXPERT | {"self_attn.gate_proj": "self_attn.q_proj"}
LFM2 = {
    "model.norm": "model.embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_norm": "self_attn.q_layernorm",
    "self_attn.k_norm": "self_attn.k_layernorm",
    "self_attn.o_proj": "self_attn.out_proj",
    "conv.conv1d": "conv.conv",
    "mlp.router": "feed_forward.gate",
    "mlp.expert_bias": "feed_forward.expert_bias",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.experts.{}.gate_proj": "feed_forward.experts.{}.w1 feed_forward.experts.gate_up_proj",
    "mlp.experts.{}.up_proj": "feed_forward.experts.{}.w3 feed_forward.experts.gate_up_proj",
    "mlp.experts.{}.down_proj": "feed_forward.experts.{}.w2 feed_forward.experts.down_proj",
}
