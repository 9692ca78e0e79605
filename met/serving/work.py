"""A step's priced kernels, summed by kind, and their time on a running server.

`durations` takes numbers or, for the fit, arrays of them.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from met.circuit import ops
from met.cost.kernel_call import Basis
from met.cost.plan_pricing import PricedSite, weakest_basis
from met.serving.calibration import Coefficients

KINDS = ("linear", "experts", "attention", "other", "communication")
READS_CACHE = (ops.Attend, ops.AttendLatent, ops.AttendCompressed, ops.Index)
KEEPS_STATE = (ops.DeltaRule, ops.Scan, ops.Conv)


class Work(NamedTuple):
    """Every field adds up over sites, so steps can be summed and interpolated."""

    linear_floor_ns: float = 0.0  # each kind's roofline
    experts_floor_ns: float = 0.0
    attention_floor_ns: float = 0.0
    other_floor_ns: float = 0.0
    communication_floor_ns: float = 0.0
    linear_ns: float = 0.0  # and what its kernels take beyond that
    experts_ns: float = 0.0
    attention_ns: float = 0.0
    other_ns: float = 0.0
    communication_ns: float = 0.0
    measured_ns: float = 0.0  # the kernels' time again, by its basis
    borrowed_ns: float = 0.0
    extrapolated_ns: float = 0.0
    roofline_ns: float = 0.0
    launches: float = 0.0
    missing: float = 0.0  # sites with no kernel

    @property
    def basis(self) -> Basis:
        return weakest_basis(
            self.measured_ns, self.borrowed_ns, self.extrapolated_ns, self.roofline_ns
        )


_FIELDS = {name: index for index, name in enumerate(Work._fields)}


def kind_of(op: ops.Op) -> str:
    if isinstance(op, ops.Linear):
        return "linear"
    if isinstance(op, ops.Moe):
        return "experts"
    if isinstance(op, ops.Collective):
        return "communication"
    return "attention" if isinstance(op, READS_CACHE + KEEPS_STATE) else "other"


def work_of(sites: Iterable[tuple[int, PricedSite]]) -> Work:
    """Of sites, each with the number of times that it runs."""
    sums = [0] * len(_FIELDS)
    for count, each in sites:
        kind = KINDS.index(kind_of(each.site.node.op))
        sums[kind] += count * each.ceiling.time_ns
        sums[len(KINDS) + kind] += count * (each.estimate_ns - each.ceiling.time_ns)
        sums[_FIELDS[f"{each.basis}_ns"]] += count * each.estimate_ns
        sums[_FIELDS["launches"]] += count * launches_of(each)
        sums[_FIELDS["missing"]] += each.site.choice.kernel is None
    return Work(*sums)


def launches_of(priced: PricedSite) -> int:
    return 0 if isinstance(priced.site.node.op, ops.Add) else 1  # fused into the norm after it


def durations(work: Work, engine: Coefficients) -> tuple[Any, ...]:
    """The time of each of `KINDS`. Only the part beyond the roofline is scaled."""
    return (
        work.linear_floor_ns + engine.linear * work.linear_ns,
        work.experts_floor_ns + engine.experts * work.experts_ns,
        work.attention_floor_ns + engine.attention * work.attention_ns,
        work.other_floor_ns + engine.other * work.other_ns,
        work.communication_floor_ns + engine.communication * work.communication_ns,
    )
