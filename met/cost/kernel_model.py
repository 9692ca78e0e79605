"""One series' cost: a physical base time, by a sum-product circuit over its fitted curves.

    time = base x overall curves x sum over terms of (weight x the term's curves x its share)

The base is the sum of the terms, so the circuit's answer is a factor near 1.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from msgspec import Struct

from met.cost.dispatch import Dispatcher, NodeValues, evaluate
from met.cost.fixed import OCTAVE, ONE, exp2, exp2_table, log2
from met.cost.kernel_call import ROUTINGS, KernelCall
from met.cost.kernel_tables import KernelTable
from met.cost.physics import Rates
from met.cost.sum_product import LEAF, PRODUCT, SUM, SumProduct, quantise, reference

STORED_OCTAVE = 256  # a coefficient is a base-2 logarithm, in these steps
CURVE_OCTAVES = 4  # a curve stays within 1/16 and 16
WEIGHT_OCTAVES = 12
_SPARE_OCTAVES = 3


class Arithmetic(Struct, frozen=True):
    """The few operations that are spelled differently for one row and for an array of rows."""

    frexp: Callable[[Any], tuple[Any, Any]]
    clamp: Callable[[Any, int], Any]  # to a whole number from 0 to a limit
    whole: Callable[[Any], Any]
    vector: Callable[[list[int]], Any]
    powers: Any  # the `vector` of `exp2_table`


@cache
def scalar_arithmetic() -> Arithmetic:
    def clamp(value: float, limit: int) -> int:
        return 0 if value < 0 else limit if value > limit else int(value)

    return Arithmetic(math.frexp, clamp, int, list, exp2_table(CURVE_OCTAVES))


def positions(table: KernelTable, axes: Sequence[Any], arithmetic: Arithmetic) -> list[Any]:
    """How far along each axis a call lies, in steps of a logarithm."""
    frexp, clamp = arithmetic.frexp, arithmetic.clamp
    return [
        clamp((log2(*frexp(value)) - axis.low) * OCTAVE, (axis.high - axis.low) * OCTAVE - 1)
        for axis, value in zip(table.axes, axes, strict=True)
    ]


def lane_of(call: KernelCall) -> int:
    return ROUTINGS.index(call.routing)


def _share_octaves(table: KernelTable, coefficients: Sequence[int]) -> list[int]:
    """Each weight's powers of two move into its term's leaf, where a small share needs the bits."""
    return [each // STORED_OCTAVE + _SPARE_OCTAVES for each in coefficients[: len(table.terms)]]


def circuit_of(table: KernelTable, coefficients: Sequence[int]) -> SumProduct:
    """Its leaves are the curves, then each term's share of the base."""
    curves, terms = len(table.curves), len(table.terms)
    leaves = curves + terms

    def curves_of(term: int | None) -> list[int]:
        return [at for at, curve in enumerate(table.curves) if curve.term == term]

    inner = [[*curves_of(term), curves + term] for term in range(terms)]
    inner += [list(range(leaves, leaves + terms)), [*curves_of(None), leaves + terms]]
    counts = [0] * leaves + [len(children) for children in inner]
    offsets = [sum(counts[:node]) for node in range(len(counts))]
    weights = [1.0] * sum(counts)
    weights[offsets[-2] : offsets[-1]] = [
        exp2(each * (OCTAVE // STORED_OCTAVE) - octaves * OCTAVE) / ONE
        for each, octaves in zip(coefficients, _share_octaves(table, coefficients), strict=False)
    ]
    return SumProduct(
        (LEAF,) * leaves + (PRODUCT,) * terms + (SUM, PRODUCT),
        tuple(offsets),
        tuple(counts),
        tuple(child for children in inner for child in children),
        tuple(weights),
        (1.0,) * len(counts),
    )


class KernelModel:
    """A series' coefficients, laid out to price one row or an array of rows."""

    def __init__(
        self, table: KernelTable, coefficients: Sequence[int], arithmetic: Arithmetic
    ) -> None:
        self.table, self.arithmetic = table, arithmetic
        self.circuit = quantise(circuit_of(table, coefficients))
        # Each knot as its index among the powers of two.
        finer, middle = OCTAVE // STORED_OCTAVE, CURVE_OCTAVES * OCTAVE
        self._knots = arithmetic.vector([each * finer + middle for each in coefficients])
        self._share_scales = [math.ldexp(ONE, each) for each in _share_octaves(table, coefficients)]
        self._curves = [
            (each.axis, int(each.octaves * OCTAVE), each.start, each.knots * (each.lanes > 1))
            for each in table.curves
        ]

    def base_and_factor(
        self,
        call: KernelCall,
        terms: Sequence[Any],
        axes: Sequence[Any],
        dispatcher: Dispatcher,
        scratch: NodeValues,
    ) -> tuple[Any, Any]:
        """The base time in nanoseconds, not yet rounded, and the 16.16 factor on it."""
        along, lane = positions(self.table, axes, self.arithmetic), lane_of(call)
        knots, powers, whole = self._knots, self.arithmetic.powers, self.arithmetic.whole
        leaves = []
        for axis, spacing, start, lane_knots in self._curves:
            knot, past = divmod(along[axis], spacing)
            knot += start + lane * lane_knots
            left = knots[knot]
            leaves.append(powers[left + (knots[knot + 1] - left) * past // spacing])
        base_ns = 0.0
        for term in terms:  # not `sum`, whose rounding changed in Python 3.12
            base_ns = base_ns + term
        for term, scale in zip(terms, self._share_scales, strict=True):
            leaves.append(whole(term / base_ns * scale + 0.5))
        return base_ns, evaluate(self.circuit, dispatcher, scratch, leaves)


def reference_ns(
    table: KernelTable, coefficients: Sequence[int], call: KernelCall, rates: Rates
) -> float:
    """The same time in floats throughout, for checking the release path."""
    terms, axes = table.work(call, rates)
    leaves = []
    for curve in table.curves:
        axis = table.axes[curve.axis]
        octaves = min(max(math.log2(axes[curve.axis]), axis.low), axis.high - 1e-9) - axis.low
        knot, past = divmod(octaves / curve.octaves, 1)
        at = curve.start + int(knot) + lane_of(call) * curve.knots * (curve.lanes > 1)
        steps = coefficients[at] * (1 - past) + coefficients[at + 1] * past
        leaves.append(2 ** (steps / STORED_OCTAVE))
    base_ns: float = sum(terms)
    scaled = zip(terms, _share_octaves(table, coefficients), strict=True)
    shares = [math.ldexp(term / base_ns, octaves) for term, octaves in scaled]
    return base_ns * reference(circuit_of(table, coefficients), leaves + shares)
