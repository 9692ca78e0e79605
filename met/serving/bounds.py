"""How far an estimate is from the calibrated runs, and the end-to-end margin that bounds it.

A plan's step and a server's request are judged by the one rule here.
"""

from collections.abc import Mapping
from functools import cache
from math import frexp
from typing import Literal

from met.cost.conformal import Bound, conformal_bound
from met.cost.fixed import OCTAVE, ONE, exp2, log2
from met.cost.kernel_call import BASES, Basis
from met.cost.kernel_model import STORED_OCTAVE
from met.cost.kernel_pricer import KernelPricer
from met.findings import Finding
from met.formats import ceil_div
from met.planner.deployment import Deployment
from met.serving.calibration import Quantity, ServingCalibration
from met.serving.platforms import later_eras, platform_of

# The kinds of load, whose errors differ: `paced` is at a rate, and `queued` overloads the server.
Regime = Literal["closed", "paced", "burst", "queued", "pools"]
GUESSES: tuple[Basis, ...] = ("roofline", "extrapolated")
OURS = "model"  # Our pool of residuals comes from fits that left each model out.
_OLD_ERAS = 3  # A release is old once this many eras have begun after it.
_MOST_OCTAVES = 10  # No bound is more than a thousand times its estimate.
_EXTRAPOLATED = "The time is extrapolated, with a wider bound"


class ErrorBounds:
    """Error margins for a deployment, wider where no calibration run resembles it."""

    def __init__(
        self, deployment: Deployment, pricer: KernelPricer, calibration: ServingCalibration
    ) -> None:
        self._calibration = calibration
        self._engine = "@".join([pricer.engine, *deployment.settings.engine.split("@")[1:]])
        device, layout = deployment.device, deployment.circuit.layout
        registry, coverage = pricer.library.registry, calibration.coverage
        devices = registry.devices
        served = {name for name, _ in coverage.setups}
        classes = {devices[name].class_id for name in served & devices.keys()}
        vendor = deployment.catalog.device_class.vendor
        ported = any(
            engine == pricer.engine
            and name in devices
            and registry.class_of(devices[name]).vendor == vendor
            for name, engine in coverage.setups
        )
        platform = platform_of(deployment)
        self._recipe = "recipe" in platform.groups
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
            f"{pricer.engine} on this vendor's GPUs": not ported,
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

    def _margin(
        self, quantity: Quantity, basis: Basis, alpha: float, regime: Regime = "closed"
    ) -> Bound:
        """The 16.16 factor from an estimate to its upper bound, and the level that it reaches."""
        calibration, traits = (
            self._calibration,
            traits_of(basis, regime, self._engine, self._recipe),
        )
        residuals = calibration.residuals[quantity]
        bounds = [
            widened(conformal_bound(residuals[OURS], alpha), calibration.spreads[quantity], traits)
        ]
        level = bounds[0].level
        if self._team_pool in residuals:
            team = conformal_bound(residuals[self._team_pool], alpha)
            # Too few residuals of a team's may widen our bound, but not replace it.
            bounds, level = ([*bounds, team], level) if team.level < level else ([team], team.level)
        return Bound(max(ONE, *(bound.residual for bound in bounds)), level)


def traits_of(basis: Basis, regime: Regime, engine: str, recipe: bool) -> tuple[str, ...]:
    """What makes an error larger or smaller. A weaker basis has the stronger ones' traits too."""
    held = {"old release": len(later_eras(engine)) >= _OLD_ERAS, "recipe": recipe}
    # How steady an engine is on familiar ground says nothing of a guess.
    held[f"engine {engine.partition('@')[0]}"] = basis not in GUESSES
    return (*BASES[1 : BASES.index(basis) + 1], regime, *(name for name in held if held[name]))


def widened(bound: Bound, spreads: Mapping[str, int], traits: tuple[str, ...]) -> Bound:
    """The bound's factor, to the power of the traits' spreads multiplied together."""
    power = exp2(sum(spreads.get(name, 0) for name in traits) * (OCTAVE // STORED_OCTAVE)) / ONE
    steps = int(OCTAVE * power * log2(*frexp(bound.residual / ONE)))
    return Bound(exp2(min(max(steps, 0), _MOST_OCTAVES * OCTAVE)), bound.level)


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
