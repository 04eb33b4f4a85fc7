"""Families whose published weights have not been run, beside llama.cpp. `make bench` has their speed.

python -m benchmarks.families [files] [vocabulary]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import kvchat
from kvchat.text.gguf_tokenizer import build_tokenizer
from kvchat_weights.gguf.header import read_header
from kvchat_weights.gguf.vocabulary import vocabulary_of
from tests import hybrids, windowed
from tests.support import oracle_logprobs, random_ids, write_checkpoint

from .checkpoints import add_tokenizer
from .conversion import LLAMA_CPP, convert, quantize
from .gguf_models import peer_logits
from .quality import kl
from .running import choose, header, row

TOKENS = 640
SEPARATOR = "\n__ggml_vocab_test__\n"
IN_MXFP4 = "gpt-oss, with experts in MXFP4"
# Rows of whole blocks. llama.cpp has one size for keys and values, and no factor for the experts' weights.
SHAPE: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "head_dim": 64,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "block_multiple_of": 256,
    "routed_scaling_factor": 1.0,
    "dtype": torch.float32,
}


WINDOWED: dict[str, Any] = {
    "vocab_size_per_layer_input": SHAPE["vocab_size"],
    "global_head_dim": 128,
    "sliding_window": 100,
    **{key: value for key, value in SHAPE.items() if not key.startswith(("linear", "shared", "block", "routed"))},
}


# llama.cpp rounds the ends of YaRN's ramp, whatever a file says. gpt-oss does not.
ROUNDED_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": True}


def write_tiny(name: str, folder: Path) -> tuple[Path, Path]:
    """For transformers, and as such a model is published."""
    source, published = folder / "source", folder / "published"
    if name in hybrids.HYBRIDS:
        write_checkpoint(source, name, **hybrids.HYBRIDS[name] | SHAPE)
        return source, hybrids.as_published(source, published) if name.startswith("qwen") else source
    if name.startswith("gpt-oss"):
        windowed.write_form(source, "gpt-oss", **WINDOWED, rope_parameters=ROUNDED_YARN)
        return source, windowed.as_mxfp4(source, published) if name == IN_MXFP4 else source
    windowed.write_form(source, name, **WINDOWED | ({"hidden_size_per_layer_input": 256} if name == "E2B" else {}))
    return source, windowed.as_published(source, published)


def files() -> None:
    """Tiny random models, as llama.cpp's converter and quantiser write them. KL is from transformers' answers."""
    header("Family", "File", "Largest difference from llama.cpp", "KL", "llama.cpp's")
    ids = random_ids(TOKENS, vocab=SHAPE["vocab_size"])
    for family in (*hybrids.HYBRIDS, *windowed.FORMS, IN_MXFP4):
        with tempfile.TemporaryDirectory() as temporary:
            source, folder = write_tiny(family, Path(temporary))
            exact = oracle_logprobs(source, ids)
            add_tokenizer(folder)
            whole = Path(temporary, "F32.gguf")
            convert(folder, whole, "f32")
            for format in ("F32",) if family == IN_MXFP4 else ("F32", "Q8_0", "Q4_K_M"):
                path = Path(temporary, f"{format}.gguf")
                if path != whole:
                    quantize(str(folder), whole, path, format)
                cache = kvchat.load(path, kv_dtype="f32", max_batch=1).strategy
                ours = cache.step([cache.open()], [ids])[0].log_softmax(-1)
                theirs = peer_logits(path, ids, flash_attn=False).log_softmax(-1)
                figures = (float((ours - theirs).abs().max()), kl(exact, ours), kl(exact, theirs))
                row(family, format, *(f"{each:.2g}" for each in figures))


def vocabulary() -> None:
    """llama.cpp's own tests. LFM2 splits like llama-bpe."""
    header("Vocabulary", "Texts with its ids")
    for name in ("qwen35", "llama-bpe", "gemma-4"):
        path = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
        tokenizer = build_tokenizer(vocabulary_of(read_header(path), name))
        texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
        equal = sum(tokenizer.encode(text) == ids for text, ids in zip(texts, expected, strict=True))
        row(name, f"{equal} of {len(texts)}")


if __name__ == "__main__":
    for measure in choose([files, vocabulary], sys.argv[1:], __doc__):
        measure()
