"""Converts a checkpoint to the GGUF files that the peers read. Each is made once, and kept in build/gguf."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

from kvchat_weights import open_checkpoint

from .running import BUILD_FOLDER

GGUF_FOLDER = BUILD_FOLDER / "gguf"


def gguf_file(model: str, format: str, with_tokenizer: bool = False) -> Path:
    """The same weights as GGUF. A peer is fed token ids, so only kvchat needs the tokenizer."""
    path = GGUF_FOLDER / f"{Path(model).name}-{format}{'-whole' if with_tokenizer else ''}.gguf"
    if not path.exists():
        GGUF_FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if format == "f16":
            write_f16(model, partial, with_tokenizer)
        else:
            import llama_cpp

            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
            source = gguf_file(model, "f16", with_tokenizer)
            if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), settings):
                sys.exit(f"llama.cpp could not make {path}")
        partial.rename(path)
    return path


def write_f16(model: str, path: Path, with_tokenizer: bool) -> None:
    import gguf
    import torch

    from kvchat.text.load_template import templates_of
    from kvchat_weights.tensors import HEAD, expected_shapes

    checkpoint = open_checkpoint(model)
    writer = gguf.GGUFWriter(path, "llama")
    config = checkpoint.config
    (layer,) = set(config.layers)  # a Llama's are all alike
    for key, count in {
        "vocab_size": config.vocab_size,
        "context_length": config.max_context,
        "embedding_length": config.hidden_size,
        "feed_forward_length": layer.mlp.size,
        "block_count": len(config.layers),
        "attention.head_count": layer.mixer.heads,
        "attention.head_count_kv": layer.mixer.kv_heads,
    }.items():
        writer.add_uint32(f"llama.{key}", count)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.norm_eps)
    writer.add_float32("llama.rope.freq_base", config.rope.theta)
    keys = {"tokenizer.ggml.model": "none"}
    if with_tokenizer:
        # Importing the tests sets OMP_WAIT_POLICY, which a peer that starts later must not inherit.
        with patch.dict(os.environ):
            from tests.gguf_files import byte_level_keys

        keys = byte_level_keys((checkpoint.folder / "tokenizer.json").read_text(), pre="smollm")
        keys["tokenizer.chat_template"] = templates_of(checkpoint).get("default", "")
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, len(config.layers))
    for name in expected_shapes(config):
        tensor = checkpoint.tensors.read(name)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring rows
            tensor = torch.stack(tensor.unflatten(0, (-1, layer.mixer.head_dim)).chunk(2, dim=1), dim=2).flatten(0, 2)
        if name != HEAD or not config.tied:
            stored = tensor.half() if tensor.ndim == 2 else tensor.float()
            writer.add_tensor(names.get_name(name.removesuffix(".weight")) + ".weight", stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
