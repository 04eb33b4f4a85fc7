"""Compiles each launch that a real model makes. Run without TRITON_INTERPRET: `compile_kernels.py ARCH`."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvchat.backends.base import DTYPES, CacheShape
from kvchat.backends.cuda import elementwise, paged_attention, quantized
from kvchat.backends.torch_cache import TorchCache
from kvchat.core.formats import Q4, Q8
from kvchat.models.quantization.encode import quantize

# hidden, intermediate, heads, KV heads, head_dim
MODELS = {"Llama-3.1-8B": (4096, 14336, 32, 8, 128), "SmolLM2-360M": (960, 2560, 15, 5, 64)}
TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.int8: "i8", torch.uint8: "u8"}
TYPES |= {torch.int32: "i32", torch.int64: "i64"}
compiled = {}


def compile_instead(kernel, *arguments, grid, warmup, **options):
    signature, constants, hints = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif torch.is_tensor(value):
            signature[parameter.name], hints[(index,)] = f"*{TYPES[value.dtype]}", [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    key = repr((kernel.__name__, signature, constants))
    if key not in compiled:
        target = GPUTarget("cuda", int(sys.argv[1]), 32)
        binary = triton.compile(ASTSource(kernel, signature, constants, hints), target, options)
        compiled[key] = {"kernel": kernel.__name__, "shared": binary.metadata.shared, "cubin": len(binary.asm["cubin"])}


def launch_all(precision, hidden, inner, heads, kv_heads, dim):
    def empty(*shape, dtype=DTYPES[precision]):
        return torch.empty(shape, dtype=dtype, device="meta")

    norm, angles = empty(dim, dtype=torch.float32), empty(1, dim, dtype=torch.float32)
    for delta in (None, empty(1, hidden)):
        elementwise.add_norm(empty(1, hidden, dtype=torch.float32), delta, norm, 1e-5, DTYPES[precision])
    elementwise.gate(empty(1, 2 * inner))
    for kv_dtype in (precision, "q8", "f32"):
        cache = TorchCache(CacheShape(1, kv_heads, dim, kv_dtype), 8192, torch.device("meta")).layers[0]
        qkv, slots = empty(1, (heads + 2 * kv_heads) * dim), empty(1, dtype=torch.int64)
        elementwise.rotate_store(qkv, angles, (norm, norm) if kv_dtype == "q8" else None, 1e-5, slots, cache)
        for tokens in (1, 2048):
            table = empty(1, 512, dtype=torch.int32)
            paged_attention.paged_attention(empty(tokens, heads, dim), cache, table, table, table, 16, tokens, None)
    for format in (Q8, Q4):
        weight = quantize(torch.zeros(1, inner), format, balance=torch.ones(inner))
        weight = weight.map_planes(lambda row: empty(hidden, row.shape[1], dtype=row.dtype))
        for tokens in (1, 2048):
            quantized.product(empty(tokens, inner), weight, None)


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead
    for shape in MODELS.values():
        launch_all("bf16", *shape)
    launch_all("f16", *MODELS["SmolLM2-360M"])
    print(json.dumps(list(compiled.values())))
