"""When a deployment does not fit, the nearest ones that do."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from met.circuit.build import has_experts
from met.circuit.layout import LayoutRefused
from met.planner.deployment import Circuits, Deployment, deploy
from met.planner.overhead import OverheadFit

_GPU_COUNTS = (2, 4, 8, 16, 32, 64, 128)


def remedies(deployment: Deployment, overhead: OverheadFit, circuits: Circuits) -> list[str]:
    """Flags that make it fit, each one checked by planning with it."""
    if deployment.memory.fits:
        return []
    found = []
    if longest := deployment.memory.longest_tokens:
        found.append(f"--max-model-len {longest}")
    if deployment.circuit.kv_format != "fp8" and _works(
        deployment, overhead, circuits, kv_dtype="fp8"
    ):
        found.append("--kv-dtype fp8")
    if larger := next(larger_deployments(deployment, overhead, circuits), None):
        found.append(larger.circuit.layout.flags)
    return found


def larger_deployments(
    deployment: Deployment, overhead: OverheadFit, circuits: Circuits
) -> Iterator[Deployment]:
    """Layouts on more GPUs that fit, fewest GPUs first, and tensor parallelism before stages."""
    circuit, settings = deployment.circuit, deployment.settings
    spreads = dict.fromkeys((settings.expert_parallel, has_experts(circuit.model)))
    for gpus in _GPU_COUNTS:
        if gpus <= settings.tp * settings.pp:
            continue
        for tp in (size for size in (8, 4, 2, 1) if size <= gpus):
            for spread in spreads:
                changes = {"tp": tp, "pp": gpus // tp, "expert_parallel": spread and tp > 1}
                if other := _works(deployment, overhead, circuits, **changes):
                    yield other


def _works(
    deployment: Deployment, overhead: OverheadFit, circuits: Circuits, **changes: Any
) -> Deployment | None:
    settings = replace(deployment.settings, **changes)
    model, device = deployment.circuit.model, deployment.device
    if not circuits.might_fit(model, device, settings):
        return None
    try:
        other = deploy(model, device, deployment.catalog, settings, overhead, circuits)
    except LayoutRefused:
        return None
    return other if other.memory.fits and (other.runs or not deployment.runs) else None
