"""The dispatcher for batches: the integer one's arithmetic, bit for bit, on arrays of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from met.cost.dispatch import NodeValues
from met.cost.fixed import FRACTION_BITS, HALF, LARGEST, Overflow, exp2_table
from met.cost.kernel_model import CURVE_OCTAVES, Arithmetic
from met.cost.sum_product import FixedCircuit

ARRAY_ARITHMETIC = Arithmetic(
    np.frexp,
    lambda values, limit: np.minimum(np.maximum(values, 0), limit).astype(np.int64),
    lambda values: values.astype(np.int64),
    np.array,
    np.array(exp2_table(CURVE_OCTAVES)),
)


class NumpyDispatcher:
    def __init__(self) -> None:
        self.calls = 0

    def evaluate(
        self, circuit: FixedCircuit, leaves: Sequence[Any], scratch: NodeValues
    ) -> NDArray[np.int64]:
        self.calls += 1
        rows = _rows(leaves)
        # Two values below 2**32 multiply within 64 unsigned bits, so nothing wraps unseen.
        values = [_buffer(scratch, node, rows) for node in range(circuit.size)]
        for node, leaf in zip(circuit.leaves, leaves, strict=True):
            values[node][:] = np.asarray(leaf)  # a negative leaf turns huge, and is caught next
            if values[node].max(initial=0) > LARGEST:
                raise Overflow("a leaf of the cost circuit is outside unsigned 16.16")
        for node, children, weights in circuit.steps:
            value = values[node]
            if weights is None:
                value[:] = values[children[0]]
                for child in children[1:]:
                    value *= values[child]
                    value += HALF
                    value >>= FRACTION_BITS
                    _check(value)
            else:
                value[:] = 0
                for child, weight in zip(children, weights, strict=True):
                    value += (values[child] * weight + HALF) >> FRACTION_BITS
                _check(value)
        return values[-1].astype(np.int64)

    def well_formed(self, output: Any, leaves: Sequence[Any]) -> bool:
        return (
            isinstance(output, np.ndarray)
            and output.dtype.kind in "iu"
            and output.shape == (_rows(leaves),)
            and bool(((output >= 0) & (output <= LARGEST)).all())
        )


def _rows(leaves: Sequence[Any]) -> int:
    return max(int(np.size(leaf)) for leaf in leaves)


def _buffer(scratch: NodeValues, node: int, rows: int) -> NDArray[np.uint64]:
    if not isinstance(scratch[node], np.ndarray) or len(scratch[node]) < rows:
        scratch[node] = np.empty(rows, np.uint64)
    view: NDArray[np.uint64] = scratch[node][:rows]
    return view


def _check(value: NDArray[np.uint64]) -> None:
    if value.max(initial=0) > LARGEST:
        raise Overflow
