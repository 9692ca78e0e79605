"""What a kernel is given: its operands, and the device's multipliers and checks."""

from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from met.executor.checks import SiteChecks
from met.executor.protocol import Call
from met.executor.quantise import (
    E2M1,
    E4M3,
    Array,
    Quantised,
    Tensor,
    dequantise,
    quantise_checked,
    to_float32,
)
from met.formats import Execution

Results = tuple[Tensor, ...]
# The E4M3 bits of E2M1's 0, 0.5, 1, 1.5, 2, 3, 4 and 6, then of their negatives.
_MAGNITUDES = (0x00, 0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C)
E2M1_AS_E4M3 = np.array([*_MAGNITUDES, *(bits | 0x80 for bits in _MAGNITUDES)], np.uint8)


def operand(tensor: Tensor, execution: Execution) -> Tensor:
    """A tensor as the multipliers see it, held in float32, where every code is exact."""
    if not isinstance(tensor, Quantised) or execution == "weight_only":
        return dequantise(tensor)
    codes = tensor.codes
    if execution == "exact_fp8_emulation" and codes.dtype == E2M1:
        codes = E2M1_AS_E4M3[codes.view(np.uint8)].view(E4M3)
    return replace(tensor, codes=to_float32(codes))


class Multiplier:
    """Multiplies as a plan says (native, on FP8 units or weight-only), and counts the FLOPs."""

    def __init__(self, *, fast: bool = False) -> None:
        """A `fast` one scales both operands first, and so adds the same terms in another order."""
        self.flops, self.fast = 0, fast

    def matmul(self, a: Array, b: Array) -> Array:
        product: Array = a @ b
        self.flops += 2 * product.size * a.shape[-1]
        return product

    def project(self, x: Tensor, weight: Tensor) -> Array:
        """`x @ weight.T`, of two operands."""
        if isinstance(x, Quantised) and isinstance(weight, Quantised) and not self.fast:
            return self._by_groups(x, weight)
        return self.matmul(dequantise(x), dequantise(weight).T)

    def _by_groups(self, x: Quantised, weight: Quantised) -> Array:
        """Multiply the codes of each group, then scale and add in float32, as tensor cores do."""
        columns, x_group, w_group = x.shape[1], x.group, weight.group
        cuts = sorted({*range(0, columns, x_group), *range(0, columns, w_group), columns})
        total = np.zeros((x.shape[0], weight.shape[0]), np.float32)
        for start, stop in pairwise(cuts):
            dots = self.matmul(x.codes[:, start:stop], weight.codes[:, start:stop].T)
            dots *= x.scales[:, start // x_group, None] * weight.scales[:, start // w_group]
            total += dots
        total *= np.float32(x.global_scale * weight.global_scale)
        return total


class OpContext(Struct, frozen=True):
    """The operands of one call. A kernel may write to `cache`, and to nothing else."""

    call: Call
    inputs: tuple[Any, ...]  # arrays; the first of a product's may be quantised
    weights: tuple[Any, ...]  # arrays or quantised matrices; for experts, a tuple of them each
    cache: Array
    multiplier: Multiplier
    probe: SiteChecks

    @property
    def rows(self) -> int:
        return self.call.inputs[0].shape[0]

    @property
    def positions(self) -> Array:
        return np.arange(self.call.position, self.call.position + self.rows)

    def quantise(
        self, values: Array, format: str, stored_scale: float, positions: Array
    ) -> Quantised:
        rounded, units = quantise_checked(values, format, stored_scale, fast=self.multiplier.fast)
        if not self.multiplier.fast:
            self.probe.check_rounding(values, rounded, units, positions)
        return rounded
