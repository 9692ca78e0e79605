"""The calibration of a tree, loaded as it is needed, and the margin that bounds each estimate."""

from collections.abc import Callable
from functools import cache
from typing import Any

from met.cost.borrowing import FittedCurves, SeriesQuery, sources_for
from met.cost.calibration import ResidualSet, TableCalibration, load_table
from met.cost.conformal import Bound, check_alpha, conformal_bound
from met.cost.fixed import ONE
from met.cost.kernel_call import KernelCall
from met.cost.kernel_tables import KernelTable
from met.cost.physics import most
from met.hardware.registry import Registry
from met.tree import Tree

# A call's reach says how its shape stands to the shapes that its series was fitted on.
INSIDE = 0
EDGE = 1  # Its shape family is past the fitted ones, or the kernel changes method near its size.
UNSEEN = 2  # It is at an edge, and so few families were timed that they say little of any other.
EXTRAPOLATED = 3

# These are all assumed.
_FAR = 5  # A size this many times outside the fitted range is extrapolated.
_FAR_WIDENING = ONE * 5 // 4  # Its bound is then wider by this 16.16 factor.
_FEW_FAMILIES = 4
_SMALL_SIZE = 256  # Below a width of this many elements, only the launch takes time.
# Collectives change algorithm somewhere in here, so neighbouring sizes say less of each other.
_SWITCH_FROM_BYTES, _SWITCH_TO_BYTES = 1 << 18, 1 << 26


class FittedRange:
    """A source's fitted sizes. Its methods take a call of numbers, or one of arrays."""

    def __init__(self, table: KernelTable, source: FittedCurves) -> None:
        self._few = source.families < _FEW_FAMILIES
        self._family = []
        self._limits = []
        for name, low, high in zip(table.sizes, source.low, source.high, strict=True):
            matters = low > _SMALL_SIZE or name in table.growing
            if name != "window":  # A window of 0 is no window, so windows have no order.
                self._limits.append((name, low if matters else 0, max(high, 1)))
                if name in table.family:
                    self._family.append((name, low if matters or self._few else 0, high))

    def reach(self, call: KernelCall) -> Any:
        far = past = False
        for name, low, high in self._limits:
            size = getattr(call, name)
            far = far | (size > high * _FAR) | (size * _FAR < low)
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


class KernelLibrary:
    """Share one between pricers, and each file is read once."""

    def __init__(self, load: Callable[[str], TableCalibration], registry: Registry) -> None:
        self.table, self.registry = cache(load), registry
        self._bound = cache(self._find_bound)

    @classmethod
    def of_tree(cls, tree: Tree, registry: Registry) -> "KernelLibrary":
        return cls(lambda table: load_table(tree, table), registry)

    def sources(self, table: KernelTable, query: SeriesQuery) -> list[FittedCurves]:
        return sources_for(table, self.table(table.name).series, query, self.registry)

    def margin(self, table: str, source: FittedCurves, reach: int, alpha: float) -> Bound:
        """The 16.16 factor from an estimate to its upper bound, and the level that it reaches."""
        # A borrowed estimate is never bounded more tightly than a measured one.
        pools: list[ResidualSet] = ["family", *source.pools]
        if reach >= EDGE:
            pools.append("edge")
        if reach >= UNSEEN or (source.team and not self.table(table).team_residuals):
            pools.append("kernel")
        bound = self.widest(table, pools, source.team, alpha)
        if reach == EXTRAPOLATED:
            return Bound(bound.residual * _FAR_WIDENING // ONE, bound.level)
        return bound

    def widest(self, table: str, pools: list[ResidualSet], team: bool, alpha: float) -> Bound:
        check_alpha(alpha)
        bounds = [self._bound(table, pool, team, alpha) for pool in pools]
        found = [each for each in bounds if each is not None] or [Bound(ONE, 0.0)]
        return Bound(
            max(ONE, *(each.residual for each in found)), min(each.level for each in found)
        )

    def _find_bound(self, table: str, pool: ResidualSet, team: bool, alpha: float) -> Bound | None:
        loaded = self.table(table)
        residuals = (team and loaded.team_residuals.get(pool)) or loaded.residuals.get(pool)
        return conformal_bound(residuals, alpha) if residuals else None
