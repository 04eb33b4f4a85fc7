"""The conformance suite. Every strategy must pass it, and it needs no download:

    @pytest.mark.parametrize("check", kvchat.testing.CHECKS)
    def test_conformance(check):
        check(MyStrategy())

Each check runs a tiny random model, and compares its logits with recomputation in plain torch.
A strategy that evicts must pass FORGETTING_CHECKS too, whose texts outgrow its budget.
One with a RowFormat or a SelectiveView passes ATTENTION_CHECKS, and the others only with those turned off.
"""

from kvchat.diagnostics.attention_conformance import ATTENTION_CHECKS
from kvchat.diagnostics.conformance import CHECKS
from kvchat.diagnostics.forgetting_conformance import FORGETTING_CHECKS

__all__ = ["ATTENTION_CHECKS", "CHECKS", "FORGETTING_CHECKS"]
