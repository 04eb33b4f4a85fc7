"""GGUF files that the gguf package writes, laid out as llama.cpp's converter does it."""

import itertools
import json

import gguf
import numpy as np
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import TEMPLATE, byte_level_tokenizer, edit_json

Type = gguf.GGMLQuantizationType
BLOCK_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
BLOCK_TYPES += ["MXFP4", "Q3_K", "Q2_K", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]
# Rows of whole blocks.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "dtype": torch.float32}
ARCHITECTURES = {"mistral": "llama", "ministral3": "mistral3", "granitemoehybrid": "granite", "gemma3_text": "gemma3"}
ARCHITECTURES |= {"mixtral": "llama", "qwen3_moe": "qwen3moe"}
PERMUTED = ("llama", "mistral3", "smollm3", "granite", "granitemoe")


def random_blocks(kind, outputs, inputs, seed=0):
    """Random bytes, with float16 factors that give weights of the usual size."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(256, size=(outputs * inputs // weights, size), dtype=np.uint8)
    minimum = {"Q4_1": -8, "Q5_1": -16, "Q4_K": 8, "Q5_K": 16, "Q2_K": 2}.get(kind)

    def set_factors(scales):
        fields = np.stack([scales, scales * minimum] if minimum else [scales], axis=1).astype(np.float16).view(np.uint8)
        if kind == "MXFP4":
            fields = (128 + np.log2(abs(scales[:, None])).round()).astype(np.uint8)
        start = {"Q6_K": 208, "Q3_K": 108, "Q2_K": 80}.get(kind, 0)
        blocks[:, start : start + fields.shape[1]] = fields

    set_factors(np.ones(len(blocks)))
    spread = gguf.dequantize(blocks, Type[kind]).std()
    set_factors(generator.choice([-1, 1], len(blocks)) * generator.uniform(1, 2, len(blocks)) / spread / inputs**0.5)
    return blocks.reshape(outputs, -1)


def byte_level_keys(content=None, pre="gpt-2"):
    spec = json.loads(content or byte_level_tokenizer())
    ids = spec["model"]["vocab"] | {token["content"]: token["id"] for token in spec["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    controls = {token["id"] for token in spec["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if number in controls else 1 for number in range(len(tokens))],
        "tokenizer.ggml.merges": [
            each if isinstance(each, str) else " ".join(each) for each in spec["model"]["merges"]
        ],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }


def sentencepiece_keys(path):
    core = sentencepiece.SentencePieceProcessor(str(path))
    ids = range(len(core))

    def kind(number):
        tests = {2: core.is_unknown, 3: core.is_control, 5: core.is_unused, 6: core.is_byte}
        return next((code for code, test in tests.items() if test(number)), 1)

    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [core.id_to_piece(number) for number in ids],
        "tokenizer.ggml.scores": [core.get_score(number) for number in ids],
        "tokenizer.ggml.token_type": [kind(number) for number in ids],
    }


def model_keys(config):
    """And the tensors that hold RoPE's settings."""
    raw = config.to_dict()
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_dim = raw.get("head_dim") or config.hidden_size // config.num_attention_heads
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": raw.get("shared_intermediate_size", config.intermediate_size),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.scale": raw.get("attention_multiplier"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        "expert_count": raw.get("num_local_experts", raw.get("num_experts")) or None,
        "expert_used_count": raw.get("num_experts_per_tok"),
        "expert_feed_forward_length": raw.get("moe_intermediate_size"),
        "embedding_scale": raw.get("embedding_multiplier"),
        "residual_scale": raw.get("residual_multiplier"),
        "logit_scale": raw.get("logits_scaling"),
        "final_logit_softcapping": raw.get("final_logit_softcapping"),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
    }
    if config.model_type in ("phi3", "gemma3_text"):
        keys["attention.sliding_window"] = config.sliding_window or 0
    if config.model_type == "granitemoehybrid":
        keys["attention.head_count_kv"] = [config.num_key_value_heads] * config.num_hidden_layers
    tensors = {}
    scaled = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS.get(rope["rope_type"])
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        tensors["rope_freqs.weight"] = plain / scaled(config, "cpu")[0]
    if rope["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = scaled(config, "cpu")[1]
        tensors = {f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"]) for kind in ("long", "short")}
    return {key: value for key, value in keys.items() if value is not None}, tensors


def stacked_experts(folder):
    """The checkpoint's tensors as transformers has them in memory, in float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def expert_pieces(name, stored, layout):
    """Under GGUF's names, which the gguf package knows only for transformers' older ones."""
    block = f"blk.{name.split('.')[2]}"
    if stored.ndim == 2:
        return {f"{block}.ffn_gate_inp.weight": stored}
    pieces = {"down" if "down" in name else "gate_up": stored}
    if "gate_up" in pieces and layout != "fused":
        pieces = dict(zip(("gate", "up"), np.split(stored, 2, axis=1)))
    if layout == "one each":
        return {f"{block}.ffn_{key}.{n}.weight": each for key in pieces for n, each in enumerate(pieces[key])}
    return {f"{block}.ffn_{key}_exps.weight": piece for key, piece in pieces.items()}


def convert(folder, path, types=("F32",), keys=(), tensors_in_a_part=0, experts="stacked"):
    """The matrices take these types in turn. The checkpoint's own then become what the file holds."""
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    (enum,) = [each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(enum, config.num_hidden_layers)
    own_keys, rope_tensors = model_keys(config)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_in_a_part)
    all_keys = {f"{architecture}.{key}": value for key, value in own_keys.items()} | byte_level_keys() | dict(keys)
    for key, value in all_keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in rope_tensors.items():
        writer.add_tensor(name, tensor.float().numpy())

    weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    if "expert_count" in own_keys:
        weights = stacked_experts(folder)
    kinds = itertools.cycle(types)
    for number, (name, tensor) in enumerate(weights.items()):
        is_router = name.endswith(("gate.weight", "router.weight"))
        kind = next(kinds) if tensor.ndim > 1 and not is_router else "F32"
        if kind in BLOCK_TYPES:
            stored = random_blocks(kind, *tensor.flatten(0, -2).shape, seed=number).reshape(*tensor.shape[:-1], -1)
        else:
            stored = gguf.quantize(tensor.numpy(), Type[kind])
        weights[name] = torch.from_numpy(gguf.dequantize(stored, Type[kind]).copy())
        if architecture in PERMUTED and name.split(".")[-2] in ("q_proj", "k_proj"):
            halves = stored.reshape(-1, 2, own_keys["attention.key_length"] // 2, *stored.shape[1:])
            stored = halves.swapaxes(1, 2).reshape(stored.shape)
        if architecture == "gemma3" and "norm" in name:
            stored = stored + 1
        pieces = {name.replace("shared_mlp.output_linear", "mlp.down_proj"): stored}
        if "input_linear" in name:
            halves = [name.replace("shared_mlp.input_linear", f"mlp.{half}_proj") for half in ("gate", "up")]
            pieces = dict(zip(halves, np.split(stored, 2)))
        pieces = {names.get_name(piece_name, (".weight", ".bias")): piece for piece_name, piece in pieces.items()}
        if is_router or tensor.ndim == 3:
            pieces = expert_pieces(name, stored, experts)
        for piece_name, piece in pieces.items():
            writer.add_tensor(piece_name, piece, raw_dtype=Type[kind])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", dtype="float32")
    return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
