"""The release path: evaluate a circuit, or pick a residual, through a dispatcher.

This module holds the dispatcher of plain integers; `dispatch_numpy` holds the one for batches.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from met.cost.fixed import FRACTION_BITS, HALF, LARGEST, Overflow
from met.cost.sum_product import FixedCircuit
from met.errors import MetError

# The caller's working memory, one slot a node. It grows to the largest circuit and is reused.
NodeValues = list[Any]


class Dispatcher(Protocol):
    calls: int

    def evaluate(self, circuit: FixedCircuit, leaves: Sequence[Any], scratch: NodeValues) -> Any:
        """The last node's 16.16 value, given one input a leaf."""

    def well_formed(self, output: Any, leaves: Sequence[Any]) -> bool:
        """Whether `output` is one 16.16 value for each row of `leaves`."""


class IntegerDispatcher:
    def __init__(self) -> None:
        self.calls = 0

    def evaluate(self, circuit: FixedCircuit, leaves: Sequence[int], scratch: NodeValues) -> int:
        self.calls += 1
        if min(leaves) < 0 or max(leaves) > LARGEST:
            raise Overflow("a leaf of the cost circuit is outside unsigned 16.16")
        for node, value in zip(circuit.leaves, leaves, strict=True):
            scratch[node] = value
        for node, children, weights in circuit.steps:
            if weights is None:
                value = scratch[children[0]]
                for child in children[1:]:
                    value = (value * scratch[child] + HALF) >> FRACTION_BITS
                    if value > LARGEST:
                        raise Overflow
            else:
                value = 0
                for child, weight in zip(children, weights, strict=True):
                    value += (weight * scratch[child] + HALF) >> FRACTION_BITS
                if value > LARGEST:
                    raise Overflow
            scratch[node] = value
        answer: int = scratch[circuit.size - 1]
        return answer

    def well_formed(self, output: Any, leaves: Sequence[Any]) -> bool:
        return type(output) is int and 0 <= output <= LARGEST


def evaluate(
    circuit: FixedCircuit,
    dispatcher: Dispatcher,
    scratch: NodeValues,
    leaves: Sequence[Any] | None = None,
) -> Any:
    """A circuit's answer in 16.16, for `leaves` or else the values that it came with."""
    inputs = circuit.leaf_values if leaves is None else leaves
    if len(inputs) != len(circuit.leaves):
        raise MetError(
            f"{len(inputs)} inputs were given to a circuit of {len(circuit.leaves)} leaves",
            fix="give one input for each leaf",
        )
    if len(scratch) < circuit.size:
        scratch.extend([0] * (circuit.size - len(scratch)))
    output = dispatcher.evaluate(circuit, inputs, scratch)
    if not dispatcher.well_formed(output, inputs):
        raise MetError(
            f"the output of {type(dispatcher).__name__} is malformed",
            fix="make the dispatcher return one unsigned 16.16 value a row",
        )
    return output
