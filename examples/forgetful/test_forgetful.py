import pytest
from forgetful import Random, ShortKeys

from kvchat.testing import CHECKS, FORGETTING_CHECKS


@pytest.mark.parametrize("check", CHECKS + FORGETTING_CHECKS)
@pytest.mark.parametrize("strategy", [ShortKeys(first_layer=1), Random()], ids=str)
def test_conformance(strategy, check):
    check(strategy)
