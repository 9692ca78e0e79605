"""What a kernel is given: its operands, and the device's multipliers and checks."""

from typing import Any

import numpy as np
from msgspec import Struct

from met.executor.checks import Probe
from met.executor.products import Multiplier
from met.executor.protocol import Call
from met.executor.quantise import Array, Quantised, Tensor, quantise_checked

Results = tuple[Tensor, ...]


class Context(Struct, frozen=True):
    """A kernel changes none of these but `cache`."""

    call: Call
    inputs: tuple[Any, ...]  # arrays; the first of a product's may be quantised
    weights: tuple[Any, ...]  # arrays or quantised matrices; for experts, a tuple of them each
    cache: Array
    multiplier: Multiplier
    probe: Probe

    @property
    def rows(self) -> int:
        return self.call.inputs[0].shape[0]

    @property
    def positions(self) -> Array:
        return np.arange(self.call.position, self.call.position + self.rows)

    def quantise(
        self, values: Array, format: str, stored_scale: float, positions: Array
    ) -> Quantised:
        rounded, units = quantise_checked(values, format, stored_scale)
        self.probe.check_rounding(values, rounded, units, positions)
        return rounded
