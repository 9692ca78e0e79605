"""Unpack a matrix that a checkpoint stores already quantised."""

from collections.abc import Callable

import numpy as np

from met.executor.quantise import E2M1, E4M3, ELEMENTS, FLOATS, Array, Quantised, to_float32
from met.executor.tensors import Tensors
from met.formats import Format, Scheme, ceil_div, parse_format

_BYTES, _WORDS = np.dtype(np.uint8), np.dtype(np.int32)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of a word that holds each of its eight columns
Shape = tuple[int, ...]


def refusal(scheme: Scheme) -> str:
    """The name of a stored layout that `read_matrix` does not unpack; empty if it does."""
    format, name = parse_format(scheme.weight), f"{scheme.dialect} {scheme.weight}"
    if scheme.act_order:
        return f"{name} in activation order"
    if scheme.zero_points != (scheme.dialect == "awq"):
        return f"{name} {'with' if scheme.zero_points else 'without'} zero points"
    if format.element not in ELEMENTS or scheme.dialect == "bitsandbytes":
        return name
    return name if scheme.dialect == "awq" and format.bits != 4 else ""


def read_matrix(tensors: Tensors, module: str, shape: Shape, scheme: Scheme) -> Quantised:
    """`module` is the tensors' name up to `.weight`."""
    format = parse_format(scheme.weight)
    return _READERS.get(scheme.dialect, _read_rows)(tensors, module, shape, format)


def _read_rows(tensors: Tensors, module: str, shape: Shape, format: Format) -> Quantised:
    """The layout that fp8, ModelOpt and compressed-tensors share: a row for each output."""
    (rows, columns), dtype = shape, ELEMENTS[format.element].dtype
    name = tensors.first(f"{module}.weight", f"{module}.weight_packed")
    if dtype == E2M1:
        codes = unpack_e2m1(tensors.read(name, (rows, ceil_div(columns, 2)), _BYTES))[:, :columns]
    elif name.endswith("_packed") or format.bits == 4:
        words = tensors.read(name, (rows, ceil_div(columns * format.bits, 32)), _WORDS)
        codes = _signed(words, format.bits)[:, :columns]
    else:
        codes = tensors.read(name, shape, dtype)
    name = tensors.first(f"{module}.weight_scale", f"{module}.weight_scale_inv")
    height = {"tensor": rows, "block": format.size}.get(format.granularity, 1)
    grid = (ceil_div(rows, height), ceil_div(columns, format.size or columns))
    scales = read_scales(tensors.read(name, grid, E4M3, _BYTES, *FLOATS.values()))
    overall = 1.0
    if format.element == "nvfp4":
        overall = _scalar(tensors, f"{module}.weight_scale_2", f"{module}.weight_global_scale")
    inputs = (f"{module}.input_scale", f"{module}.input_global_scale")
    input_scale = _scalar(tensors, *inputs) if tensors.first(*inputs) in tensors else 0.0
    scales = np.repeat(scales, height, axis=0)[:rows]
    return Quantised(str(format), codes, scales, overall, input_scale)


def _read_gptq(tensors: Tensors, module: str, shape: Shape, format: Format) -> Quantised:
    rows, columns = shape
    words = tensors.read(f"{module}.qweight", (ceil_div(columns * format.bits, 32), rows), _WORDS)
    codes = _signed(words.T, format.bits)[:, :columns]
    return Quantised(str(format), codes, _scales_by_column(tensors, module, shape, format))


def _read_awq(tensors: Tensors, module: str, shape: Shape, format: Format) -> Quantised:
    (rows, columns), group = shape, format.size or shape[1]

    def read(name: str, height: int) -> Array:
        words = tensors.read(f"{module}.{name}", (height, ceil_div(rows, 8)), _WORDS)
        nibbles = _signed(words, 4).reshape(height, -1, 8)[..., _AWQ_ORDER]
        return nibbles.reshape(height, -1)[:, :rows].T

    zeros = np.repeat(read("qzeros", ceil_div(columns, group)), group, axis=1)[:, :columns]
    codes = np.ascontiguousarray(read("qweight", columns) - zeros)
    return Quantised(str(format), codes, _scales_by_column(tensors, module, shape, format))


_READERS: dict[str, Callable[[Tensors, str, Shape, Format], Quantised]] = {
    "gptq": _read_gptq,
    "awq": _read_awq,
}


def unpack_e2m1(packed: Array) -> Array:
    """Two codes a byte, the low nibble first."""
    codes: Array = _nibbles(packed).view(E2M1)
    return codes


def read_scales(stored: Array) -> Array:
    """Scales as float32. Plain bytes are E8M0: a power of two, biased by 127."""
    if stored.dtype != _BYTES:
        return to_float32(stored)
    powers: Array = np.ldexp(np.float32(1), np.minimum(stored, 254).astype(np.int32) - 127)
    powers[stored == 255] = np.nan
    return powers


def _nibbles(packed: Array) -> Array:
    return np.stack((packed & 15, packed >> 4), axis=-1).reshape(len(packed), -1)


def _signed(words: Array, bits: int) -> Array:
    """Integers packed along each row, lowest bits first, and stored with half their range added."""
    packed = np.ascontiguousarray(words).view(_BYTES)
    unsigned = _nibbles(packed) if bits == 4 else packed
    signed: Array = (unsigned - np.uint8(1 << bits - 1)).view(np.int8)
    return signed


def _scales_by_column(tensors: Tensors, module: str, shape: Shape, format: Format) -> Array:
    grid = (ceil_div(shape[1], format.size or shape[1]), shape[0])
    return np.ascontiguousarray(tensors.read_floats(f"{module}.scales", grid).T)


def _scalar(tensors: Tensors, name: str, reciprocal: str) -> float:
    """ModelOpt stores a tensor's scale, and compressed-tensors its reciprocal."""
    found = tensors.first(name, reciprocal)
    value = tensors.read_floats(found, (1,))[0]
    if not 0 < value < np.inf:
        raise tensors.error(found, f"is {value}, which is no scale")
    return float(value if found == name else 1 / value)
