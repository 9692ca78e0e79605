"""The kinds of kernel table: their columns, their shape families and the curves fitted to them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli
from msgspec import Struct

from met.cost import physics
from met.cost.kernel_call import ROUTINGS, KernelCall, TableName


class CurveAxis(Struct, frozen=True):
    """A quantity that curves follow from 2**low to 2**high; they are flat beyond."""

    name: str
    low: int
    high: int
    stiffness: float = 1.0  # This is higher where only a few shape families tell curves apart.


class Curve(Struct, frozen=True):
    axis: int
    term: int | None  # The curve multiplies this term, or with None the sum of the terms.
    octaves: float  # The knots are this far apart.
    knots: int  # Each lane has this many.
    lanes: int  # There is one, or one for each MoE routing.
    start: int  # The first knot has this index in a series' coefficients.


class KernelTable(Struct, frozen=True):
    name: TableName
    keys: tuple[str, ...]  # With the device, the engine and the kernel, these name a series.
    switches: tuple[str, ...]  # These other columns hold words.
    sizes: tuple[str, ...]  # These columns hold counts.
    family: tuple[str, ...]  # Rows that share these are left out of a fit together.
    kin: tuple[str, ...]  # So are families that share these, as one maker's models do.
    growing: tuple[str, ...]  # These sizes grow with a step's rows or context.
    work: Callable[[KernelCall, physics.Rates], physics.TermsAndAxes]
    terms: tuple[str, ...]
    axes: tuple[CurveAxis, ...]
    curves: tuple[Curve, ...]
    streamed: int | None  # A real model reads this term's bytes cold from memory.
    smoothing: float

    @property
    def columns(self) -> tuple[str, ...]:
        return self.keys + self.switches + self.sizes

    @property
    def coefficients(self) -> int:
        """A weight for each term, then the knots of each curve."""
        return len(self.terms) + sum(curve.knots * curve.lanes for curve in self.curves)


def _table(name: Any, entry: dict[str, Any]) -> KernelTable:
    axes = [CurveAxis(axis, *limits) for axis, limits in entry["axes"].items()]
    names, terms = list(entry["axes"]), list(entry["terms"])
    curves: list[Curve] = []
    start = len(terms)
    for term, written in [(None, entry["overall"]), *enumerate(entry["terms"].values())]:
        for word in written.split():
            axis_name, _, spacing = word.rstrip("*").partition(":")
            axis, octaves = names.index(axis_name), float(spacing)
            knots = int(-((axes[axis].low - axes[axis].high) // octaves)) + 1
            lanes = len(ROUTINGS) if word.endswith("*") else 1
            curves.append(Curve(axis, term, octaves, knots, lanes, start))
            start += knots * lanes
    return KernelTable(
        name=name,
        **{key: tuple(entry.get(key, ())) for key in _COLUMN_LISTS},
        work=getattr(physics, entry["work"]),
        terms=tuple(terms),
        axes=tuple(axes),
        curves=tuple(curves),
        streamed=terms.index(entry["streamed"]) if "streamed" in entry else None,
        smoothing=entry.get("smoothing", 1.0),
    )


_COLUMN_LISTS = ("keys", "switches", "sizes", "family", "kin", "growing")
_ENTRIES = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
TABLES = {name: _table(name, entry) for name, entry in _ENTRIES.items()}
# Terms, by name, that the device's bandwidth or its peak sets; the rest are latencies.
MEMORY_TERMS = (
    "weights",
    "inputs",
    "outputs",
    "queries",
    "cache",
    "activations",
    "scatter",
    "state",
)
COMPUTE_TERMS = ("compute", "waves", "diagonal", "projections", "longest_tile")
COMMUNICATION = ("all_reduce", "collectives")
