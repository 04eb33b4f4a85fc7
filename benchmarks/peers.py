"""The peers' side of the benchmark. Each line on stdin asks for one timed run, which is answered in JSON.

python -m benchmarks.peers llama.cpp|ik_llama.cpp|transformers MODEL FORMAT DEPTH THREADS
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

from kvchat.diagnostics.workloads import Workload, synthetic
from kvchat_weights import open_checkpoint

from .running import processor_facts

PREFILL = 512
DECODE = 64
BUILD_FOLDER = Path(__file__).parent.parent / "build"
GGUF_FOLDER = BUILD_FOLDER / "gguf"
IK_LIBRARY_FOLDER = BUILD_FOLDER / "ik_llama.cpp/vendor/ik_llama.cpp/src"  # `make bench` builds it

Feed = Callable[[list[int], int], None]  # (tokens, their first position); what was cached from there on is dropped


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

    from kvchat.text.load_template import template_of
    from kvchat_weights.tensors import HEAD, expected_shapes
    from tests.gguf_files import byte_level_keys

    checkpoint = open_checkpoint(model)
    writer = gguf.GGUFWriter(path, "llama")
    config = checkpoint.config
    for key, count in {
        "vocab_size": config.vocab_size,
        "context_length": config.max_context,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.layers,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
    }.items():
        writer.add_uint32(f"llama.{key}", count)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.norm_eps)
    writer.add_float32("llama.rope.freq_base", config.rope.theta)
    keys = {"tokenizer.ggml.model": "none"}
    if with_tokenizer:
        keys = byte_level_keys((checkpoint.folder / "tokenizer.json").read_text(), pre="smollm")
        keys["tokenizer.chat_template"] = template_of(checkpoint) or ""
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name in expected_shapes(config):
        tensor = checkpoint.tensors.read(name)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring rows
            tensor = torch.stack(tensor.unflatten(0, (-1, config.head_dim)).chunk(2, dim=1), dim=2).flatten(0, 2)
        if name != HEAD or not config.tied:
            stored = tensor.half() if tensor.ndim == 2 else tensor.float()
            writer.add_tensor(names.get_name(name.removesuffix(".weight")) + ".weight", stored.numpy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def gguf_files(model: str, format: str) -> list[str]:
    """Where the processor multiplies bfloat16, a peer may be faster with that than with float16."""
    if model.endswith(".gguf"):
        return [model]
    has_bf16 = "avx512_bf16" in processor_facts().get("flags", "")
    formats = ["f16", "BF16"] if format == "f16" and has_bf16 else [format]
    return [str(gguf_file(model, each)) for each in formats]


def llama_cpp_variants(model: str, format: str, context: int, threads: int) -> Iterator[Feed]:
    import llama_cpp

    for path, flash_attn in product(gguf_files(model, format), (False, True)):
        settings = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attn}
        peer = llama_cpp.Llama(path, verbose=False, **settings)

        def feed(tokens: list[int], start: int, peer: llama_cpp.Llama = peer) -> None:
            peer.n_tokens = start
            peer.eval(tokens)

        yield feed


def ik_llama_cpp_variants(model: str, format: str, context: int, threads: int) -> Iterator[Feed]:
    libraries = sorted(IK_LIBRARY_FOLDER.glob("libllama.*"))
    if not libraries:  # its wheel has a library too, but not one that is built for this processor
        sys.exit("ik_llama.cpp is not built. Run `make bench`.")
    os.environ["IK_LLAMA_CPP_LIB_PATH"] = str(libraries[0])
    from ik_llama_cpp import _ctypes_api as ik
    from ik_llama_cpp._internals import make_batch_range

    ik.llama_backend_init()
    for path, repacks in product(gguf_files(model, format), (False, True)):
        model_settings = ik.llama_model_default_params()
        model_settings.n_gpu_layers = 0
        model_settings.repack_tensors = repacks
        model_settings.use_mmap = not repacks
        settings = ik.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = threads
        peer = ik.llama_init_from_model(ik.llama_model_load_from_file(path.encode(), model_settings), settings)

        def feed(tokens: list[int], start: int, peer: int = peer) -> None:
            ik._lib.llama_kv_cache_seq_rm(ctypes.c_void_p(peer), 0, start, -1)
            if ik.llama_decode(peer, make_batch_range(tokens, pos_start=start)):
                sys.exit("ik_llama.cpp failed to decode")

        yield feed


def transformers_variants(model: str, format: str, context: int, threads: int) -> Iterator[Feed]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    for dtype in ("float32", "bfloat16"):
        peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        cache = transformers.DynamicCache(config=peer.config)

        def feed(
            tokens: list[int], start: int, peer: torch.nn.Module = peer, cache: transformers.Cache = cache
        ) -> None:
            if surplus := cache.get_seq_length() - start:
                cache.crop(-surplus)
            peer(torch.tensor([tokens]), past_key_values=cache, logits_to_keep=1)

        yield feed


def rates(feed: Feed, workload: Workload) -> tuple[float, float]:
    depth = len(workload.context[0])
    started = time.perf_counter()
    feed(workload.prompts[0], depth)
    prefilled = time.perf_counter()
    for position, token in enumerate(workload.steps[0], depth + PREFILL):
        feed([token], position)
    return PREFILL / (prefilled - started), DECODE / (time.perf_counter() - prefilled)


PEERS = {"llama.cpp": llama_cpp_variants, "ik_llama.cpp": ik_llama_cpp_variants, "transformers": transformers_variants}


def main(peer: str, model: str, format: str, depth: str, threads: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a peer's own printing must not get among the answers
    variants = PEERS[peer]
    workload = synthetic(30000, PREFILL, DECODE, int(depth))
    feeds = list(variants(model, format, int(depth) + PREFILL + DECODE, int(threads)))
    for feed in feeds:
        feed(workload.context[0] or workload.steps[0], 0)  # also the warm-up
    print("ready", file=answers, flush=True)
    for _ in sys.stdin:
        # The peer gets the better of its settings, for each figure separately.
        best = map(max, zip(*(rates(feed, workload) for feed in feeds)))
        print(json.dumps(dict(zip(("prefill_tok_s", "decode_tok_s"), best))), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
