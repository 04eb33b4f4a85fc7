"""Drawing a token, in plain torch. The native and the CUDA sampler are checked against it.

The order is transformers': temperature, top-k, top-p, min-p.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .sampling_rule import Rule, SampleInput


def sample_in_torch(inputs: Sequence[SampleInput]) -> Tensor:
    """[rows, the token and its log-probability]"""
    rows = []
    for logits, scores, rule, draw in inputs:
        token = _draw_token(scores, rule, draw)
        rows.append(torch.cat((token, logits.log_softmax(0)[token])))
    return torch.stack(rows)


def _draw_token(scores: Tensor, rule: Rule, draw: float) -> Tensor:
    """[1]. No shape depends on a value, so a GPU is never waited for."""
    if not rule.temperature:
        return scores.argmax()[None]
    tokens = torch.arange(len(scores), device=scores.device)
    if 0 < rule.top_k < len(scores):
        tokens = scores.topk(rule.top_k).indices.sort().values
        scores = scores[tokens]
    weights = ((scores - scores.max()) / rule.temperature).exp()  # relative to the likeliest
    if rule.top_p < 1:
        weights, order = weights.sort(descending=True, stable=True)
        tokens = tokens[order]
        likelier = weights.cumsum(0) - weights
        weights = weights * (likelier < rule.top_p * weights.sum())
    if rule.min_p:
        weights = weights * (weights >= rule.min_p)
    totals = weights.cumsum(0)
    return tokens[torch.searchsorted(totals[:-1], totals[-1:] * draw)]
