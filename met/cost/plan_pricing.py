"""Price every site of a plan, and classify its gap."""

from typing import Literal

from msgspec import Struct

from met.circuit.step import Step
from met.cost.kernel_call import BASES, Basis, KernelCall
from met.cost.kernel_pricer import KernelPricer
from met.cost.plan_calls import Ceiling, calls_of, ceiling
from met.formats import Execution
from met.planner.plan import Plan, Site

Gap = Literal["measured", "unmeasured", "fallback", "missing"]
_BEST_FIRST: tuple[Execution, ...] = ("native", "exact_fp8_emulation", "weight_only", "none")


class PricedSite(Struct, frozen=True):
    """One layer's call."""

    site: Site
    ceiling: Ceiling
    calls: tuple[KernelCall, ...]
    timed_ns: int  # The timings give this, for routing that is skewed.
    basis: Basis

    @property
    def estimate_ns(self) -> int:
        return max(self.timed_ns, self.ceiling.time_ns)


class PricedPlan(Struct, frozen=True):
    plan: Plan
    graph: bool  # A captured graph replays the step.
    sites: tuple[PricedSite, ...]

    @property
    def basis(self) -> Basis:
        by_basis = dict.fromkeys(BASES, 0)
        for priced in self.sites:
            by_basis[priced.basis] += priced.site.block.count * priced.estimate_ns
        return weakest_basis(*by_basis.values())


def weakest_basis(
    measured_ns: float, borrowed_ns: float, extrapolated_ns: float, roofline_ns: float
) -> Basis:
    """The weakest basis that carries a fifth of the time, with those weaker still."""
    timed_ns = measured_ns + borrowed_ns + extrapolated_ns
    if not timed_ns:
        return "roofline"
    if 5 * extrapolated_ns >= timed_ns + roofline_ns:
        return "extrapolated"
    if 5 * (extrapolated_ns + borrowed_ns) >= timed_ns + roofline_ns:
        return "borrowed"
    return "measured" if timed_ns >= roofline_ns else "roofline"


def price_plan(plan: Plan, pricer: KernelPricer, *, graph: bool) -> PricedPlan:
    sites = (price_site(site, site.block.step(plan.step), pricer) for site in plan.sites)
    return PricedPlan(plan, graph, tuple(sites))


def price_site(site: Site, step: Step, pricer: KernelPricer) -> PricedSite:
    """The GPU's time alone: with no graph, the host's runs beside it."""
    least = ceiling(site, step, pricer.device)
    calls = calls_of(site, step, pricer.device, least) if site.choice.kernel else []
    prices = [pricer.price(call) for call in calls]
    timed_ns = sum([price.estimate_ns for price in prices])
    basis = prices[0].basis if prices else "roofline"
    return PricedSite(site, least, tuple(calls), timed_ns, basis)


def timed_host_ns(priced: PricedSite, pricer: KernelPricer) -> int:
    """What the timings show that a site costs the host, where the engine does not compile it."""
    return sum(map(pricer.host_ns, priced.calls))


def gap_of(priced: PricedSite, pricer: KernelPricer) -> Gap:
    site = priced.site
    if site.choice.kernel is None:
        return "missing"
    if _BEST_FIRST.index(site.choice.execution) > _BEST_FIRST.index(site.device_execution):
        return "fallback"
    timed = any(
        pricer.has_timings(call.table, call.labels, call.format) for call in priced.calls[:1]
    )
    return "measured" if timed else "unmeasured"
