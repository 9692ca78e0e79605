"""Round matrices to 8 bits or fewer. Rounding is to nearest, ties to even, with no calibration."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from met.formats import Format, ceil_div, parse_format

Array = NDArray[Any]
E4M3, E2M1 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float4_e2m1fn)
FLOATS: dict[str, np.dtype[Any]] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}


class Element(Struct, frozen=True):
    dtype: np.dtype[Any]
    largest: float
    saturates_above: float  # past this, a value would round to a code that does not exist


_FP8, _FP4 = Element(E4M3, 448, 464), Element(E2M1, 6, 7)
ELEMENTS = {
    "fp8": _FP8,
    "mxfp8": _FP8,
    "nvfp4": _FP4,
    "mxfp4": _FP4,
    "int8": Element(np.dtype(np.int8), 127, 127.5),
    "int4": Element(np.dtype(np.int8), 7, 7.5),
}


class Quantised(Struct, frozen=True):
    """A matrix equal to `codes * scales * global_scale`. Integer codes have no zero point left."""

    format: str
    codes: Array
    scales: Array  # float32: for each row, one for each `group` columns
    global_scale: float = 1.0
    input_scale: float = 0.0  # a stored scale for this weight's input; 0 to compute one each step

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def group(self) -> int:
        return parse_format(self.format).size or self.codes.shape[1]

    @property
    def nbytes(self) -> int:
        return parse_format(self.format).bytes(*self.codes.shape)


Tensor = Array | Quantised


def to_float32(values: Array) -> Array:
    if values.dtype in (E4M3, E2M1):  # a table is several times faster than ml_dtypes' cast
        return _code_values(values.dtype)[values.view(np.uint8)]
    return values.astype(np.float32, copy=False)


@cache
def _code_values(dtype: np.dtype[Any]) -> Array:
    codes = np.arange(256 if dtype == E4M3 else 16, dtype=np.uint8)
    return codes.view(dtype).astype(np.float32)


def dequantise(tensor: Tensor) -> Array:
    if not isinstance(tensor, Quantised):
        return tensor
    scales = tensor.scales * np.float32(tensor.global_scale)
    values: Array = to_float32(tensor.codes) * _spread(scales, tensor.group, tensor.shape[1])
    return values


def round_float(values: Array, format: str) -> Array:
    """The nearest values of a 16-bit type. One that is too large becomes infinite."""
    with np.errstate(over="ignore"):
        return values.astype(FLOATS[format]).astype(np.float32, copy=False)


def quantise(matrix: Array, format: str, *, fast: bool = False) -> Quantised:
    return quantise_checked(matrix, format, fast=fast)[0]


def quantise_checked(
    matrix: Array, format: str, stored_scale: float = 0.0, *, fast: bool = False
) -> tuple[Quantised, Array]:
    """Also gives the scaled values before rounding. `stored_scale` replaces the tensor's own.

    With `fast`, the codes have the same values but stay in float32.
    """
    parsed = parse_format(format)
    element = ELEMENTS[parsed.element]
    with np.errstate(all="ignore"):
        scales, global_scale = _scales(_largest(matrix, parsed), parsed, stored_scale)
        columns, divisors = matrix.shape[1], scales * np.float32(global_scale)
        divisors[divisors == 0] = np.inf
        units = matrix / _spread(divisors, parsed.size or columns, columns)
        codes = np.clip(units, -element.largest, element.largest)
        if element.dtype == np.int8:
            codes = np.rint(codes)
        codes = _rounded(codes, element.dtype) if fast else codes.astype(element.dtype)
    if np.isnan(units).any():
        # Most codes cannot hold a NaN, so its scale carries it on.
        scales = np.where(np.isnan(_largest(units, parsed)), np.float32(np.nan), scales)
    return Quantised(str(parsed), codes, scales, global_scale), units


def _rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    """Round in place, by adding and taking away a number whose last bit is the type's spacing."""
    if dtype == np.int8:
        return values
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    bits = values.view(np.int32) & 0x7F800000
    np.maximum(bits, 127 + info.minexp << 23, out=bits)
    bits += (23 - info.nmant << 23) + (1 << 22)
    values += bits.view(np.float32)
    values -= bits.view(np.float32)
    return values


def _largest(matrix: Array, format: Format) -> Array:
    """The largest magnitude under each scale, with a row for each row of the matrix."""
    rows, columns = matrix.shape
    largest, group = np.abs(matrix), format.size or columns
    # For narrow groups, halving is several times faster than `reduceat`.
    while group <= 32 and group % 2 == 0 and largest.shape[1] % 2 == 0:
        largest, group = np.maximum(largest[:, ::2], largest[:, 1::2]), group // 2
    if group > 1:
        largest = np.maximum.reduceat(largest, np.arange(0, largest.shape[1], group), axis=1)
    height = {"tensor": rows, "block": format.size}.get(format.granularity)
    if height:
        tiles = np.maximum.reduceat(largest, np.arange(0, rows, height), axis=0)
        return np.repeat(tiles, height, axis=0)[:rows]
    return largest


def _scales(largest: Array, format: Format, stored_scale: float) -> tuple[Array, float]:
    top = ELEMENTS[format.element].largest
    if format.element == "nvfp4":
        # The tensor's scale brings the largest group's scale to the top of E4M3.
        finite = largest.max(where=np.isfinite(largest), initial=0)
        overall = stored_scale or float(finite / np.float32(top * _FP8.largest)) or 1.0
        relative = np.minimum(largest / np.float32(top) / np.float32(overall), _FP8.largest)
        return _rounded(relative, E4M3), overall
    if format.element.startswith("mx"):
        # OCP Microscaling 1.0, section 6.3: the exponent of the largest value, less the element's.
        exponents = np.frexp(largest)[1] - np.frexp(top)[1]
        powers = np.ldexp(np.float32(1), np.clip(exponents, -127, 127))
        return np.where(np.isfinite(largest), powers, largest), 1.0
    if stored_scale:
        return np.full_like(largest, stored_scale), 1.0
    return largest / np.float32(top), 1.0


def _spread(scales: Array, group: int, columns: int) -> Array:
    if ceil_div(columns, group) == 1:
        return scales
    return np.repeat(scales, group, axis=1)[:, :columns]
