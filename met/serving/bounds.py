"""How far an estimate is from the calibrated runs, and the end-to-end margin that bounds it.

A plan's step and a server's request are judged by the one rule here.
"""

from functools import cache
from typing import Literal

from met.cost.conformal import Bound, conformal_bound
from met.cost.fixed import ONE
from met.cost.kernel_call import BASES, Basis
from met.cost.kernel_pricer import KernelPricer
from met.findings import Finding
from met.formats import ceil_div
from met.planner.deployment import Deployment
from met.serving.calibration import Quantity, ServingCalibration
from met.serving.platforms import platform_of

# Where requests queue or pass between pools, the error is unlike that of a steady server.
Regime = Literal["closed", "paced", "burst", "queued", "pools"]
GUESSES: tuple[Basis, ...] = ("roofline", "extrapolated")
_EXTRAPOLATED = "The time is extrapolated, with a wider bound"


class ErrorBounds:
    """Error margins for a deployment, wider where no calibration run resembles it."""

    def __init__(
        self, deployment: Deployment, pricer: KernelPricer, calibration: ServingCalibration
    ) -> None:
        self._calibration = calibration
        device, layout = deployment.device, deployment.circuit.layout
        coverage, devices = calibration.coverage, pricer.library.registry.devices
        served = {name for name, _ in coverage.setups}
        classes = {devices[name].class_id for name in served & devices.keys()}
        platform = platform_of(deployment)
        owner = calibration.owner(platform)
        self._team_pool = owner and ("own" if owner == platform.owners[0] else "team")
        # A team's runs of other models have moved this one, by an amount that nobody measured.
        moved = self._team_pool == "team" and "own" in calibration.residuals["tpot"]
        has_runs = (device.card, pricer.engine) in coverage.setups and not moved
        self._runs_basis: Basis = "measured" if has_runs else "borrowed"
        self._device_findings = _device_findings(
            device.id, pricer.device_is_timed, device.card in served
        )
        outside = {
            f"a device of class {device.class_id}": device.class_id not in classes,
            f"{layout.pp} pipeline stages": layout.pp > 1,
            "so many nodes": ceil_div(layout.gpus, device.gpus_per_node) > coverage.nodes,
            "offloaded weights": bool(deployment.settings.offload_gib),
            "decoding without graphs": deployment.settings.enforce_eager,
        }
        self._outside = tuple(words for words, holds in outside.items() if holds)
        self.margin = cache(self._margin)

    def outside(self, tokens: int, *, drafts: bool) -> tuple[str, ...]:
        """What few runs had, in words. `tokens` is the longer of the prompt and the reply."""
        longest, outside = self._calibration.coverage.input_tokens, self._outside
        if tokens > longest:
            outside += (f"a prompt or reply of over {longest:,} tokens",)
        if drafts:
            outside += ("speculative decoding",)
        return outside

    def evidence(
        self, outside: tuple[str, ...], *kernels: Basis
    ) -> tuple[Basis, tuple[Finding, ...]]:
        """The kernels' basis, unless no run was like this one. Every widening has a finding."""
        bases: tuple[Basis, ...] = (*kernels, "extrapolated" if outside else self._runs_basis)
        basis = max(bases, key=BASES.index)
        if basis not in GUESSES:
            return basis, self._device_findings
        if basis == "roofline":
            code = "time_is_roofline"
            text = "The main kernels have no timings, so this is a roofline with a wider bound."
        elif outside:
            code = "outside_calibrated_runs"
            text = f"{_EXTRAPOLATED}: few runs, or none, had {', or '.join(outside)}."
        else:
            code = "shapes_extrapolated"
            text = f"{_EXTRAPOLATED}: some kernels' shapes are far from any that were timed."
        return basis, (Finding(code, "assumed", text), *self._device_findings)

    def widening(self, basis: Basis, alpha: float) -> float:
        """How many times wider the bounds on this basis can be than on the strongest."""
        return max(
            self.margin(name, basis, alpha).residual / self.margin(name, BASES[0], alpha).residual
            for name in ("tpot", "ttft")
        )

    def _margin(
        self, quantity: Quantity, basis: Basis, alpha: float, regime: Regime = "closed"
    ) -> Bound:
        """The 16.16 factor from an estimate to its upper bound, and the level that it reaches."""
        residuals = self._calibration.residuals[quantity]
        pools = pools_for(basis, regime)
        bounds = [conformal_bound(residuals[pool], alpha) for pool in pools if pool in residuals]
        level = min(bound.level for bound in bounds)
        if self._team_pool in residuals:
            team = conformal_bound(residuals[self._team_pool], alpha)
            # Too few residuals of a team's may widen our bound, but not replace it.
            bounds, level = ([*bounds, team], level) if team.level < level else ([team], team.level)
        return Bound(max(ONE, *(bound.residual for bound in bounds)), level)


def pools_for(basis: Basis, regime: Regime) -> tuple[str, ...]:
    """The widest of these pools gives the bound, so a weaker basis never has a tighter one."""
    return (*BASES[: BASES.index(basis) + 1], regime)


def _device_findings(device: str, timed: bool, familiar: bool) -> tuple[Finding, ...]:
    if familiar:
        return ()
    if timed:
        text = f"No serving run was on {device}, so the bound is wider."
        return (Finding("device_has_no_runs", "assumed", text),)
    text = (
        f"Nothing was timed on {device}: its kernels' times are borrowed from other devices, "
        "and the bound is wider."
    )
    return (Finding("device_not_timed", "assumed", text),)
