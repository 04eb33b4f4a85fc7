import pytest
from four_bits import FourBits
from h2o import H2O
from pyramidkv import PyramidKV
from quest import Quest
from selective import Selective

from kvchat.testing import ATTENTION_CHECKS, FORGETTING_CHECKS


@pytest.mark.parametrize("check", FORGETTING_CHECKS)
@pytest.mark.parametrize("strategy", [H2O(), PyramidKV()], ids=str)
def test_one_that_evicts(strategy, check):
    check(strategy)


@pytest.mark.parametrize("check", ATTENTION_CHECKS)
@pytest.mark.parametrize("strategy", [Quest(rows=4, pages=2), Selective(mass=0.8), FourBits()], ids=str)
def test_one_that_changes_attention(strategy, check):
    check(strategy)
