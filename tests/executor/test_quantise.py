import numpy as np
import pytest
from msgspec.structs import replace

from met.executor.kernels.context import E2M1_AS_E4M3, Multiplier, operand
from met.executor.quantise import E2M1, E4M3, Quantised, dequantise, quantise
from tools.oracles.logits_weights import expected, uneven_matrix, uniform

FORMATS = ["fp8/tensor", "fp8/token", "fp8/block32", "mxfp8", "nvfp4", "mxfp4", "int8", "int4/g32"]
E2M1_VALUES = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def rounded(values, format):
    return dequantise(quantise(np.array(values, np.float32), format))


def product(x, weight, execution):
    return Multiplier().project(operand(x, execution), operand(weight, execution))


def folded(matrix):
    """The tempting way, which is not exact: each code times its group's scale, in E4M3."""
    scaled = dequantise(replace(matrix, global_scale=1 / 8)).astype(E4M3)
    return Quantised("fp8/g16", scaled, np.ones_like(matrix.scales), 8 * matrix.global_scale)


@pytest.mark.parametrize("format", expected("quantisers"))
def test_rounding_agrees_with_compressed_tensors(format):
    wanted = expected("quantisers")[format]
    np.testing.assert_allclose(rounded(uneven_matrix(), format), wanted, rtol=1e-6)
    assert not np.allclose(uneven_matrix(), wanted, rtol=1e-3)


@pytest.mark.parametrize(
    ("format", "values", "wanted"),
    [
        ("int8", [[254, 3, 5, -0.9], [1, 2, -127, 0]], [[254, 4, 4, 0], [1, 2, -127, 0]]),
        ("int4/g2", [[14, 3, -0.875, 0.3, 5]], [[14, 4, -0.875, 0.25, 5]]),
        # The scale is 2 ** (floor(log2(15)) - 2) = 2, so 15 clips at 12, and ties go to even codes.
        ("mxfp4", [[15, 10, 7, -2.5, 0.5, 0.6]], [[12, 8, 8, -2, 0, 1]]),
    ],
)
def test_rounding_agrees_with_arithmetic_by_hand(format, values, wanted):
    np.testing.assert_allclose(rounded(values, format), wanted, rtol=1e-6)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zero_and_a_nan_is_not_lost(format):
    assert not rounded(np.zeros((3, 40)), format).any()
    assert np.isnan(rounded([[1, np.nan], [2, 3]], format)[0, 1])


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("input_format", ["fp8/token", "nvfp4"])
def test_a_product_of_codes_is_the_product_of_their_values(weight_format, input_format):
    x = quantise(uniform("x", 5, 72), input_format)
    weight = quantise(uniform("w", 40, 72), weight_format)
    wanted = dequantise(x).astype(np.float64) @ dequantise(weight).T
    np.testing.assert_allclose(product(x, weight, "native"), wanted, atol=1e-5)


def test_every_e2m1_code_is_exact_in_e4m3():
    widened = E2M1_AS_E4M3.view(E4M3).astype(np.float32)
    assert widened.tobytes() == np.array(E2M1_VALUES, np.float32).tobytes()


def test_emulation_equals_native_for_every_pair_of_codes_under_every_scale():
    codes = np.zeros((16, 16), np.uint8)
    codes[:, 0] = range(16)
    scales = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float32)
    weight = Quantised(
        "nvfp4/g16", np.tile(codes, (127, 1)).view(E2M1), np.repeat(scales, 16)[:, None]
    )
    x = Quantised("nvfp4/g16", codes.view(E2M1), np.full((16, 1), 1.125, np.float32))
    native = product(x, weight, "native")
    by_hand = 1.125 * np.outer(E2M1_VALUES, np.outer(scales, E2M1_VALUES))
    assert np.array_equal(native, by_hand)
    assert product(x, weight, "exact_fp8_emulation").tobytes() == native.tobytes()
    assert not np.array_equal(product(folded(x), folded(weight), "native"), native)


@pytest.mark.parametrize(("rows", "columns"), [(1, 16), (7, 200), (33, 1024)])
def test_emulation_equals_native_on_random_layers_and_folding_does_not(rows, columns):
    x = quantise(uniform("x", rows, columns) ** 3, "nvfp4")
    weight = quantise(uniform("w", 48, columns) ** 3, "nvfp4")
    native = product(x, weight, "native")
    assert product(x, weight, "exact_fp8_emulation").tobytes() == native.tobytes()
    error = np.abs(product(folded(x), folded(weight), "native") - native).max()
    assert 1e-3 < error / np.abs(native).max() < 0.2
