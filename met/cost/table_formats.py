"""The names that published kernel timings and serving runs give to number formats."""

from msgspec import Struct


class TableFormat(Struct, frozen=True):
    weight_bytes: float  # An element takes this many, with its share of the scales.
    peak: str  # The units for this format multiply it.
    unpacked: bool = False  # Only the weights are narrow, and the kernel widens them to 16 bits.


FORMATS = {
    "bf16": TableFormat(2.0, "bf16"),
    "fp16": TableFormat(2.0, "fp16"),
    "fp32": TableFormat(4.0, "fp32"),
    "fp8": TableFormat(1.0, "fp8"),
    "fp8_block": TableFormat(1.0, "fp8"),
    "int8": TableFormat(1.0, "int8"),
    "int8_sq": TableFormat(1.0, "int8"),
    "nvfp4": TableFormat(0.5625, "nvfp4"),
    "mxfp4": TableFormat(0.53125, "mxfp4"),
    "w4a8_mxfp4_mxfp8": TableFormat(0.53125, "fp8"),
    "w4a8_int8": TableFormat(0.515625, "int8"),
    "fp8_wo": TableFormat(1.0, "bf16", unpacked=True),
    "int8_wo": TableFormat(1.0, "bf16", unpacked=True),
    "int4_wo": TableFormat(0.515625, "bf16", unpacked=True),
    "nvfp4_wo": TableFormat(0.5625, "bf16", unpacked=True),
    "nf4": TableFormat(0.515625, "bf16", unpacked=True),
    "w4a16_mxfp4": TableFormat(0.53125, "bf16", unpacked=True),
}
# The serving runs' labels, each with our name for it. Any other is read as `--weights` reads it.
RUN_FORMATS = {
    "fp4": "nvfp4",
    "fp8": "fp8/tensor",
    "fp8_static": "fp8/tensor",
    "fp8_block": "fp8/block128",
    "int4": "int4/g128",
    "int4_wo": "int4/g128",
    "int8_wo": "int8/g128",
    "int8_sq": "int8/channel",
    "w4a16_mxfp4": "mxfp4",
    "w4a8_mxfp4_mxfp8": "mxfp4",
    "float16": "bf16",
    "bfloat16": "bf16",
    "half": "bf16",
}

_WEIGHT_ONLY = {
    "fp8": "fp8_wo",
    "mxfp8": "fp8_wo",
    "int8": "int8_wo",
    "nvfp4": "nvfp4_wo",
    "mxfp4": "w4a16_mxfp4",
    "nf4": "nf4",
}


def table_format(weight_format: str, activation_format: str) -> str:
    """The tables' name for the formats that a kernel multiplies, such as `fp8/block128`."""
    weight, _, scales = weight_format.partition("/")
    activation = activation_format.partition("/")[0]
    if weight in ("bf16", "fp16", "fp32"):
        return "fp32" if weight == "fp32" else "bf16"
    if activation in ("bf16", "fp16", "fp32"):
        return _WEIGHT_ONLY.get(weight, "int4_wo")
    if weight in ("fp8", "mxfp8"):
        return "fp8_block" if scales.startswith(("block", "g")) else "fp8"
    if activation in ("nvfp4", "mxfp4"):
        return activation
    if activation == "int8":
        return "int8_sq" if weight == "int8" else "w4a8_int8"
    return "w4a8_mxfp4_mxfp8"
