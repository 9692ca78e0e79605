"""A step's priced kernels, summed by kind, and their time on a running server.

`durations` takes numbers or, for the fit, arrays of them.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from met.circuit import ops
from met.cost.kernel_call import Basis
from met.cost.plan_pricing import PricedSite, weakest_basis
from met.planner.plan import Site
from met.serving.calibration import ServingFit

READS_CACHE = (ops.Attend, ops.AttendLatent, ops.AttendCompressed, ops.Index)
KEEPS_STATE = (ops.DeltaRule, ops.Scan, ops.Conv)
# Without a graph, an op costs the host as much as this many plain kernels; so does a step itself.
_HOST_CALLS: dict[type, int] = {
    ops.Add: 0,
    ops.Moe: 21,
    ops.AttendLatent: 26,
    ops.AttendCompressed: 26,
    ops.DeltaRule: 51,
    ops.Scan: 51,
}
STEP_HOST_CALLS = 500


class StepCost(NamedTuple):
    """Every field adds up over sites, so steps can be summed and interpolated."""

    linear_ns: float = 0.0  # each kind's kernels, as the timing tables price them
    static_ns: float = 0.0
    experts_ns: float = 0.0
    attention_ns: float = 0.0
    other_ns: float = 0.0
    communication_ns: float = 0.0
    linear_floor_ns: float = 0.0  # and their rooflines
    static_floor_ns: float = 0.0
    experts_floor_ns: float = 0.0
    attention_floor_ns: float = 0.0
    other_floor_ns: float = 0.0
    communication_floor_ns: float = 0.0
    measured_ns: float = 0.0  # the kernels' time again, by its basis
    borrowed_ns: float = 0.0
    extrapolated_ns: float = 0.0
    roofline_ns: float = 0.0
    kernels: float = 0.0
    host_calls: float = 0.0
    missing: float = 0.0  # sites with no kernel

    @property
    def basis(self) -> Basis:
        return weakest_basis(
            self.measured_ns, self.borrowed_ns, self.extrapolated_ns, self.roofline_ns
        )


_LINEAR, _STATIC, _EXPERTS, _ATTENTION, _OTHER, _COMMUNICATION = range(6)
_FLOOR, _KERNELS, _CALLS, _MISSING = map(
    StepCost._fields.index, ("linear_floor_ns", "kernels", "host_calls", "missing")
)
_BY_BASIS = {name.removesuffix("_ns"): index for index, name in enumerate(StepCost._fields)}


def work_of(sites: Iterable[tuple[int, PricedSite]]) -> StepCost:
    """Of sites, each with the number of times that it runs."""
    sums = [0] * len(StepCost._fields)
    for count, each in sites:
        kind, calls = _kind_of(each.site), _HOST_CALLS.get(type(each.site.node.op), 1)
        sums[kind] += count * each.estimate_ns
        sums[_FLOOR + kind] += count * each.ceiling.time_ns
        sums[_BY_BASIS[each.basis]] += count * each.estimate_ns
        sums[_KERNELS] += count * (calls > 0)
        sums[_CALLS] += count * calls
        sums[_MISSING] += each.site.choice.kernel is None
    return StepCost._make(sums)


def durations(work: StepCost, engine: ServingFit, eager: Any) -> tuple[Any, Any, Any, Any, Any]:
    """The time of linear layers, experts, attention, the other kernels and communication."""
    return (
        _scaled(engine.linear, work.linear_ns, work.linear_floor_ns)
        + _scaled(engine.static, work.static_ns, work.static_floor_ns),
        _scaled(engine.experts, work.experts_ns, work.experts_floor_ns),
        _scaled(engine.attention, work.attention_ns, work.attention_floor_ns),
        _scaled(engine.other, work.other_ns, work.other_floor_ns)
        + 1e3 * engine.gap_us * (1 + eager) * work.kernels,  # a graph is taken to halve the gaps
        _scaled(engine.communication, work.communication_ns, work.communication_floor_ns),
    )


def _scaled(factor: Any, time_ns: Any, floor_ns: Any) -> Any:
    """A factor below 1 moves a time toward its roofline, and never past it."""
    return factor * time_ns + (factor < 1) * (1 - factor) * floor_ns


def _kind_of(site: Site) -> int:
    op, scheme = site.node.op, site.node.scheme
    if isinstance(op, ops.Linear):
        rounds = site.choice.activation_format.startswith(("fp8/tensor", "nvfp4"))
        fixed_scale = scheme and (scheme.static or scheme.activation.startswith("nvfp4"))
        return _STATIC if rounds and fixed_scale else _LINEAR
    if isinstance(op, ops.Moe):
        return _EXPERTS
    if isinstance(op, ops.Collective):
        return _COMMUNICATION
    return _ATTENTION if isinstance(op, READS_CACHE + KEEPS_STATE) else _OTHER
