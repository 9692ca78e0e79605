"""One series' cost: a physical base time, by a 16.16 sum-product circuit over its fitted curves.

    time = base x overall curves x sum over terms of (weight x the term's curves x its share)

The base is the sum of the terms, so the factor on it is near 1. A table's terms and curves give
the circuit its shape, so another model needs only another `KernelTable`.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from msgspec import Struct

from met.cost.fixed import FRACTION_BITS, HALF, OCTAVE, ONE, Overflow, exp2, exp2_table, log2
from met.cost.kernel_call import ROUTINGS, KernelCall
from met.cost.kernel_tables import KernelTable

STORED_OCTAVE = 256  # A coefficient is a base-2 logarithm, with this many steps in a doubling.
CURVE_OCTAVES = 4  # A curve stays between 1/16 and 16.
WEIGHT_OCTAVES = 12
_SPARE_OCTAVES = 3


class Arithmetic(Struct, frozen=True):
    """The few operations that are spelled differently for one row and for an array of rows."""

    frexp: Callable[[Any], tuple[Any, Any]]
    clamp: Callable[[Any, int], Any]  # It gives a whole number from 0 to a limit.
    whole: Callable[[Any], Any]
    vector: Callable[[list[int]], Any]
    powers: Any  # This is the `vector` of `exp2_table`.
    any: Callable[[Any], Any]


@cache
def scalar_arithmetic() -> Arithmetic:
    def clamp(value: float, limit: int) -> int:
        return 0 if value < 0 else limit if value > limit else int(value)

    return Arithmetic(math.frexp, clamp, int, list, exp2_table(CURVE_OCTAVES), bool)


def positions(table: KernelTable, axes: Sequence[Any], arithmetic: Arithmetic) -> list[Any]:
    """How far along each axis a call lies, in steps of a logarithm."""
    frexp, clamp = arithmetic.frexp, arithmetic.clamp
    return [
        clamp((log2(*frexp(value)) - axis.low) * OCTAVE, (axis.high - axis.low) * OCTAVE - 1)
        for axis, value in zip(table.axes, axes, strict=True)
    ]


def lane_of(call: KernelCall) -> int:
    return ROUTINGS.index(call.routing)


def term_weight(coefficient: int) -> tuple[int, int]:
    """A weight in 16.16, and the doublings moved from it to the term's share, which needs bits."""
    octaves = coefficient // STORED_OCTAVE + _SPARE_OCTAVES
    return exp2(coefficient * (OCTAVE // STORED_OCTAVE) - octaves * OCTAVE), octaves


class KernelModel:
    """A series' coefficients, laid out to price one row or an array of rows."""

    def __init__(
        self, table: KernelTable, coefficients: Sequence[int], arithmetic: Arithmetic
    ) -> None:
        self.table, self._arithmetic = table, arithmetic
        # Each knot is kept as its index among the powers of two.
        finer, middle = OCTAVE // STORED_OCTAVE, CURVE_OCTAVES * OCTAVE
        self._knots = arithmetic.vector([each * finer + middle for each in coefficients])
        self._weights = [term_weight(each) for each in coefficients[: len(table.terms)]]
        self._curves = [
            (curve, int(curve.octaves * OCTAVE), curve.knots if curve.lanes > 1 else 0)
            for curve in table.curves
        ]

    def base_and_factor(
        self, terms: Sequence[Any], axes: Sequence[Any], lane: int = 0
    ) -> tuple[Any, Any]:
        """The base time in nanoseconds, not yet rounded, and the 16.16 factor on it."""
        arithmetic, knots = self._arithmetic, self._knots
        along = positions(self.table, axes, arithmetic)
        products: dict[int | None, Any] = {}  # Each term's curves, and under None the overall ones.
        for curve, spacing, lane_knots in self._curves:
            knot, past = divmod(along[curve.axis], spacing)
            knot += curve.start + lane * lane_knots
            left = knots[knot]
            value = arithmetic.powers[left + (knots[knot + 1] - left) * past // spacing]
            products[curve.term] = self._multiply(products.get(curve.term, ONE), value)
        base_ns, total = 0.0, 0
        for term in terms:  # The rounding of `sum` changed in Python 3.12.
            base_ns = base_ns + term
        for index, (weight, octaves) in enumerate(self._weights):
            share = arithmetic.whole(terms[index] / base_ns * math.ldexp(ONE, octaves) + 0.5)
            total += self._multiply(weight, self._multiply(products.get(index, ONE), share))
        return base_ns, self._multiply(products.get(None, ONE), self._checked(total))

    def _multiply(self, first: Any, second: Any) -> Any:
        return self._checked((first * second + HALF) >> FRACTION_BITS)

    def _checked(self, value: Any) -> Any:
        """Two checked values multiply within 64 bits, so an array's wrap shows as a negative."""
        if self._arithmetic.any(value >> 2 * FRACTION_BITS):
            raise Overflow
        return value
