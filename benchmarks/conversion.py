"""Converts a checkpoint to the GGUF files that the peers read. Each is made once, and kept in build/gguf."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from kvchat_weights import Checkpoint, Config, open_checkpoint
from kvchat_weights.arrays import Numpy
from kvchat_weights.config import ExpertsSpec
from kvchat_weights.gguf.tensors import layout_of
from kvchat_weights.shapes import HEAD, expected_shapes

from .running import BUILD_FOLDER

ARCHITECTURES = {"llama": "llama", "granitemoe": "granitemoe", "qwen3_moe": "qwen3moe"}
# Kinds of file. Each is mostly of the type in its name, but IQ2_M is of IQ2_S.
FEW_BITS = ["MXFP4", "Q3_K_M", "Q2_K", "IQ3_S", "IQ3_XXS", "IQ2_M", "IQ2_XS", "IQ2_XXS"]
GGUF_FOLDER = BUILD_FOLDER / "gguf"
LLAMA_CPP = BUILD_FOLDER / "llama.cpp"  # its source, which `make bench` fetches
# The converter does not know SmolLM2's tokenizer beside another family's config.
CONVERT = """
import convert_hf_to_gguf
from conversion import base, gemma, qwen
base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
gemma.Gemma4Model.set_vocab = base.TextModel._set_vocab_gpt2
{}
convert_hf_to_gguf.main()
"""


def gguf_file(model: str, format: str, with_tokenizer: bool = False) -> Path:
    """The same weights as GGUF. A peer is fed token ids, so only kvchat needs the tokenizer."""
    path = GGUF_FOLDER / f"{Path(model).name}-{format}{'-whole' if with_tokenizer else ''}.gguf"
    if not path.exists():
        GGUF_FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        config = open_checkpoint(model).config
        if format == "f16" and config.family not in ARCHITECTURES:
            convert(Path(model), partial, "f16", *["--no-mtp"] * bool(config.recurrent_layers), merges=False)
        elif format == "MXFP4_MOE":  # its experts are that already
            convert(Path(model), partial, "q8_0")
        elif format == "f16":
            write_f16(model, partial, with_tokenizer)
        else:
            quantize(model, gguf_file(model, "f16", with_tokenizer), partial, format)
        partial.rename(path)
    return path


def convert(folder: Path, path: Path, format: str, *flags: str, merges: bool = True) -> None:
    """With llama.cpp's own converter. ik_llama.cpp cannot read the projections that it `merges`."""
    if not LLAMA_CPP.is_dir():
        sys.exit("llama.cpp's source is missing. Run `make bench`.")
    code = CONVERT.format("" if merges else "qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()")
    command = [sys.executable, "-c", code, folder.resolve(), "--outfile", path.resolve(), "--outtype", format, *flags]
    done = subprocess.run(list(map(str, command)), cwd=LLAMA_CPP, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"llama.cpp could not convert {folder}:\n{done.stderr[-2000:]}")


def quantize(model: str, source: Path, path: Path, format: str) -> None:
    """With llama.cpp's quantiser."""
    import gguf
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{'MXFP4_MOE' if format == 'MXFP4' else format}")
    overrides = {
        "MXFP4": (b"attn_|ffn_", gguf.GGMLQuantizationType.MXFP4),  # which it would give only to experts
        # ik_llama.cpp would repack a table of Q6_K, and then look up nonsense.
        "Q4_K_M": (b"per_layer_token_embd", gguf.GGMLQuantizationType.Q5_1),
    }
    if format in overrides:
        settings.tt_overrides = (llama_cpp.llama_model_tensor_override * 2)(overrides[format])
    if format.startswith("IQ"):
        powers = importance(open_checkpoint(model))
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [(name.encode(), power.ctypes.data_as(floats), len(power)) for name, power in powers.items()]
        settings.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), settings):
        sys.exit(f"llama.cpp could not make {path}")


def importance(checkpoint: Checkpoint) -> dict[str, Numpy]:
    """llama.cpp's importance matrix is the mean square of each input, which kvchat's calibration measures too."""
    from kvchat.models.quantization.calibrate import calibrate, calibration_tokens

    layout = layout_of(checkpoint.config)
    powers = {}

    def observe(names: list[str], power: Any) -> None:
        powers.update({layout.stored_name(name, ()): power.numpy() for name in names})

    calibrate(checkpoint, calibration_tokens(checkpoint), observe)
    return powers


def model_keys(config: Config) -> dict[str, int | float]:
    (layer,) = set(config.layers)
    mixer = config.attention_layers[0]
    keys = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_context,
        "embedding_length": config.hidden_size,
        "feed_forward_length": layer.mlp.size,
        "block_count": len(config.layers),
        "attention.head_count": mixer.heads,
        "attention.head_count_kv": mixer.kv_heads,
        "attention.key_length": mixer.head_dim,
        "attention.value_length": mixer.head_dim,
        "attention.layer_norm_rms_epsilon": config.norm_eps,
        "rope.freq_base": config.rope.theta,
    }
    if isinstance(layer.mlp, ExpertsSpec):
        keys["expert_count"] = layer.mlp.experts
        keys["expert_used_count"] = layer.mlp.chosen
        keys["expert_feed_forward_length"] = layer.mlp.size
    if config.family == "granitemoe":
        keys["attention.scale"] = config.query_gain.factor * mixer.head_dim**-0.5
        keys["embedding_scale"] = config.embedding_scale
        keys["residual_scale"] = config.residual_scale
        keys["logit_scale"] = 1 / config.logit_scale
    return keys


def tensors_of(checkpoint: Checkpoint) -> Iterator[tuple[str, Numpy]]:
    """As llama.cpp's converter names and arranges them."""
    config = checkpoint.config
    layout = layout_of(config)
    stacks: dict[str, list[str]] = {}
    for name in expected_shapes(config):
        if name != HEAD or not config.tied:
            stacks.setdefault(layout.stored_name(name, ()), []).append(name)
    for stored_name, names in stacks.items():
        tensors = map(checkpoint.tensors.floats, names)
        if "_exps" in stored_name:
            yield stored_name, np.stack([each.astype(np.float16) for each in tensors])
            continue
        (tensor,) = tensors
        if layout.pairs_neighbours and stored_name.endswith(("attn_q.weight", "attn_k.weight")):
            halves = tensor.reshape(-1, 2, config.attention_layers[0].head_dim // 2, config.hidden_size)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        yield stored_name, tensor if tensor.ndim == 1 or "gate_inp" in stored_name else tensor.astype(np.float16)


def write_f16(model: str, path: Path, with_tokenizer: bool) -> None:
    import gguf

    from kvchat.text.load_template import templates_of

    checkpoint = open_checkpoint(model)
    architecture = ARCHITECTURES[checkpoint.config.family]
    writer = gguf.GGUFWriter(path, architecture)
    keys: dict[str, Any] = {f"{architecture}.{key}": value for key, value in model_keys(checkpoint.config).items()}
    keys["tokenizer.ggml.model"] = "none"
    if with_tokenizer:
        # Importing the tests sets OMP_WAIT_POLICY, which a peer that starts later must not inherit.
        with patch.dict(os.environ):
            from tests.gguf_files import byte_level_keys

        keys |= byte_level_keys((checkpoint.folder / "tokenizer.json").read_text(), pre="smollm")
        keys["tokenizer.ggml.eos_token_id"] = min(checkpoint.eos_ids)
        keys["tokenizer.chat_template"] = templates_of(checkpoint).get("default", "")
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors_of(checkpoint):
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
