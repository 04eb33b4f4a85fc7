import pytest

import kvchat.testing


@pytest.mark.parametrize("check", kvchat.testing.CHECKS)
def test_conformance(check):
    check("growing")
