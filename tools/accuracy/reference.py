"""A kernel's fitted time in floats throughout, to check the fixed-point one against."""

import math
from collections.abc import Sequence

from met.cost.fixed import ONE
from met.cost.kernel_call import KernelCall
from met.cost.kernel_model import STORED_OCTAVE, lane_of, term_weight
from met.cost.kernel_tables import KernelTable
from met.cost.physics import Rates


def reference_ns(
    table: KernelTable, coefficients: Sequence[int], call: KernelCall, rates: Rates
) -> float:
    terms, axes = table.work(call, rates)
    weights = map(term_weight, coefficients[: len(terms)])
    times_ns: list[float] = [
        term * math.ldexp(weight / ONE, octaves)
        for term, (weight, octaves) in zip(terms, weights, strict=True)
    ]
    overall = 1.0
    for curve in table.curves:
        axis = table.axes[curve.axis]
        octaves = min(max(math.log2(axes[curve.axis]), axis.low), axis.high - 1e-9) - axis.low
        knot, past = divmod(octaves / curve.octaves, 1)
        at = curve.start + int(knot) + (lane_of(call) * curve.knots if curve.lanes > 1 else 0)
        value = 2 ** ((coefficients[at] * (1 - past) + coefficients[at + 1] * past) / STORED_OCTAVE)
        if curve.term is None:
            overall *= value
        else:
            times_ns[curve.term] *= value
    return overall * sum(times_ns)
