"""Ranks split each layer by that layer's own sizes."""

import pytest

from kvchat_weights import checkpoint
from tests.models.test_unlike_layers import assert_reply_matches, with_unlike_layers, write_model
from tests.parallel.test_answers import EXACT, finished

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


def declare_unlike_layers():
    checkpoint.parse_config = with_unlike_layers


@pytest.mark.parametrize(
    ("mode", "backend", "strategy", "quantize", "tolerance"),
    [
        ("tensor", "native", "paged", "none", 2e-4),
        ("tensor", "torch", "block-mask-sliced", "q8", 0.3),
        ("sequence", "native", "static-masked", "none", 2e-4),
    ],
)
def test_ranks_match_a_plain_forward_pass(ranks, tmp_path, mode, backend, strategy, quantize, tolerance):
    flags = ["complete", "the weather is fine " * 3, "--raw", "-m", write_model(tmp_path / "model"), "-c", 48, "-n", 4]
    flags += ["--backend", backend, "-s", strategy, "-q", quantize, "--parallel", mode, *EXACT]
    (reply,) = finished(ranks(3, *flags, prepare=declare_unlike_layers)).objects
    assert_reply_matches(reply, tolerance)
