"""kvzip as docs/forgetting.md states it, on transformers, with a mask for each head in place of a cache."""

import torch

from tests.support import oracle

CUE = 8


def masked(model, ids, visible, positions=None):
    """`visible` is bool [layers, KV heads, tokens, tokens]."""
    group = model.config.num_attention_heads // model.config.num_key_value_heads

    def with_mask(attention, arguments, keywords):
        own = visible[attention.layer_idx].repeat_interleave(group, 0)
        if window := getattr(attention, "sliding_window", None):
            own = own.triu(1 - window)
        return arguments, keywords | {"attention_mask": torch.where(own, 0, -1e30)[None]}

    hooks = [layer.self_attn.register_forward_pre_hook(with_mask, with_kwargs=True) for layer in model.model.layers]
    try:
        return model(torch.tensor([ids]), position_ids=positions, output_attentions=True)
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def kvzip_logprobs(folder, ids, ends, keep, recent, protected=4, gap=4096):
    """`ends` are those of the stretches."""
    model = oracle(str(folder))
    layers = model.model.layers
    heads = model.config.num_key_value_heads
    size = 2 * len(ids) + CUE
    visible = torch.ones(len(layers), heads, size, size, dtype=torch.bool).tril()
    whole = [number for number, layer in enumerate(layers) if not getattr(layer.self_attn, "sliding_window", None)]
    for start, end in zip([0, *ends], ends):
        text = ids[:end] + ids[max(start - CUE, 0) : end]
        scores = torch.zeros(len(whole), heads, end - start)
        far = min(gap, model.config.max_position_embeddings - len(text)) if len(whole) == len(layers) else 0
        for shift in {0, far}:
            positions = torch.arange(len(text))[None]
            positions[:, end:] += shift
            attentions = masked(model, text, visible[:, :, : len(text), : len(text)], positions).attentions
            weights = torch.cat([attentions[number] for number in whole])[:, :, end:, start:end]
            scores = scores.maximum(weights.amax(2).unflatten(1, (heads, -1)).amax(2))
        pinned = max(protected - start, 0)
        scores[:, :, :pinned] = scores[:, :, -recent:] = torch.inf
        count = round((pinned + keep * (end - start - pinned)) * len(whole) * heads)
        stays = torch.zeros(scores.numel(), dtype=torch.bool).index_fill(0, scores.ravel().topk(count).indices, True)
        visible[whole, :, end:, start:end] &= stays.view(len(whole), heads, 1, -1)
    return masked(model, ids, visible[:, :, : len(ids), : len(ids)]).logits[0].log_softmax(-1)
