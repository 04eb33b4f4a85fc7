"""Hands a checkpoint's tensors to a back end, one matrix at a time."""

from collections import Counter
from functools import partial

import torch

from kvchat_weights import Checkpoint
from kvchat_weights.tensors import EMBEDDING, HEAD

from .backends.base import AnyCache, Backend, Matrix, Vector
from .formats import Weight, quantize
from .llama import Layer, Llama
from .share import Columns, Share, as_slice, scaled
from .weight_cache import WeightCache

# At 4 bits these would cost more accuracy than they save memory.
_SENSITIVE = (EMBEDDING, HEAD, "q_proj.weight", "k_proj.weight", "v_proj.weight")


def load_llama(
    checkpoint: Checkpoint,
    backend: Backend[Matrix, Vector, AnyCache],
    keep: bool = True,
    share: Share | None = None,
    read: Counter[str] | None = None,
) -> Llama[Matrix, Vector]:
    """`keep` is whether quantised weights are stored for the next time. `read` counts the matrices' bytes."""
    config, tensors, quantized = checkpoint.config, checkpoint.tensors, backend.quantize != "none"
    stored, own = WeightCache(checkpoint, enabled=keep), share or Share(config)
    hidden, dim = range(config.hidden_size), config.head_dim
    queries, keys = scaled(own.heads, dim), scaled(own.kv_heads, dim)

    def vector(name: str) -> Vector:
        return backend.pack_vector(tensors.read(f"{name}.weight").float().clone())

    def weight(name: str, rows: range, columns: range) -> Weight:
        source = partial(tensors.read, name, as_slice(rows), as_slice(columns))
        if not quantized:
            return source()
        format = "q8" if name.endswith(_SENSITIVE) else backend.quantize
        label = name if own.ranks == 1 else f"{name}.{rows.start}-{rows.stop}.{columns.start}-{columns.stop}"
        return stored.get(label, format, lambda: quantize(source(), format))

    def matrix(outputs: dict[str, range], inputs: Columns | None = None, gated: bool = False) -> Matrix:
        """Several matrices that read the same input become one."""
        parts = [weight(f"{name}.weight", rows, inputs.held if inputs else hidden) for name, rows in outputs.items()]
        biased = [name for name in outputs if f"{name}.bias" in tensors and not (inputs and own.rank)]  # once in a sum
        biases = [tensors.read(f"{name}.bias", as_slice(outputs[name])).float() for name in biased]
        if read is not None:
            read["layers" if ".layers." in min(outputs) else "embeddings"] += sum(each.nbytes for each in parts)
        return backend.pack_matrix(parts, torch.cat(biases) if biases else None, gated)

    def layer(name: str) -> Layer[Matrix, Vector]:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        return Layer(
            attention_norm=vector(f"{name}.input_layernorm"),
            qkv=matrix({f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}),
            qk_norms=(vector(f"{attention}.q_norm"), vector(f"{attention}.k_norm")) if config.qk_norm else None,
            attention_out=matrix({f"{attention}.o_proj": hidden}, own.attention_inputs(quantized)),
            mlp_norm=vector(f"{name}.post_attention_layernorm"),
            gate_up=matrix({f"{mlp}.gate_proj": own.inner, f"{mlp}.up_proj": own.inner}, gated=True),
            down=matrix({f"{mlp}.down_proj": hidden}, own.down_inputs(quantized)),
        )

    # The largest matrices go first, while there is room for a source beside its packed form.
    embedding = matrix({EMBEDDING.removesuffix(".weight"): own.vocab})
    tied = tensors.head_is_embedding(as_slice(own.vocab))
    head = embedding if tied else matrix({HEAD.removesuffix(".weight"): own.vocab})
    layers = [layer(f"model.layers.{index}") for index in range(config.layers)]
    frequencies = backend.pack_vector(config.rope.frequencies(config.head_dim))
    return Llama(config, backend, embedding, frequencies, layers, vector("model.norm"), head)
