"""Tiny checkpoints that transformers writes, and transformers' answers for them."""

import copy
import functools
import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import decoders, models, pre_tokenizers, trainers

import kvchat

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STRATEGIES = ["paged", "static-masked", "block-mask-sliced"]
FORGETTING = ["streaming", "keydiff", "snapkv"]
METHODS = Path(__file__).parent.parent / "examples/methods"
BACKENDS = ["native", "torch"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = ["the user asks the assistant about the system, and the weather is fine in the north. END 12 345"] * 4
SHAPE = {
    "vocab_size": 320,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@functools.cache
def byte_level_tokenizer():
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials, alphabet = ["<s>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=310, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(CORPUS, trainer)
    return core.to_str()


def randomized(model):
    """The weights are large enough that any missed feature moves the logits."""
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        weight.data = 1 + noise / 4 if "norm" in name else noise * 1.5 / weight.shape[-1] ** 0.5
        if "norm" in name and "linear_attn" not in name and "qwen3_5" in model.config.model_type:  # it adds the 1
            weight.data -= 1
        if "k_norm" in name and "gemma4" in model.config.model_type:  # it has no other scale for its scores
            weight.data *= len(weight) ** -0.5
        if name.endswith("A_log"):  # or most heads would forget within a token
            weight.data -= 4
        if name.endswith(("sinks", "router.scale", "per_expert_scale")):
            weight.data = 1 + noise / 2
        if name.endswith("gate_up_proj_bias"):  # so that some exceed the clamp
            weight.data = noise * 4
    for name, buffer in model.named_buffers():
        if name.endswith("expert_bias"):
            buffer.normal_(std=0.2)
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.3, 1.2)
    return model


def write_checkpoint(folder, family="llama", dtype=torch.bfloat16, shard="1GB", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SHAPE | changes))  # it edits them
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (folder / "tokenizer.json").write_text(byte_level_tokenizer())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    return folder


def write_gemma(folder, window, sliding_layers=5, **changes):
    kinds = ["sliding_attention"] * sliding_layers + ["full_attention"]
    layout = {"num_hidden_layers": len(kinds), "layer_types": kinds, "sliding_window": window, "head_dim": 16}
    return write_checkpoint(folder, "gemma3_text", **layout, **changes)


def write_parrot(folder, pieces, endless=False, family="llama", **changes):
    """A checkpoint that answers anything with these pieces of text, a token each. They must all differ."""
    tokenizer = tokenizers.Tokenizer.from_str(byte_level_tokenizer())
    tokenizer.add_tokens(list(pieces))
    ids, size = [tokenizer.token_to_id(piece) for piece in pieces], tokenizer.get_vocab_size()
    hidden = 12 * (len(pieces) // 12 + 1)
    write_checkpoint(folder, family, vocab_size=size, hidden_size=hidden, max_position_embeddings=1 << 17, **changes)
    (folder / "tokenizer.json").write_text(tokenizer.to_str())
    weights = {
        name: torch.full_like(each, "norm" in name) for name, each in load_file(folder / "model.safetensors").items()
    }
    # The layers add nothing, so a token's embedding alone picks the next: dimension n means n pieces are said.
    said = torch.zeros(size, dtype=torch.int64)
    said[ids] = torch.arange(1, len(ids) + 1)
    weights["model.embed_tokens.weight"][range(size), said] = 1
    weights["lm_head.weight"][[*ids, ids[0] if endless else SHAPE["eos_token_id"]], range(len(ids) + 1)] = 50
    save_file(weights, folder / "model.safetensors")
    return folder


def load_running_ahead(model, **settings):
    """The torch back end, driven as a GPU is: each step is started before its token is read."""
    engine = kvchat.load(model, backend="torch", **settings)
    engine.strategy.model.backend.runs_ahead = True
    return engine


def make_special(folder, *pieces):
    content = json.loads((folder / "tokenizer.json").read_text())
    for token in content["added_tokens"]:
        token["special"] |= token["content"] in pieces
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return folder


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in (content | changes).items() if key not in remove}))


@functools.lru_cache(maxsize=2)
def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def oracle_logprobs(model, ids, visible=None):
    """[tokens, vocab]. `visible` is bool [1 or heads, tokens, tokens]."""
    mask = None if visible is None else torch.zeros(visible.shape).masked_fill(~visible, -1e30)[None]
    return oracle(str(model))(torch.tensor([ids]), attention_mask=mask).logits[0].log_softmax(-1)


def assert_logprobs_match(model, completion, tolerance=0.002):
    """Takes a Completion's fields as a dict."""
    prompt, tokens = completion["prompt_ids"], completion["token_ids"]
    expected = oracle_logprobs(model, prompt + tokens)[len(prompt) - 1 : -1]
    chosen = expected[range(len(tokens)), tokens]
    torch.testing.assert_close(torch.tensor(completion["logprobs"]), chosen, atol=tolerance, rtol=0)


def run_through(strategy, ids, steps):
    """Log-probabilities after a prefill and after each of `steps` single tokens."""
    sequence = strategy.open()
    logits = [strategy.prefill([sequence], [ids[:-steps]])]
    logits += [strategy.step([sequence], [[token]])[0] for token in ids[-steps:]]
    strategy.close(sequence)
    return torch.cat(logits).cpu().log_softmax(-1)


def random_ids(count, vocab=300, seed=0):
    return torch.randint(3, vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
