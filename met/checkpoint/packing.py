"""Tell a matrix's format from the types and shapes of the tensors that hold it."""

import re
from collections.abc import Mapping
from math import prod

from msgspec.structs import replace

from met.checkpoint.dialects.declared import UNQUANTISED
from met.checkpoint.headers import StoredTensor, element_bits
from met.formats import Dialect, Scheme, ceil_div, parse_format

ModuleTensors = Mapping[str, StoredTensor]  # by the suffix that follows the module's name

FLOATS = ("BF16", "F16", "F32", "F64")
_VALUES = ("weight", "weight_packed", "qweight", "blocks", "")
_SCALES = ("weight_scale", "weight_scale_inv", "scales", "scale", "weight.absmax", "SCB")
_ZERO_POINTS = ("qzeros", "weight_zero_point")
_SUFFIX = re.compile(
    r"(.*?)[._](weight(?:_\w+|\.[\w.]+)?|qweight|qzeros|g_idx|blocks|scales|bias|SCB"
    r"|(?:input|output)_\w*(?:scale|zero_point))|(.*)\.(scale|[qkv]_scale|[kv]_zero_point)"
)
# Assumed sizes in elements, the most usual first, as several may give one count of scales.
_SQUARE_BLOCKS = (128, 64, 32, 256, 16)
_GROUP_SIZES = (128, 64, 32, 16, 256, 512, 1024)


def split_name(name: str) -> tuple[str, str]:
    """Split a tensor's name into its module and a suffix, such as `weight_scale`."""
    # Only the tail is searched, so that a name of any length costs the same.
    head, tail = name[:-80], name[-80:]
    match = _SUFFIX.fullmatch(tail)
    if not match:
        return name, ""
    return (head + match[1], match[2]) if match[2] else (head + match[3], match[4])


def values_of(tensors: ModuleTensors) -> StoredTensor | None:
    return _any_of(tensors, _VALUES)


def is_values(suffix: str) -> bool:
    return suffix in _VALUES


def stored_format(tensors: ModuleTensors, columns: int) -> str | None:
    """Tell a matrix's format. It is "" if the matrix is not quantised, and None if unclear."""
    values, scales = values_of(tensors), _any_of(tensors, _SCALES)
    if values is None or (values.dtype in FLOATS and "weight.absmax" not in tensors):
        return None if values is None else ""
    if scales is None or not prod(values.shape) or not prod(scales.shape):
        return None
    if "weight.absmax" in tensors:
        return "nf4/g64"
    if values.dtype.startswith("F8"):
        return _eight_bits("fp8", values, scales, columns)
    bits_per_scale = prod(values.shape) * element_bits(values.dtype) / prod(scales.shape)
    if values.dtype == "I32":
        return _packed_integers(values, scales, columns, transposed="qweight" in tensors)
    if scales.dtype == "F8_E4M3" and bits_per_scale == 4 * 16:
        return "nvfp4/g16"
    if scales.dtype in ("U8", "F8_E8M0") and bits_per_scale == 4 * 32:
        return "mxfp4/g32"
    return _eight_bits("int8", values, scales, columns) if values.dtype == "I8" else None


def _eight_bits(
    element: str, values: StoredTensor, scales: StoredTensor, columns: int
) -> str | None:
    if len(values.shape) < 2 or values.shape[-1] != columns:
        return None
    stacked, rows = prod(values.shape[:-2]), values.shape[-2]
    count = prod(scales.shape) // stacked
    if len(scales.shape) == len(values.shape):
        for side in _SQUARE_BLOCKS:
            if scales.shape[-2:] == (ceil_div(rows, side), ceil_div(columns, side)):
                return f"{element}/block{side}"
    if count == rows:
        return f"{element}/channel"
    if count <= 4:  # a fused tensor may keep one scale for each of its parts
        return f"{element}/tensor"
    if element == "fp8" and count * 32 == rows * columns and element_bits(scales.dtype) == 8:
        return "mxfp8/g32"
    return None if count % rows else _grouped(element, columns, count // rows)


def _packed_integers(
    values: StoredTensor, scales: StoredTensor, columns: int, *, transposed: bool
) -> str | None:
    if len(scales.shape) < 2:
        return None
    groups = scales.shape[-2 if transposed else -1]
    rows = prod(scales.shape) // groups
    bits = 32 * prod(values.shape) // (rows * columns)
    return _grouped(f"int{bits}", columns, groups) if bits in (2, 3, 4, 8) else None


def _grouped(element: str, columns: int, groups: int) -> str | None:
    if groups == 1:
        return f"{element}/channel"
    size = next((size for size in _GROUP_SIZES if ceil_div(columns, size) == groups), 0)
    return f"{element}/g{size}" if size else None


def scheme_for(weight: str, tensors: ModuleTensors, declared: Scheme | None) -> Scheme:
    """Make a scheme for weights that the config declares otherwise, or not at all."""
    stored = parse_format(weight)
    if declared and parse_format(declared.weight).element == stored.element != "fp8":
        return replace(declared, weight=weight)
    static = any(suffix.startswith("input_") for suffix in tensors)
    activation = UNQUANTISED
    if stored.element == "fp8":
        dynamic = f"fp8/g{stored.size}" if stored.granularity == "block" else "fp8/token"
        activation = "fp8/tensor" if static else dynamic
    elif stored.element == "mxfp8" or (stored.element == "nvfp4" and static):
        activation = weight
    dialect = declared.dialect if declared else _dialect(stored.element, tensors)
    zero_points = dialect == "awq" or "weight_zero_point" in tensors
    return Scheme(weight, activation, dialect, activation == "fp8/tensor", zero_points)


def _dialect(element: str, tensors: ModuleTensors) -> Dialect:
    if "qweight" in tensors:
        # GPTQ packs along the input, so its values are as wide as its scales; AWQ's are narrower.
        widths = [tensors[suffix].shape[-1:] for suffix in _SCALES if suffix in tensors]
        return "gptq" if tensors["qweight"].shape[-1:] in widths else "awq"
    if "weight.absmax" in tensors or "SCB" in tensors:
        return "bitsandbytes"
    if "weight_packed" in tensors or element == "int8":
        return "compressed_tensors"
    return "fp8" if element == "fp8" else "mxfp4" if element == "mxfp4" else "modelopt"


def loaded_bytes(suffix: str, tensors: ModuleTensors, scheme: Scheme | None) -> int:
    """Count the bytes of one of a module's tensors once the engine has loaded it."""
    tensor = tensors[suffix]
    if suffix == "weight.absmax":  # doubly quantised scales are unpacked to FP32
        return tensor.bytes * 32 // element_bits(tensor.dtype)
    bookkeeping = suffix.endswith(("g_idx", "_shape", "_format")) or suffix.startswith("weight.")
    unused = suffix in _ZERO_POINTS and scheme is not None and not scheme.zero_points
    return 0 if bookkeeping or unused else tensor.bytes


def _any_of(tensors: ModuleTensors, suffixes: tuple[str, ...]) -> StoredTensor | None:
    return next((tensors[suffix] for suffix in suffixes if suffix in tensors), None)
