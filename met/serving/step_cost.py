"""What a step costs: its kernels summed by kind, the host's calls, and the bytes that it moves.

The functions that take a `ServingFit` take numbers or, in the fit, arrays of them.
"""

from collections.abc import Iterable
from math import ceil
from typing import Any, NamedTuple

from met.circuit import ops
from met.circuit.graph import Block
from met.circuit.step import Step
from met.cost.kernel_call import Basis
from met.cost.plan_pricing import PricedSite, weakest_basis
from met.hardware.topology import Topology
from met.planner.deployment import Deployment
from met.planner.memory import Stage
from met.planner.plan import Site
from met.serving.calibration import ServingFit

_READS_CACHE = (ops.Attend, ops.AttendLatent, ops.AttendCompressed, ops.Index)
ATTENTION_OPS = (*_READS_CACHE, ops.DeltaRule, ops.Scan, ops.Conv)
# Without a graph, an op costs the host as much as launching this many plain kernels, and so does
# the step itself. These counts were fitted by hand to the serving runs.
_HOST_CALLS: dict[type, int] = {
    ops.Add: 0,
    ops.Moe: 21,
    ops.AttendLatent: 26,
    ops.AttendCompressed: 26,
    ops.DeltaRule: 51,
    ops.Scan: 51,
}
_STEP_HOST_CALLS = 500


class StepCost(NamedTuple):
    """Every field adds up over sites, so steps can be summed and interpolated."""

    # The time of each kind's kernels, as the timing tables price them.
    linear_ns: float = 0.0
    static_ns: float = 0.0  # These are the linear layers whose input has a fixed scale.
    experts_ns: float = 0.0
    attention_ns: float = 0.0
    other_ns: float = 0.0
    communication_ns: float = 0.0
    # The rooflines of the same kernels.
    linear_floor_ns: float = 0.0
    static_floor_ns: float = 0.0
    experts_floor_ns: float = 0.0
    attention_floor_ns: float = 0.0
    other_floor_ns: float = 0.0
    communication_floor_ns: float = 0.0
    # The kernels' time again, split by its basis.
    measured_ns: float = 0.0
    borrowed_ns: float = 0.0
    extrapolated_ns: float = 0.0
    roofline_ns: float = 0.0
    kernels: float = 0.0
    host_calls: float = 0.0
    missing: float = 0.0  # This counts the sites that have no kernel.

    @property
    def basis(self) -> Basis:
        return weakest_basis(
            self.measured_ns, self.borrowed_ns, self.extrapolated_ns, self.roofline_ns
        )


def cost_of(sites: Iterable[tuple[int, PricedSite]]) -> StepCost:
    """Sum some sites, each given with the number of times that it runs."""
    sums = dict.fromkeys(StepCost._fields, 0)
    for count, priced in sites:
        kind, calls = _kind_of(priced.site), _HOST_CALLS.get(type(priced.site.node.op), 1)
        sums[f"{kind}_ns"] += count * priced.estimate_ns
        sums[f"{kind}_floor_ns"] += count * priced.ceiling.time_ns
        sums[f"{priced.basis}_ns"] += count * priced.estimate_ns
        sums["kernels"] += count if calls else 0
        sums["host_calls"] += count * calls
        sums["missing"] += priced.site.choice.kernel is None
    return StepCost._make(sums.values())


def kind_times_ns(cost: StepCost, fit: ServingFit, eager: Any) -> tuple[Any, ...]:
    """The time of linear layers, experts, attention, the other kernels and communication."""
    gaps_ns = 1e3 * fit.gap_us * (1 + eager) * cost.kernels  # A graph is assumed to halve them.
    return (
        _scaled(fit.linear, cost.linear_ns, cost.linear_floor_ns)
        + _scaled(fit.static, cost.static_ns, cost.static_floor_ns),
        _scaled(fit.experts, cost.experts_ns, cost.experts_floor_ns),
        _scaled(fit.attention, cost.attention_ns, cost.attention_floor_ns),
        _scaled(fit.other, cost.other_ns, cost.other_floor_ns) + gaps_ns,
        _scaled(fit.communication, cost.communication_ns, cost.communication_floor_ns),
    )


def host_calls_ns(host_calls: Any, fit: ServingFit) -> Any:
    """The host's time to launch a step that no graph replays."""
    return 1e3 * fit.launch_us * (_STEP_HOST_CALLS + host_calls)


def sampling_ns(sequences: Any, fit: ServingFit) -> Any:
    """Sampling and scheduling that the GPU's work does not hide."""
    return 1e3 * (fit.step_us + fit.sequence_us * sequences)


def _scaled(factor: Any, time_ns: Any, floor_ns: Any) -> Any:
    """A factor below 1 moves a time toward its roofline, and never past it."""
    return factor * time_ns + (factor < 1) * (1 - factor) * floor_ns


def _kind_of(site: Site) -> str:
    op, scheme = site.node.op, site.node.scheme
    if isinstance(op, ops.Linear):
        rounds = site.choice.activation_format.startswith(("fp8/tensor", "nvfp4"))
        fixed_scale = scheme and (scheme.static or scheme.activation.startswith("nvfp4"))
        return "static" if rounds and fixed_scale else "linear"
    if isinstance(op, ops.Moe):
        return "experts"
    if isinstance(op, ops.Collective):
        return "communication"
    return "attention" if isinstance(op, ATTENTION_OPS) else "other"


def transfers_ns(deployment: Deployment, step: Step) -> tuple[int, int]:
    """The time of a whole step's sends between stages, and of its fetches of offloaded weights."""
    circuit, size_bytes = deployment.circuit, 0
    if deployment.settings.offload_gib:
        for blocks, stage in zip(circuit.stages(), deployment.memory.stages, strict=True):
            for block in blocks:
                size_bytes += block.count * fetched_bytes(block, blocks, stage, step)
    sends_ns = (circuit.layout.pp - 1) * send_ns(deployment, step.rows)
    return sends_ns, ceil(size_bytes / deployment.device.host_gb_per_s)


def send_ns(deployment: Deployment, rows: int) -> int:
    """One pipeline stage sends the next its hidden state and its residual, in 16 bits."""
    circuit = deployment.circuit
    size_bytes = rows * 2 * 2 * circuit.model.hidden
    return Topology(deployment.device).between(0, circuit.layout.gpus - 1).transfer_ns(size_bytes)


def fetched_bytes(block: Block, stage_blocks: tuple[Block, ...], stage: Stage, step: Step) -> int:
    """The offloaded weights that one run of a block reads. All layers offload a like share."""
    if block.part != "layers" or not stage.offloaded_bytes:
        return 0
    layer_bytes = sum(
        layer.count * weight.bytes
        for layer in stage_blocks
        if layer.part == "layers"
        for node in layer.nodes
        for weight in node.weights
    )
    touched_bytes = sum(node.touched_bytes(step) for node in block.nodes)
    return touched_bytes * min(stage.offloaded_bytes, layer_bytes) // layer_bytes
