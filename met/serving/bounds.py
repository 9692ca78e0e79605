"""How far an estimate is from the calibrated runs, and the end-to-end margin that bounds it.

A plan's step and a server's request are judged by the one rule here.
"""

from functools import cache

from met.cost.conformal import Bound, conformal_bound
from met.cost.fixed import ONE
from met.cost.kernel_call import BASES, Basis
from met.cost.kernel_pricer import KernelPricer
from met.findings import Finding
from met.formats import ceil_div
from met.planner.deployment import Deployment
from met.serving.calibration import LeftOut, Quantity, ServingCalibration, team_key

# A bound widens by this 16.16 factor for a device unlike the runs', and again for a guess.
# It is assumed, as no run lies there.
WIDENING = ONE * 5 // 4
GUESSES: tuple[Basis, ...] = ("roofline", "extrapolated")
_EXTRAPOLATED = "The time is extrapolated, with a wider bound"


class ErrorBounds:
    """Error margins for a deployment, wider where no calibration run resembles it."""

    def __init__(
        self, deployment: Deployment, pricer: KernelPricer, calibration: ServingCalibration
    ) -> None:
        self._calibration = calibration
        device, layout = deployment.device, deployment.circuit.layout
        coverage = calibration.coverage
        registry, own = pricer.library.registry, deployment.catalog.device_class
        served = {name for name, _ in coverage.setups}
        classes = [registry.class_of(gpu) for gpu in registry.devices.values() if gpu.id in served]
        class_has_runs = any(each.id == own.id for each in classes)
        newer = any(
            other.capability and own.capability and other.capability <= own.capability
            for other in classes
        )
        self._has_runs = (device.card, pricer.engine) in coverage.setups
        self._has_team_runs = team_key(pricer.engine, device.card) in calibration.engines
        # A device that was left out of the runs kept its kernel timings, and a class with runs.
        self._familiar = device.card in served or (class_has_runs and pricer.device_is_timed)
        self._device_findings = _device_findings(
            device.card, pricer.device_is_timed, self._familiar
        )
        outside = {
            f"a device of class {own.id}": not (class_has_runs or newer),
            f"{layout.pp} pipeline stages": layout.pp > coverage.stages,
            "more than one node": ceil_div(layout.gpus, device.gpus_per_node) > coverage.nodes,
            "offloaded weights": bool(deployment.settings.offload_gib),
            "decoding without graphs": deployment.settings.enforce_eager,
        }
        self._outside = tuple(words for words, holds in outside.items() if holds)
        self.margin = cache(self._margin)

    def outside(self, tokens: int, *, prefix: bool, drafts: bool) -> tuple[str, ...]:
        """What no run had, in words. `tokens` is the longer of the prompt and the reply."""
        longest, outside = self._calibration.coverage.input_tokens, self._outside
        if tokens > longest:
            outside += (f"a prompt or reply of over {longest:,} tokens",)
        if prefix:
            outside += ("a cached prefix",)
        if drafts:
            outside += ("speculative decoding",)
        return outside

    def evidence(
        self, outside: tuple[str, ...], *kernels: Basis
    ) -> tuple[Basis, tuple[Finding, ...]]:
        """The kernels' basis, unless no run was like this one. Every widening has a finding."""
        bases: tuple[Basis, ...] = (*kernels, "extrapolated") if outside else kernels
        basis = max(bases, key=BASES.index)
        if basis not in GUESSES:
            return basis, self._device_findings
        if basis == "roofline":
            code = "time_is_roofline"
            text = "The main kernels have no timings, so this is a roofline with a wider bound."
        elif outside:
            code = "outside_calibrated_runs"
            text = f"{_EXTRAPOLATED}: no calibrated serving run had {', or '.join(outside)}."
        else:
            code = "shapes_extrapolated"
            text = f"{_EXTRAPOLATED}: some kernels' shapes are far from any that were timed."
        return basis, (Finding(code, "assumed", text), *self._device_findings)

    def _margin(self, quantity: Quantity, basis: Basis, alpha: float) -> Bound:
        """The 16.16 factor from an estimate to its upper bound, and the level that it reaches."""
        bounds = self._left_out(quantity, alpha)
        factor = max(ONE, *(bound.residual for bound in bounds))
        for widened in (not self._familiar, basis in GUESSES):
            factor = factor * WIDENING // ONE if widened else factor
        return Bound(factor, min(bound.level for bound in bounds))

    def _left_out(self, quantity: Quantity, alpha: float) -> list[Bound]:
        residuals = self._calibration.residuals[quantity]
        pools: tuple[LeftOut, ...] = ("model",) if self._has_runs else ("model", "device")
        ours = [conformal_bound(residuals[pool], alpha) for pool in pools]
        if not (self._has_team_runs and "team" in residuals):
            return ours
        team = conformal_bound(residuals["team"], alpha)
        # Too few residuals of a team's may widen our bound, but not replace it.
        if team.level < ours[0].level:
            return [*ours, Bound(team.residual, ours[0].level)]
        return [team]


def _device_findings(device: str, timed: bool, familiar: bool) -> tuple[Finding, ...]:
    if familiar:
        return ()
    if timed:
        text = f"No serving run was on {device} or its class, so the bound is wider."
        return (Finding("device_has_no_runs", "assumed", text),)
    text = (
        f"Nothing was timed on {device}: its kernels' times are borrowed from other devices, "
        "and the bound is wider."
    )
    return (Finding("device_not_timed", "assumed", text),)
