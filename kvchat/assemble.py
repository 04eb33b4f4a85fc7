"""Hands a checkpoint's tensors to a back end, one matrix at a time."""

import torch

from kvchat_weights import Checkpoint
from kvchat_weights.tensors import EMBEDDING, HEAD

from .backends.base import AnyCache, Backend, Matrix, Vector
from .formats import Weight, quantize
from .llama import Layer, Llama
from .weight_cache import WeightCache

# At 4 bits these would cost more accuracy than they save memory.
_SENSITIVE = (EMBEDDING, HEAD, "q_proj.weight", "k_proj.weight", "v_proj.weight")


def load_llama(
    checkpoint: Checkpoint, backend: Backend[Matrix, Vector, AnyCache], keep: bool = True
) -> Llama[Matrix, Vector]:
    """`keep` is whether quantised weights are stored for the next time."""
    config, tensors = checkpoint.config, checkpoint.tensors
    stored = WeightCache(checkpoint, enabled=keep)

    def vector(name: str) -> Vector:
        return backend.pack_vector(tensors.read(f"{name}.weight").float().clone())

    def weight(name: str) -> Weight:
        if backend.quantize == "none":
            return tensors.read(name)
        format = "q8" if name.endswith(_SENSITIVE) else backend.quantize
        return stored.get(name, format, lambda: quantize(tensors.read(name), format))

    def matrix(*names: str, gated: bool = False) -> Matrix:
        """Several matrices that read the same input become one."""
        parts = [weight(f"{name}.weight") for name in names]
        biases = [tensors.read(f"{name}.bias").float() for name in names if f"{name}.bias" in tensors]
        return backend.pack_matrix(parts, torch.cat(biases) if biases else None, gated)

    def layer(name: str) -> Layer[Matrix, Vector]:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        return Layer(
            attention_norm=vector(f"{name}.input_layernorm"),
            qkv=matrix(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj"),
            qk_norms=(vector(f"{attention}.q_norm"), vector(f"{attention}.k_norm")) if config.qk_norm else None,
            attention_out=matrix(f"{attention}.o_proj"),
            mlp_norm=vector(f"{name}.post_attention_layernorm"),
            gate_up=matrix(f"{mlp}.gate_proj", f"{mlp}.up_proj", gated=True),
            down=matrix(f"{mlp}.down_proj"),
        )

    # The largest matrices go first, while there is room for a source beside its packed form.
    embedding = matrix(EMBEDDING.removesuffix(".weight"))
    head = embedding if tensors.head_is_embedding() else matrix(HEAD.removesuffix(".weight"))
    layers = [layer(f"model.layers.{index}") for index in range(config.layers)]
    frequencies = backend.pack_vector(config.rope.frequencies(config.head_dim))
    return Llama(config, backend, embedding, frequencies, layers, vector("model.norm"), head)
