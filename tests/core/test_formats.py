"""The quantised formats against their definition, and the native products against the formats."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from kvchat.backends.reference import TorchBackend
from kvchat.core.formats import Format
from kvchat.core.quantized import pack, select, unpack
from kvchat.models.quantization.encode import choose_balance, quantize
from kvchat_weights.arrays import pad_to
from tests.backends.native.test_kernels import NATIVE, each_variant, run_on

FORMATS = st.builds(Format, bits=st.sampled_from([8, 4]), group=st.sampled_from([32, 64, 128, 256]))
PLAIN = TorchBackend(torch.device("cpu"), torch.get_num_threads())

pytestmark = pytest.mark.slow


def sylvester():
    matrix = torch.ones(1, 1)
    for _ in range(5):
        matrix = torch.cat((torch.cat((matrix, matrix), 1), torch.cat((matrix, -matrix), 1))) / 2**0.5
    return matrix


def random_balance(inputs):
    return pad_to(2 ** torch.rand(inputs), 32, value=1)


def extreme_rows(inputs):
    """Rows that fill a 16-bit sum: all equal, a few neighbours, one half of each run, one outlier."""
    k = torch.arange(inputs)
    live = [k >= 0, k % 32 < 2, k % 32 < 3, k % 4 < 2, k % 8 < 2, k % 32 < 8, k == inputs - 1]
    rows = torch.stack([*live, torch.randn(inputs).sign(), torch.randn(inputs)])
    return torch.cat((rows, -rows))


@given(format=FORMATS, inputs=st.integers(1, 300), balanced=st.booleans())
def test_values_follow_the_written_definition(format, inputs, balanced):
    torch.manual_seed(inputs)
    matrix = quantize(torch.randn(2, inputs), format, random_balance(inputs) if balanced else None)
    levels = []
    for k in range(inputs + -inputs % 32):
        scale = matrix.scales[1, k // format.group].item()
        if format.bits == 8:
            levels.append(scale * (matrix.codes[1, k].item() - 128))
        else:
            code = matrix.codes[1, k // 32 * 16 + k % 16].item() >> (k % 32 // 16 * 4) & 15
            levels.append(scale * (code - matrix.zeros[1, k // format.group].item() / 16))
    expected = torch.tensor(levels)
    if balanced:
        expected = (expected.view(-1, 32) @ sylvester()).flatten() * matrix.balance
    torch.testing.assert_close(matrix.values()[1], expected[:inputs])


@given(format=FORMATS, inputs=st.integers(1, 300), size=st.sampled_from([0, 1e-3, 1, 300]), shift=st.booleans())
def test_every_weight_is_within_a_step_of_its_code(format, inputs, size, shift):
    weight = (torch.randn(3, inputs, generator=torch.Generator().manual_seed(inputs)) + 9 * shift) * size
    half_step = float(weight.abs().max()) / (88 if format.bits == 8 else 6)
    assert (quantize(weight, format).values() - weight).abs().max() <= half_step + 1e-6


@given(format=FORMATS, inputs=st.integers(1, 300), exponent=st.floats(-12, 5))
def test_q8_codes_keep_the_norm_that_the_kernels_rely_on(format, inputs, exponent):
    torch.manual_seed(inputs)
    signed = quantize(extreme_rows(inputs) * 10**exponent, Format(8, format.group)).codes.int() - 128
    assert signed.abs().max() <= 127
    for half in (0, 1):
        own = signed[:, torch.arange(signed.shape[1]) % 4 // 2 == half]
        assert own.reshape(-1, 16).square().sum(1).max() <= 181**2


@given(format=FORMATS, outputs=st.integers(1, 40), inputs=st.integers(1, 600), data=st.data())
def test_any_slice_of_a_packed_matrix_has_the_wholes_weights(format, outputs, inputs, data):
    whole = quantize(torch.randn(outputs, inputs), format, random_balance(inputs))
    first_row = data.draw(st.integers(0, outputs - 1))
    start = data.draw(st.sampled_from(range(0, inputs, 32)))
    stop = data.draw(st.sampled_from([*range(start + 32, inputs, 32), inputs]))
    part = unpack(select(pack(whole), range(first_row, outputs), range(start, stop)))
    torch.testing.assert_close(part.values(), whole.values()[first_row:, start:stop])


@each_variant
@given(
    formats=st.lists(FORMATS | st.none(), min_size=2, max_size=2),
    rows=st.integers(1, 14),
    outputs=st.integers(1, 50) | st.just(300),
    inputs=st.integers(1, 300) | st.just(1100),
    balances=st.sampled_from(["none", "shared", "own"]),
    gated=st.booleans(),
)
def test_products_of_mixed_formats_compute_with_the_defined_weights(
    backend, formats, rows, outputs, inputs, balances, gated
):
    torch.manual_seed(0)
    x, bias, shared = torch.randn(rows, inputs), torch.randn(2 * outputs), random_balance(inputs)
    parts = []
    for format in formats:
        weight = torch.randn(outputs, inputs) / inputs**0.5
        balance = {"none": None, "shared": shared, "own": random_balance(inputs)}[balances]
        parts.append(pack(quantize(weight, format, balance)) if format else weight)
    weights = [unpack(part).values() if format else part for part, format in zip(parts, formats)]
    expected = F.linear(x, torch.cat(weights), bias)
    if gated:
        expected = F.silu(expected[:, :outputs]) * expected[:, outputs:]

    def product(backend):
        matrix = backend.pack_matrix(parts, bias)
        return run_on(backend, x, lambda ops, x: ops.gated_linear(x, matrix) if gated else ops.linear(x, matrix))

    torch.testing.assert_close(product(backend), expected, atol=0.06 + 0.14 * gated, rtol=0.02 * gated)  # x is rounded
    for PLAIN.expands_weights in (True, False):
        torch.testing.assert_close(product(PLAIN), expected, atol=1e-4, rtol=0)


@each_variant
@given(format=FORMATS, inputs=st.integers(1, 300), exponent=st.floats(-20, 20), rotated=st.booleans())
def test_extreme_activations_and_weights_overflow_no_lane(backend, format, inputs, exponent, rotated):
    """Each row of weights meets activations that are parallel to it. A wrapped sum would be off by its own size."""
    torch.manual_seed(inputs)
    rows = extreme_rows(inputs)
    if rotated:  # so that they are extreme after the rotation
        rows = (pad_to(rows, 32).view(-1, 32) @ sylvester()).view(len(rows), -1)
    weight = quantize(rows, format, torch.ones(rows.shape[1]) if rotated else None)
    matrix = backend.pack_matrix([pack(weight)], None)
    actual = run_on(backend, rows * 10**exponent, lambda ops, x: ops.linear(x, matrix)) / 10**exponent
    norms = rows.norm(dim=1)
    assert ((actual - rows @ weight.values().T).abs() <= 0.03 * norms[:, None] * norms + 1e-4).all()


@each_variant
@given(format=FORMATS, inputs=st.integers(1, 300))
def test_a_quantised_embedding_is_looked_up_exactly(backend, format, inputs):
    table = quantize(torch.randn(20, inputs), format, random_balance(inputs))
    torch.testing.assert_close(run_on(backend, pack(table), lambda ops, x: x), table.values())


@pytest.mark.parametrize("bits", [8, 4])
def test_balancing_and_rotating_tame_outliers(bits):
    torch.manual_seed(0)
    sizes = torch.where(torch.arange(256) % 50 == 0, 60.0, 1.0)
    x, weight = torch.randn(64, 256) * sizes, torch.randn(64, 256)

    def error(balance):
        matrix = NATIVE[0].pack_matrix([pack(quantize(weight, Format(bits, 64), balance))], None)
        return (run_on(NATIVE[0], x, lambda ops, x: ops.linear(x, matrix)) - x @ weight.T).norm()

    assert error(choose_balance([weight], sizes**2)) < error(None) / 2.5


@pytest.mark.parametrize("power", [0, float("inf"), float("nan"), 1e-40, 1e38])
@pytest.mark.parametrize("count", [1, 64])
def test_odd_inputs_and_empty_columns_keep_their_weights(power, count):
    torch.manual_seed(0)
    weight, input_power = torch.randn(16, 64), torch.ones(64)
    weight[:, 9] = 0
    input_power[:count] = power
    restored = quantize(weight, Format(8, 64), choose_balance([weight], input_power)).values()
    assert (restored - weight).square().mean() < 0.2
