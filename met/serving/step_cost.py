"""What a step costs: its kernels summed by kind, the host's calls, and the bytes that it moves.

The functions that take a `ServingFit` take numbers or, in the fit, arrays of them.
"""

from collections.abc import Iterable, Sequence
from math import ceil
from typing import Any

from met.circuit import ops
from met.circuit.graph import Block
from met.circuit.step import Step
from met.cost.kernel_call import BASES, Basis
from met.cost.plan_pricing import PricedSite, weakest_basis
from met.cost.table_formats import FORMATS
from met.hardware.topology import Topology
from met.planner.deployment import Deployment
from met.planner.memory import Stage
from met.serving.calibration import ServingFit

_READS_CACHE = (ops.Attend, ops.AttendLatent, ops.AttendCompressed, ops.Index)
ATTENTION_OPS = (*_READS_CACHE, ops.DeltaRule, ops.Scan, ops.Conv)
# Without a graph, each of these costs the host far more than a plain kernel does.
_SLOW_TO_LAUNCH = (ops.AttendLatent, ops.AttendCompressed, ops.Index, ops.DeltaRule, ops.Scan)
# The factors of `ServingFit` that make up linear layers, experts, attention, the other kernels
# and communication.
_KINDS = (
    ("linear", "linear_compute", "static", "static_compute", "unpacked", "unpacked_compute"),
    ("experts", "experts_crowded", "experts_compute"),
    ("attention", "attention_compute", "recurrent", "sparse"),
    ("other", "other_bytes"),
    ("communication", "communication_bytes", "exchange"),
)
FACTORS = tuple(name for kind in _KINDS for name in kind)
_COUNTS = ("kernels", "routers", "mixers", "attention_layers", "missing")
# A cost holds the kernels' time under each factor, its floor, its time by basis, and some counts.
_FIELDS = (*FACTORS, *(f"{name} floor" for name in FACTORS), *BASES, *_COUNTS)
_INDEX = {name: index for index, name in enumerate(_FIELDS)}
# A roofline takes routing to be even. Real routing is assumed to touch at least this share of that.
_LEAST_TOUCHED = 0.4


class StepCost(tuple[Any, ...]):
    """Every field adds up over sites, so steps can be summed and interpolated."""

    def of(self, field: str) -> Any:
        return self[_INDEX[field]]

    @property
    def missing(self) -> bool:
        """Whether some site has no kernel."""
        return bool(self.of("missing"))

    @property
    def basis(self) -> Basis:
        return weakest_basis(*map(self.of, BASES))


NO_COST = StepCost([0.0] * len(_FIELDS))


def cost_of(sites: Iterable[tuple[int, PricedSite]]) -> StepCost:
    """Sum some sites, each given with the number of times that it runs."""
    sums = dict.fromkeys(_FIELDS, 0.0)
    for count, priced in sites:
        op = priced.site.node.op
        time_ns = priced.timed_ns if isinstance(op, ops.Moe) else priced.estimate_ns
        floor_ns = min(priced.ceiling.time_ns, time_ns)
        for name, share in _shares(priced):
            least = _LEAST_TOUCHED if name == "experts_crowded" else 1
            sums[name] += count * share * time_ns
            sums[f"{name} floor"] += count * share * least * floor_ns
        sums[priced.basis] += count * time_ns
        sums["kernels"] += 0 if isinstance(op, ops.Add) else count
        sums["routers"] += count * isinstance(op, ops.Moe)
        sums["mixers"] += count * isinstance(op, _SLOW_TO_LAUNCH)
        sums["attention_layers"] += count * isinstance(op, ATTENTION_OPS)
        sums["missing"] += priced.site.choice.kernel is None
    return StepCost(sums.values())


def kind_times_ns(cost: Sequence[Any], fit: ServingFit, eager: Any) -> list[Any]:
    """The time of linear layers, experts, attention, the other kernels and communication."""
    # A graph is assumed to halve the gaps between kernels.
    gaps_ns = 1e3 * fit.gap_us * (1 + eager) * cost[_INDEX["kernels"]]
    times = [0.0, 1e3 * fit.routing_us * cost[_INDEX["routers"]], 0.0, gaps_ns, 0.0]
    for kind, names in enumerate(_KINDS):
        for name in names:
            factor, index = getattr(fit, name), _INDEX[name]
            # A factor below 1 moves a time toward its floor, and never past it.
            floor_ns = (factor < 1) * (1 - factor) * cost[index + len(FACTORS)]
            times[kind] = times[kind] + factor * cost[index] + floor_ns
    return times


def host_calls_ns(cost: StepCost, fit: ServingFit, eager: Any, piecewise: Any) -> Any:
    """The host's time to launch a step. Piecewise graphs replay all but its attention."""
    mixers_us = fit.mixer_launch_us * cost.of("mixers")
    eager_us = fit.launch_us * cost.of("kernels") + fit.experts_launch_us * cost.of("routers")
    pieces_us = fit.piece_us * cost.of("attention_layers")
    return 1e3 * (eager * (eager_us + mixers_us) + piecewise * (pieces_us + mixers_us))


def scheduling_ns(sequences: Any, fit: ServingFit, eager: Any = 0) -> Any:
    """The host's work to prepare a step, which overlapped scheduling hides behind the last."""
    return 1e3 * (fit.schedule_us + fit.schedule_sequence_us * sequences + eager * fit.eager_us)


def sampling_ns(sequences: Any, fit: ServingFit, logits_ns: Any) -> Any:
    """The sampler, and the host's work that nothing hides."""
    return 1e3 * (fit.step_us + fit.sequence_us * sequences) + fit.sampling * logits_ns * sequences


def logits_ns(deployment: Deployment) -> float:
    """The time of one pass over a sequence's logits, in FP32."""
    return 4 * deployment.circuit.model.vocab / deployment.device.dram_gb_per_s


def _shares(priced: PricedSite) -> list[tuple[str, float]]:
    """The factors that apply to a site. Each regime has its own."""
    site, op, ceiling = priced.site, priced.site.node.op, priced.ceiling
    if isinstance(op, ops.DeltaRule | ops.Scan | ops.Conv):
        return [("recurrent", 1.0)]
    if isinstance(op, ops.Index | ops.AttendCompressed) or op.kind == "sparse_mla":
        return [("sparse", 1.0)]
    if ceiling.networked and op.kind == "all_to_all":
        return [("exchange", 1.0)]
    if not isinstance(op, (ops.Linear, ops.Moe, *ATTENTION_OPS)):
        name = "communication" if isinstance(op, ops.Collective) else "other"
        moving = min(1.4 * ceiling.time_ns / (priced.estimate_ns or 1), 1.0)
        return [(name, 1 - moving), (f"{name}_bytes", moving)]
    name, computing = "attention", ceiling.compute_share
    if isinstance(op, ops.Moe):
        load = priced.calls[0].tokens * op.router.topk / op.router.experts if priced.calls else 0
        crowded = (1 - computing) * load / (load + 0.5)
        alone = 1 - computing - crowded
        return [("experts", alone), ("experts_crowded", crowded), ("experts_compute", computing)]
    if isinstance(op, ops.Linear):
        scheme = site.node.scheme
        rounds = site.choice.activation_format.startswith(("fp8/tensor", "nvfp4"))
        fixed_scale = scheme and (scheme.static or scheme.activation.startswith("nvfp4"))
        name = "static" if rounds and fixed_scale else "linear"
        name = "unpacked" if priced.calls and FORMATS[priced.calls[0].format].unpacked else name
    return [(name, 1 - computing), (f"{name}_compute", computing)]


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
