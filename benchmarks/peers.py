"""The peers' side of the benchmark. Each line on stdin asks for one timed run, which is answered in JSON.

python -m benchmarks.peers llama.cpp|transformers MODEL FORMAT DEPTH THREADS
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kvchat.compare import Workload, synthetic
from kvchat_weights import open_checkpoint

PREFILL, DECODE = 512, 64
GGUF_FOLDER = Path(__file__).parent.parent / "build/gguf"

Feed = Callable[[list[int], int], None]  # (tokens, their first position); what was cached from there on is dropped


def gguf_file(model: str, format: str) -> Path:
    """The same weights for llama.cpp. It is fed token ids, so the file needs no tokenizer."""
    path = GGUF_FOLDER / f"{Path(model).name}-{format}.gguf"
    if not path.exists():
        GGUF_FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if format == "f16":
            write_f16(model, partial)
        else:
            import llama_cpp

            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
            if llama_cpp.llama_model_quantize(bytes(gguf_file(model, "f16")), bytes(partial), settings):
                sys.exit(f"llama.cpp could not make {path}")
        partial.rename(path)
    return path


def write_f16(model: str, path: Path) -> None:
    import gguf
    import torch

    from kvchat_weights.tensors import HEAD, expected_shapes

    checkpoint, writer = open_checkpoint(model), gguf.GGUFWriter(path, "llama")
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
    writer.add_tokenizer_model("none")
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


def llama_cpp_variants(model: str, format: str, context: int, threads: int) -> Iterator[Feed]:
    import llama_cpp

    for flash_attn in (False, True):
        settings = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attn}
        peer = llama_cpp.Llama(str(gguf_file(model, format)), verbose=False, **settings)

        def feed(tokens: list[int], start: int, peer: llama_cpp.Llama = peer) -> None:
            peer.n_tokens = start
            peer.eval(tokens)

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
    depth, started = len(workload.context[0]), time.perf_counter()
    feed(workload.prompts[0], depth)
    prefilled = time.perf_counter()
    for position, token in enumerate(workload.steps[0], depth + PREFILL):
        feed([token], position)
    return PREFILL / (prefilled - started), DECODE / (time.perf_counter() - prefilled)


def main(peer: str, model: str, format: str, depth: str, threads: str) -> None:
    variants = {"llama.cpp": llama_cpp_variants, "transformers": transformers_variants}[peer]
    workload = synthetic(30000, PREFILL, DECODE, int(depth))
    feeds = list(variants(model, format, int(depth) + PREFILL + DECODE, int(threads)))
    for feed in feeds:
        feed(workload.context[0] or workload.steps[0], 0)  # also the warm-up
    for _ in sys.stdin:
        # The peer gets the better of its settings, for each figure separately.
        best = map(max, zip(*(rates(feed, workload) for feed in feeds)))
        print(json.dumps(dict(zip(("prefill_tok_s", "decode_tok_s"), best))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
