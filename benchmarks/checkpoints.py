"""The models that the tables name by a label. A random one is made once, and kept in build/."""

import json
import shutil
from pathlib import Path
from typing import Any

from kvchat_weights import Checkpoint, open_checkpoint
from kvchat_weights.parsing import parse_config
from kvchat_weights.shapes import EMBEDDING, expected_shapes

from .running import BUILD_FOLDER, smol

GRANITE_MIXTURE = "Granite MoE"
QWEN_MIXTURE = "Qwen MoE"
QWEN3_5 = "Qwen3.5"
GEMMA4 = "Gemma 4"
GPT_OSS = "gpt-oss"
GEMMA4_E2B = {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 10,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2,
    "num_kv_shared_layers": 5,
    "num_key_value_heads": 1,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
    "vocab_size": 49152,
    "vocab_size_per_layer_input": 49152,
}
GPT_OSS_20B = {"num_hidden_layers": 4, "num_local_experts": 32, "vocab_size": 49152}
QWEN3_5_0_8B = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


def model_labelled(label: str) -> str:
    """Any other label is a size of SmolLM2."""
    if label == QWEN3_5:
        return str(as_initialised("Qwen3.5-0.8B", "qwen3_5_text", QWEN3_5_0_8B))
    if label == GEMMA4:
        return str(random_gemma4())
    if label == GPT_OSS:
        return str(random_gpt_oss())
    if label == QWEN_MIXTURE:
        return str(random_qwen(layers=8))
    return "ibm-granite/granite-3.1-1b-a400m-instruct" if label == GRANITE_MIXTURE else smol(label)


def add_tokenizer(folder: Path) -> Checkpoint:
    """SmolLM2's. Returns the checkpoint that it is from."""
    folder.mkdir(parents=True, exist_ok=True)
    smallest = open_checkpoint(smol("135M"))
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(smallest.folder / name, folder)
    return smallest


def as_initialised(name: str, family: str, settings: dict[str, Any]) -> Path:
    """By transformers."""
    folder = BUILD_FOLDER / name
    if not (folder / "tokenizer.json").exists():
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **settings)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        add_tokenizer(folder)
    return folder


def random_gemma4() -> Path:
    """With the keys and values that the sharing layers never read, since ik_llama.cpp asks for them."""
    from safetensors.torch import load_file, save_file

    path = as_initialised("Gemma-4-E2B-10", "gemma4_text", GEMMA4_E2B) / "model.safetensors"
    tensors = load_file(path)
    unread = {
        f"model.layers.{layer + 5}.{name}": tensors[f"model.layers.{layer}.{name}"].clone()
        for layer in range(5)
        for name in ("self_attn.k_proj.weight", "self_attn.v_proj.weight", "self_attn.k_norm.weight")
    }
    if not unread.keys() <= tensors.keys():
        scaled = {name: each / len(each) ** 0.5 for name, each in tensors.items() if "k_norm" in name}  # as scores need
        save_file({name: each.clone() for name, each in (tensors | scaled | unread).items()}, path)
    return path.parent


def random_gpt_oss() -> Path:
    """As it is published, with experts in MXFP4."""
    import torch
    import transformers
    from safetensors.torch import save_file

    folder = BUILD_FOLDER / "gpt-oss-20b-4"
    if (folder / "config.json").exists():
        return folder
    add_tokenizer(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("gpt_oss", architectures=["GptOssForCausalLM"], **GPT_OSS_20B)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tensors = {}
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):
            experts, inputs, outputs = weight.shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(117, 120, (experts, outputs, inputs // 32), dtype=torch.uint8)
        else:
            spread = 1 if name == EMBEDDING else 0.01  # so that each token has its own route
            tensors[name] = (torch.randn(weight.shape) * spread + ("norm" in name)).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    settings = config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def random_qwen(layers: int) -> Path:
    """Qwen3-30B-A3B's layers. It has SmolLM2's vocabulary, or its head would outweigh so few of them."""
    import torch
    from safetensors.torch import save_file

    folder = BUILD_FOLDER / f"Qwen3-MoE-{layers}"
    if (folder / "config.json").exists():
        return folder
    smallest = add_tokenizer(folder)
    settings = QWEN3_30B_A3B | {"num_hidden_layers": layers, "vocab_size": smallest.config.vocab_size}
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape in expected_shapes(parse_config(settings, folder.name)).items():
        spread = 1 if name == EMBEDDING else 0.02  # so that each token has its own route, and all experts get some
        values = torch.ones(shape) if len(shape) == 1 else torch.randn(shape, generator=generator) * spread
        tensors[name] = values.bfloat16()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return folder
