"""The calibration of a tree, loaded as it is needed, and the margin that bounds each estimate."""

from collections.abc import Callable

from met.cost.borrowing import Source, Want, sources_for
from met.cost.calibration import Overlaid, Pool, load_table
from met.cost.conformal import Bound, check_alpha, conformal_bound
from met.cost.dispatch import Dispatcher
from met.cost.fixed import ONE
from met.cost.kernel_reach import EDGE, EXTRAPOLATED, UNSEEN
from met.cost.kernel_tables import Table
from met.hardware.registry import Registry
from met.tree import Tree

_FAR_WIDENING = ONE * 5 // 4


class KernelLibrary:
    """Share one between pricers, and each file is read once."""

    def __init__(self, load: Callable[[str], Overlaid], registry: Registry) -> None:
        self._load, self.registry = load, registry
        self._tables: dict[str, Overlaid] = {}
        self._bounds: dict[tuple[str, Pool, bool, float], Bound | None] = {}

    @classmethod
    def of_tree(cls, tree: Tree, registry: Registry) -> "KernelLibrary":
        return cls(lambda table: load_table(tree, table), registry)

    def table(self, name: str) -> Overlaid:
        if name not in self._tables:
            self._tables[name] = self._load(name)
        return self._tables[name]

    def sources(self, table: Table, want: Want) -> list[Source]:
        return sources_for(table, self.table(table.name).series, want, self.registry)

    def margin(
        self, table: str, source: Source, reach: int, alpha: float, dispatcher: Dispatcher
    ) -> Bound:
        """The 16.16 factor from an estimate to its upper bound, and the level that it reaches."""
        # A borrowed estimate is never bounded more tightly than a measured one.
        pools: list[Pool] = ["family", *source.pools]
        if reach >= EDGE:
            pools.append("edge")
        if reach >= UNSEEN or (source.team and not self.table(table).team_residuals):
            pools.append("kernel")
        bound = self.widest(table, pools, source.team, alpha, dispatcher)
        if reach == EXTRAPOLATED:
            return Bound(bound.residual * _FAR_WIDENING // ONE, bound.level)
        return bound

    def widest(
        self, table: str, pools: list[Pool], team: bool, alpha: float, dispatcher: Dispatcher
    ) -> Bound:
        check_alpha(alpha)
        bounds = [self._bound(table, pool, team, alpha, dispatcher) for pool in pools]
        found = [each for each in bounds if each is not None] or [Bound(ONE, 0.0)]
        return Bound(
            max(ONE, *(each.residual for each in found)), min(each.level for each in found)
        )

    def _bound(
        self, table: str, pool: Pool, team: bool, alpha: float, dispatcher: Dispatcher
    ) -> Bound | None:
        if (key := (table, pool, team, alpha)) not in self._bounds:
            loaded = self.table(table)
            residuals = (team and loaded.team_residuals.get(pool)) or loaded.residuals.get(pool)
            self._bounds[key] = conformal_bound(residuals, alpha, dispatcher) if residuals else None
        return self._bounds[key]
