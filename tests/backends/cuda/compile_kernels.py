"""Compiles each launch that a real model makes.

Run without TRITON_INTERPRET: `compile_kernels.py ARCH some|all MODEL...`.
"""

import json
import sys
from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvchat.backends.base import DeltaWeights
from kvchat.backends.cuda import attention, elementwise, product, recurrent, routing, sampler
from kvchat.backends.cuda.splits import Gpu
from kvchat.backends.cuda.tuning import tuning_for
from kvchat.backends.torch_cache import DTYPES, TorchCache
from kvchat.backends.torch_weights import Part
from kvchat.core.formats import Q4, Q8
from kvchat.core.quantized import unpack
from kvchat.core.states import JOURNAL, StatePlace, StatePlan, States, StateSpan
from kvchat.diagnostics.tiny import random_blocks
from kvchat.models.blocks import pack_pieces
from kvchat.models.quantization.encode import quantize
from kvchat_weights.blocks import BLOCK_TYPES
from kvchat_weights.config import ConvolutionSpec, DeltaSpec, ExpertsSpec
from tests.plans import group_of

# hidden, intermediate, heads, KV heads, head_dim
MODELS = {"Llama-3.1-8B": (4096, 14336, 32, 8, 128), "SmolLM2-360M": (960, 2560, 15, 5, 64)}
TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.int8: "i8", torch.uint8: "u8"}
TYPES |= {torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"}
BLOCKS = {75: ["Q6_K"], 80: ["Q8_0", "Q5_0"], 86: ["Q5_K", "Q6_K", "IQ4_XS"], 90: ["Q4_K"]}  # all would take minutes
BLOCKS |= {80: [*BLOCKS[80], "Q2_K", "MXFP4"], 90: [*BLOCKS[90], "Q3_K", "IQ3_S", "IQ2_XXS", "IQ2_XS"]}
ARCHITECTURE = int(sys.argv[1])
SOME_PRODUCTS = [(None, 1), (None, 8), (Q4, 1), ("Q4_K", 8), (Q8, 2048)]  # each tile and each kind of weights
META = torch.device("meta")
GPU = Gpu(META, tuning_for(divmod(ARCHITECTURE, 10))._replace(overlaps=ARCHITECTURE >= 90), multiprocessors=132)
compiled = {}


def compile_instead(kernel, *arguments, grid, warmup, **options):
    signature, constants, hints = {}, {}, {}
    arguments += tuple(options.pop(parameter.name) for parameter in kernel.params[len(arguments) :])
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif torch.is_tensor(value):
            signature[parameter.name], hints[(index,)] = f"*{TYPES[value.dtype]}", [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    key = repr((kernel.__name__, signature, constants))
    if key not in compiled:
        target = GPUTarget("cuda", ARCHITECTURE, 32)
        binary = triton.compile(ASTSource(kernel, signature, constants, hints), target, options)
        compiled[key] = {"kernel": kernel.__name__, "shared": binary.metadata.shared, "cubin": len(binary.asm["cubin"])}


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def launch_attention(precision, heads, kv_heads, dim, kv_dtype):
    dtype, norm, table = DTYPES[precision], empty(dim), empty(1, 512, dtype=torch.int32)
    cache = TorchCache(group_of(1, kv_heads, dim, kv_dtype), 8192, META).layers[0]
    qkv, slots = empty(1, (heads + 2 * kv_heads) * dim), empty(1, dtype=torch.int64)
    norms = (norm, norm) if kv_dtype == "q8" else ()
    elementwise.rotate_store(GPU, qkv, empty(1, dim), norms, 1e-5, slots, cache, dtype)
    for tokens in (1, 2048) if GPU.tuning.attention_prefills else (1,):
        pages = attention.Pages(16, table, table, table, tokens)
        attention.attend(GPU, pages, empty(tokens, heads, dim, dtype=dtype), cache)
    if kv_dtype == precision and (ARCHITECTURE == 90 or sys.argv[2] == "all"):
        pool = TorchCache(replace(cache.group, is_pool=True), 8192, META).layers[0]
        elementwise.rotate_store(GPU, qkv, empty(1, dim), (), 1e-5, empty(kv_heads, 1, dtype=torch.int64), pool, dtype)
        queries = empty(kv_heads, heads // kv_heads, dim, dtype=dtype)
        attention.attend(GPU, attention.Pages(16, table, table, table, 1), queries, pool)
    if kv_dtype == precision:
        pages = attention.Pages(8192, table[:, :1], table, table, 1, mask=empty(1, 8192, dtype=torch.bool))
        attention.attend(GPU, pages, empty(1, heads, dim, dtype=dtype), cache)


def launch_products(precision, hidden, inner, format):
    dtype = DTYPES[precision]

    def matrix(outputs, inputs):
        if format is None:
            return (Part(empty(outputs, inputs, dtype=dtype), None),)
        if isinstance(format, str):
            weight = unpack(pack_pieces([random_blocks(BLOCK_TYPES[format], 1, inputs, np.random.default_rng(0))]))
        else:
            weight = quantize(torch.zeros(1, inputs), format, balance=torch.ones(inputs))
        return (Part(weight.map_planes(lambda row: empty(outputs, row.shape[1], dtype=row.dtype)), None),)

    for tokens in (1, 8, 2048):
        normed = elementwise.Normed(empty(tokens, hidden), empty(hidden), 1e-5)
        if GPU.tuning.tile(tokens, format is not None) and (sys.argv[2] == "all" or (format, tokens) in SOME_PRODUCTS):
            gated = product.product(
                GPU, normed, matrix(2 * inner, hidden), dtype, gate="gelu" if isinstance(format, str) else "silu"
            )
            product.product(GPU, gated, matrix(hidden, inner), dtype, residual=normed.x)
        if sys.argv[2] == "all" or (format, tokens) == (None, 2048):
            routes = routing.route(GPU, empty(tokens, 8), ExpertsSpec(inner, "silu", 8, 2))
            source = empty(tokens, hidden, dtype=dtype)
            gated = product.product(GPU, source, matrix(16 * inner, hidden), dtype, gate="silu", routes=routes)
            routing.mix(GPU, empty(len(gated), hidden), routes, normed.x)
    elementwise.add_norm(GPU, normed, empty(1, hidden, dtype=dtype), dtype)
    elementwise.gate(GPU, empty(1, 2 * inner, dtype=dtype))


def launch_recurrent_layers(precision):
    spec, place = DeltaSpec(16, 48, 128, 128, 4), StatePlace(0, 0)
    plan = StatePlan(States(empty(2, spec.state_size), empty(1, JOURNAL, spec.input_size)), [StateSpan(0, 1)])
    table, vector = empty(1, 9, dtype=torch.int32), empty(128)
    projected = empty(1, spec.input_size + spec.value_size, dtype=DTYPES[precision])
    recurrent.delta_rule(GPU, plan, table, projected, DeltaWeights(*[vector] * 4), spec, place)
    recurrent.convolve(GPU, plan, table, empty(1, 2048), vector, ConvolutionSpec(2048, 3), place)
    routing.route(GPU, empty(1, 32), ExpertsSpec(1792, "silu", 32, 4, sigmoid=True, has_bias=True), vector)


def launch_wide_heads_and_sinks(precision):
    """Gemma 4's, and gpt-oss's with its experts."""
    dtype, table = DTYPES[precision], empty(1, 512, dtype=torch.int32)
    for heads, kv_heads, dim in ((8, 1, 256), (8, 1, 512), (64, 8, 64)):
        cache = TorchCache(group_of(1, kv_heads, dim, precision), 8192, META).layers[0]
        qkv, slots = empty(1, (heads + 2 * kv_heads) * dim), empty(1, dtype=torch.int64)
        elementwise.rotate_store(GPU, qkv, empty(1, dim), [empty(dim)] * 3, 1e-5, slots, cache, dtype)
        for tokens in (1, 2048) if GPU.tuning.attention_prefills else (1,):
            sinks = empty(tokens, heads) if dim == 64 else None
            pages = attention.Pages(16, table, table, table, tokens)
            attention.attend(GPU, pages, empty(tokens, heads, dim, dtype=dtype), cache, sinks)
    routes = routing.route(GPU, empty(1, 32), ExpertsSpec(2880, "clamped", 32, 4))
    gate_up = Part(empty(64 * 2880, 2880, dtype=dtype), empty(64 * 2880, dtype=dtype))
    product.product(GPU, empty(1, 2880, dtype=dtype), (gate_up,), dtype, gate="clamped", routes=routes)


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead
    precision = "bf16" if ARCHITECTURE >= 80 else "f16"
    for name in sys.argv[3:]:
        hidden, inner, *heads = MODELS[name]
        for kv_dtype in (precision, "q8", "f32") if ARCHITECTURE in (75, 86) else (precision,):  # the tight ones
            launch_attention(precision, *heads, kv_dtype)
        for format in (None, Q8, Q4, *BLOCKS.get(ARCHITECTURE, ())):
            launch_products(precision, hidden, inner, format)
    launch_recurrent_layers(precision)
    if sys.argv[2] == "all":
        launch_wide_heads_and_sinks(precision)
    for sorts in (False, True):
        sampler.sample(empty(1, 128256), empty(1, 128256), empty(1, 5), sorts)
    print(json.dumps(list(compiled.values())))
