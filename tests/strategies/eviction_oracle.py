"""The three methods as docs/forgetting.md states them, a token at a time on transformers' layers.

It shares no code with kvchat. Keys are kept as they were before RoPE, and rotated at every use.
"""

import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import rotate_half

from tests.support import oracle


def streaming(keys, queries):
    return torch.arange(len(keys)).float()


def keydiff(keys, queries):
    return -F.cosine_similarity(keys, F.normalize(keys, dim=1).mean(0, keepdim=True))


def snapkv(keys, queries):
    """`queries` is a list of [group, head_dim], for the last tokens."""
    before = len(keys) - len(queries)
    votes = torch.zeros(before)
    for offset, query in enumerate(queries):
        weights = (query @ keys[: before + offset + 1].T / keys.shape[1] ** 0.5).softmax(-1)
        votes += weights[:, :before].sum(0)
    return torch.cat([F.max_pool1d(votes[None], 7, stride=1, padding=3)[0], torch.full([len(queries)], 1e30)])


class Head:
    def __init__(self):
        self.tokens = []  # [position, key, value]
        self.queries = []


@torch.no_grad()
def evicting_logprobs(folder, ids, method, budget, block, protected=4):
    model = oracle(str(folder))
    config = model.config
    heads = [[Head() for _ in range(config.num_key_value_heads)] for _ in model.model.layers]

    def rotated(vectors, positions, attention):
        if not getattr(attention, "use_rope", True):
            return vectors
        cos, sin = model.model.rotary_emb(vectors, torch.tensor([positions]))
        return vectors * cos[0] + rotate_half(vectors) * sin[0]

    def keys_of(head, attention):
        positions, keys, _ = zip(*head.tokens)
        return rotated(torch.stack(keys), positions, attention)

    def evict(head, attention, now, window):
        reach = budget if method is streaming else min(window or 10**9, config.max_position_embeddings)
        first = max(now + block - max(reach, budget), 0)
        scores = method(keys_of(head, attention), head.queries[-min(block, 32) :]).tolist()

        def worth(slot):
            if head.tokens[slot][0] < first + protected:
                return -torch.inf
            return torch.inf if slot >= budget - budget // 2 else scores[slot]

        gone = sorted(range(protected, budget), key=worth)[:block]
        head.tokens = [token for slot, token in enumerate(head.tokens) if slot not in gone]
        for slot in range(protected):
            head.tokens[slot][0] = first + slot

    def attend(attention, x, own, now):
        window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        q, k, v = (
            each(x).view(-1, attention.head_dim) for each in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_norm"):
            q, k = attention.q_norm(q), attention.k_norm(k)
        outputs = []
        for head, query, key, value in zip(own, rotated(q, [now], attention).chunk(len(own)), k, v):
            if len(head.tokens) == budget:
                evict(head, attention, now, window)
            head.tokens.append([now, key, value])
            head.queries.append(query)
            positions, _, values = zip(*head.tokens)
            scores = query @ keys_of(head, attention).T / attention.head_dim**0.5
            scores[:, now - torch.tensor(positions) >= (window or 10**9)] = -torch.inf
            outputs.append(scores.softmax(-1) @ torch.stack(values))
        return attention.o_proj(torch.cat(outputs).flatten())

    rows = []
    for now, token in enumerate(ids):
        x = model.model.embed_tokens.weight[token]
        for layer, own in zip(model.model.layers, heads):
            x = x + attend(layer.self_attn, layer.input_layernorm(x), own, now)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        rows.append(model.lm_head(model.model.norm(x)))
    return torch.stack(rows).log_softmax(-1)
