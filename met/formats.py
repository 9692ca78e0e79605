"""Number formats, such as `fp8/block128`, and the bytes that a tensor takes in each."""

import re
from functools import cache, lru_cache
from typing import Literal

from msgspec import Struct

from met.errors import MetError, suggest

Execution = Literal["native", "exact_fp8_emulation", "weight_only", "none"]
Mode = Literal["decode", "multi_seq", "verify", "draft", "prefill"]
Dialect = Literal[
    "none",
    "fp8",
    "modelopt",
    "modelopt_mixed",
    "compressed_tensors",
    "awq",
    "gptq",
    "mxfp4",
    "bitsandbytes",
]

CACHE_FORMATS = ("bf16", "fp16", "fp8", "nvfp4")

# Element: (bits, bytes of one scale, the granularity that its bare name means).
_ELEMENTS: dict[str, tuple[int, int, str]] = {
    "fp32": (32, 0, ""),
    "bf16": (16, 0, ""),
    "fp16": (16, 0, ""),
    "fp8": (8, 4, "channel"),
    "mxfp8": (8, 1, "g32"),
    "int8": (8, 2, "channel"),
    "nvfp4": (4, 1, "g16"),
    "mxfp4": (4, 1, "g32"),
    "int4": (4, 2, "g128"),
    "nf4": (4, 4, "g64"),  # engines unpack doubly quantised scales as they load
    "int3": (3, 2, "g128"),
    "int2": (2, 2, "g128"),
}
_FIXED_GROUP = ("nvfp4", "mxfp4", "mxfp8")
_SPELLING = re.compile(r"([a-z0-9]+)(?:/(tensor|channel|token|(g|block)([1-9]\d{0,5})))?")


def ceil_div(amount: int, divisor: int) -> int:
    return -(-amount // divisor)


def round_up(amount: int, multiple: int) -> int:
    return ceil_div(amount, multiple) * multiple


class Format(Struct, frozen=True):
    """An element type and what one scale covers. Records hold the spelling; see `parse_format`."""

    element: str
    granularity: str  # "", tensor, channel, token, g (a group along a row) or block (a square)
    size: int  # of a group or block

    def __str__(self) -> str:
        scales = f"/{self.granularity}{self.size or ''}" if self.granularity else ""
        return self.element + scales

    @property
    def bits(self) -> int:
        return _ELEMENTS[self.element][0]

    @property
    def quantised(self) -> bool:
        return self.bits < 16

    def scales(self, rows: int, columns: int) -> int:
        match self.granularity:
            case "tensor":
                return 1
            case "channel" | "token":
                return rows
            case "g":
                return rows * ceil_div(columns, self.size)
            case "block":
                return ceil_div(rows, self.size) * ceil_div(columns, self.size)
        return 0

    def bytes(self, rows: int, columns: int, *, zero_points: bool = False) -> int:
        """Size a matrix with its scales and zero points. Groups run along its rows."""
        scales = self.scales(rows, columns)
        packed = rows * columns + (scales if zero_points else 0)
        return ceil_div(packed * self.bits, 8) + scales * _ELEMENTS[self.element][1]


@cache
def parse_format(text: str) -> Format:
    """Read `element[/granularity]`. A bare `nvfp4` or `int4` takes its usual granularity."""
    match = _SPELLING.fullmatch(text.strip().lower())
    if not match or match[1] not in _ELEMENTS:
        examples = [f"{name}/{usual}".rstrip("/") for name, (_, _, usual) in _ELEMENTS.items()]
        raise MetError(f"{text!r} is not a format", fix=suggest(text, [*examples, "fp8/block128"]))
    element, usual = match[1], _ELEMENTS[match[1]][2]
    if not match[2]:
        return parse_format(f"{element}/{usual}") if usual else Format(element, "", 0)
    if not usual or (element in _FIXED_GROUP and match[2] != usual):
        raise MetError(f"{text!r} is not a format", fix=f"use {element}/{usual}".rstrip("/"))
    return Format(element, match[3] or match[2], int(match[4] or 0))


@lru_cache(maxsize=1 << 14)
def matrix_bytes(format: str, rows: int, columns: int, zero_points: bool = False) -> int:
    """Call `Format.bytes` by a format's spelling. It is cached, as a search repeats a few sizes."""
    return parse_format(format).bytes(rows, columns, zero_points=zero_points)


class Scheme(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a checkpoint stores one matrix, and the format that it asks for its input."""

    weight: str
    activation: str  # the model's own 16-bit type in a weight-only scheme
    dialect: Dialect = "none"
    static: bool = False  # activation scales are stored, not computed for each step
    zero_points: bool = False
    act_order: bool = False
