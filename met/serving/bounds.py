"""How far an estimate is from the calibrated runs, and the end-to-end margin that bounds it."""

from msgspec import Struct

from met.cost.conformal import Bound, conformal_bound
from met.cost.fixed import ONE
from met.cost.kernel_call import Basis
from met.cost.kernel_pricer import KernelPricer
from met.formats import ceil_div
from met.planner.deployment import Deployment
from met.serving.calibration import Pool, Quantity, ServingCalibration, team_key

# Assumed, as no run lies there: the widening for a class with no runs, and for extrapolating.
WIDENING = ONE * 5 // 4


class Standing(Struct, frozen=True):
    """Where a deployment stands among the calibrated runs."""

    has_runs: bool  # of this engine on this device
    has_team_runs: bool
    class_has_runs: bool
    outside: tuple[str, ...]  # what no run had, in words


def standing_of(
    deployment: Deployment, pricer: KernelPricer, calibration: ServingCalibration
) -> Standing:
    registry, device, coverage = pricer.library.registry, deployment.device, calibration.coverage
    layout, own = deployment.circuit.layout, deployment.catalog.device_class
    timed = {name for name, _ in coverage.setups}
    classes = [registry.class_of(registry.devices[it]) for it in timed if it in registry.devices]
    class_has_runs = any(each.id == own.id for each in classes)
    newer = any(
        each.capability and own.capability and each.capability <= own.capability for each in classes
    )
    outside = {
        f"a device of class {own.id}": not (class_has_runs or newer),
        f"{layout.pp} pipeline stages": layout.pp > coverage.stages,
        "more than one node": ceil_div(layout.gpus, device.gpus_per_node) > coverage.nodes,
        "offloaded weights": bool(deployment.settings.offload_gib),
        "decoding without graphs": deployment.settings.enforce_eager,
    }
    return Standing(
        (device.id, pricer.engine) in coverage.setups,
        team_key(pricer.engine, device.id) in calibration.engines,
        class_has_runs,
        tuple([words for words, holds in outside.items() if holds]),
    )


def margin(
    calibration: ServingCalibration,
    quantity: Quantity,
    standing: Standing,
    basis: Basis,
    alpha: float,
    pricer: KernelPricer,
) -> Bound:
    """The 16.16 factor from an estimate to its upper bound, and the level that it reaches."""
    residuals = calibration.residuals[quantity]
    pools: tuple[Pool, ...] = ("model",) if standing.has_runs else ("model", "device")
    bounds = [conformal_bound(residuals[pool], alpha, pricer.dispatcher) for pool in pools]
    if standing.has_team_runs and "team" in residuals:
        team = conformal_bound(residuals["team"], alpha, pricer.dispatcher)
        # Too few residuals of a team's may widen our bound, but not replace it.
        enough = team.level >= bounds[0].level
        bounds = [team] if enough else [*bounds, Bound(team.residual, bounds[0].level)]
    factor = max(ONE, *(each.residual for each in bounds))
    for widened in (not standing.class_has_runs, basis in ("extrapolated", "roofline")):
        factor = factor * WIDENING // ONE if widened else factor
    return Bound(factor, min(each.level for each in bounds))


def no_run_had(outside: tuple[str, ...]) -> str:
    return f"no calibrated serving run had {', or '.join(outside)}"
