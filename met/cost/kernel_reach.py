"""How a call's shape stands to the shapes that its series was fitted on."""

from typing import Any

from met.cost.borrowing import Source
from met.cost.kernel_call import KernelCall
from met.cost.kernel_tables import Table
from met.cost.physics import most

INSIDE = 0
EDGE = 1  # a shape family past the fitted ones, or a size where the kernel changes its method
UNSEEN = 2  # the same, where so few families were timed that they say little of any other
EXTRAPOLATED = 3

FAR = 5  # a size this many times outside the fitted range is extrapolated
_FEW_FAMILIES = 4
# Collectives change algorithm somewhere in here, so neighbouring sizes say less of each other.
_SWITCH_FROM_BYTES, _SWITCH_TO_BYTES = 1 << 18, 1 << 26
_SMALL_SIZE = 256  # below a width this small, there is only the launch floor


class Range:
    """A source's fitted sizes. Its methods take a call of numbers, or one of arrays."""

    def __init__(self, table: Table, source: Source) -> None:
        self._few = source.families < _FEW_FAMILIES
        self._family = []
        self._limits = []
        for name, low, high in zip(table.sizes, source.low, source.high, strict=True):
            matters = low > _SMALL_SIZE or name in table.growing
            if name != "window":  # 0 means no window, so it has no order
                self._limits.append((name, low * matters, max(high, 1)))
                if name in table.family:
                    self._family.append((name, low * (matters or self._few), high))

    def reach(self, call: KernelCall) -> Any:
        far = past = False
        for name, low, high in self._limits:
            size = getattr(call, name)
            far = far | (size > high * FAR) | (size * FAR < low)
        for name, low, high in self._family:
            size = getattr(call, name)
            past = past | (size > high) | (size < low)
        message_bytes = call.message_bytes
        past = past | (message_bytes >= _SWITCH_FROM_BYTES) & (message_bytes <= _SWITCH_TO_BYTES)
        return far * EXTRAPOLATED + (1 - far) * past * (UNSEEN if self._few else EDGE)

    def distance(self, call: KernelCall, ignored: tuple[str, ...] = ()) -> Any:
        """How many times further out than the range a size goes; 1 within it."""
        times = 1.0
        for name, low, high in self._limits:
            if name not in ignored:
                size = getattr(call, name)
                times = most(times, most(size / high, low / size))
        return times
