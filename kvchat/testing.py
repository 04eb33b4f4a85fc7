"""The conformance suite. Every strategy must pass it, and it needs no download:

    @pytest.mark.parametrize("check", kvchat.testing.CHECKS)
    def test_conformance(check):
        check(MyStrategy())

Each check runs a tiny random model, and compares its logits with recomputation in plain torch.
"""

from kvchat.diagnostics.conformance import CHECKS

__all__ = ["CHECKS"]
