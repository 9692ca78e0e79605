"""A site's work: its least time at the device's peaks, and its calls in the timing tables."""

from math import ceil
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from met.circuit import ops
from met.circuit.layout import NARROW_EXPERT_GPUS
from met.circuit.step import Batch, Step
from met.cost.kernel_call import KernelCall
from met.cost.table_formats import table_format
from met.formats import ceil_div, parse_format
from met.hardware.device import Device
from met.hardware.topology import Topology
from met.planner.plan import Site

_SHORT_TOKENS = ops.AttendLatent.ABSORB_UP_TO_TOKENS  # Engines use decode kernels up to here.


Bottleneck = Literal["memory", "compute", "link"]


class Ceiling(Struct, frozen=True):
    """The roofline of one layer's call."""

    time_ns: int
    bound_by: Bottleneck
    flops: int
    traffic_bytes: int
    compute_share: float = 0.0  # This passes smoothly from 0 to 1 as arithmetic outweighs bytes.
    networked: bool = False  # It is a collective that leaves the node.


def ceiling(site: Site, step: Step, device: Device) -> Ceiling:
    op, roofline = site.node.op, device.roofline
    if isinstance(op, ops.Collective):
        sent = op.link_bytes(step)
        time_ns, networked = sent / _link_gb_per_s(op, device), op.span_gpus > device.gpus_per_node
        return Ceiling(ceil(time_ns), "link", 0, sent, networked=networked)
    read_as = site.choice.activation_format if isinstance(op, ops.Linear | ops.Moe) else None
    flops, traffic = op.flops(step), site.node.traffic_bytes(step, read_as)
    memory_ns = traffic / roofline.dram_gb_per_s
    compute_ns = flops / (1e3 * roofline.tflops(_multiplied_in(site))) if flops else 0.0
    bound_by: Bottleneck = "compute" if compute_ns > memory_ns else "memory"
    share = compute_ns * compute_ns / (compute_ns * compute_ns + memory_ns * memory_ns or 1)
    return Ceiling(ceil(max(memory_ns, compute_ns)), bound_by, flops, traffic, share)


def _multiplied_in(site: Site) -> str:
    # Some kernels attend to an FP8 cache on the FP8 units, and a ceiling must allow for them.
    if site.choice.execution == "exact_fp8_emulation" or site.kv_format == "fp8":
        return "fp8"
    return parse_format(site.choice.activation_format).element


def calls_of(site: Site, step: Step, device: Device, ceiling: Ceiling) -> list[KernelCall]:
    """The calls as a graph replays them. Work that another site's timing includes has none."""
    labels, op = site.choice.timed_as, site.node.op
    match op:
        case ops.Quantise():
            return []
        case ops.Linear():
            return [KernelCall("gemm", labels, format=_format(site), m=step.rows, n=op.n, k=op.k)]
        case ops.Moe():
            return [_moe(site, op, step)]
        case ops.Attend():
            return [_attention(site, op, batch) for batch in step.batches]
        case ops.AttendLatent():
            return [call for batch in step.batches for call in _latent(site, op, batch)]
        case ops.DeltaRule():
            return [_recurrence(site, op, batch) for batch in step.batches]
        case ops.Collective():
            return [_collective(site, op, step, device)]
    launches = 0 if isinstance(op, ops.Add) else 1  # An add is fused into the norm after it.
    moved_bytes, flops = ceiling.traffic_bytes, ceiling.flops
    return [KernelCall("generic", moved_bytes=moved_bytes, flops=flops, launches=launches)]


def _format(site: Site) -> str:
    # Emulated FP4 multiplies on the FP8 units, with a scale for each group.
    if site.choice.execution == "exact_fp8_emulation":
        return "fp8_block"
    return table_format(site.weight_format, site.choice.activation_format)


def _kv_format(site: Site) -> str:
    return "fp8" if site.kv_format in ("fp8", "nvfp4") else "bf16"


def _moe(site: Site, op: ops.Moe, step: Step) -> KernelCall:
    call = KernelCall(
        "moe",
        site.choice.timed_as,
        format=_format(site),
        tokens=step.rows * op.dp,
        hidden=op.hidden,
        intermediate=op.width * op.moe_tp,
        experts=op.router.experts,
        topk=op.router.topk,
        gated=op.gated,
        moe_tp=op.moe_tp,
        moe_ep=op.moe_ep,
    )
    if op.dp == 1 or op.moe_ep <= NARROW_EXPERT_GPUS:
        return call
    # After an all-to-all, a GPU sees only its own experts' tokens, and copies of the busiest
    # experts even the load out. So it works as one of a narrow group with even routing does.
    return replace(
        call,
        tokens=ceil_div(call.tokens * NARROW_EXPERT_GPUS, op.moe_ep),
        experts=ceil_div(call.experts, op.moe_ep) * NARROW_EXPERT_GPUS,
        moe_ep=NARROW_EXPERT_GPUS,
        routing="balanced",
    )


def _attention(site: Site, op: ops.Attend, batch: Batch) -> KernelCall:
    return KernelCall(
        "attention_prefill" if batch.new_tokens > _SHORT_TOKENS else "attention_decode",
        site.choice.timed_as,
        kv_format=_kv_format(site),
        batch=batch.sequences,
        query_tokens=batch.new_tokens,
        kv_tokens=batch.context_tokens,
        heads=op.heads,
        kv_heads=op.kv_heads,
        head_dim=(op.head_dim + op.v_head_dim) // 2,
        window=op.window or op.chunk or op.topk,
    )


def _latent(site: Site, op: ops.AttendLatent, batch: Batch) -> list[KernelCall]:
    absorbed = op.absorbs(batch)
    # Sparse attention has no timings: each query is priced as a decode over its own picks.
    sequences, new_tokens = batch.sequences, batch.new_tokens
    context_tokens = batch.context_tokens
    if op.topk:
        sequences, new_tokens = sequences * new_tokens, 1
        context_tokens = batch.pairs(op.topk) // sequences
    attend = KernelCall(
        "mla",
        site.choice.timed_as,
        kv_format=_kv_format(site),
        phase="decode" if absorbed else "prefill",
        batch=sequences,
        query_tokens=new_tokens,
        kv_tokens=context_tokens,
        heads=op.heads,
    )
    rows = batch.sequences * (batch.new_tokens if absorbed else batch.context_tokens)
    return [attend, KernelCall("gemm", m=rows, n=op.expanded_width, k=op.kv_rank)]


def _recurrence(site: Site, op: ops.DeltaRule, batch: Batch) -> KernelCall:
    return KernelCall(
        "linear_attention",
        site.choice.timed_as,
        phase="decode" if batch.new_tokens == 1 else "prefill",
        batch=batch.sequences,
        query_tokens=batch.new_tokens,
        k_heads=op.k_heads,
        v_heads=op.v_heads,
        k_dim=op.k_dim,
        v_dim=op.v_dim,
    )


def _collective(site: Site, op: ops.Collective, step: Step, device: Device) -> KernelCall:
    return KernelCall(
        "all_reduce" if op.collective == "all_reduce" else "collectives",
        site.choice.timed_as,
        collective=op.collective.replace("all_to_all", "alltoall"),
        message_bytes=step.rows * op.row_bytes,
        gpus=op.gpus,
        link_gb_per_s=_link_gb_per_s(op, device),
    )


def _link_gb_per_s(op: ops.Collective, device: Device) -> float:
    if op.collective == "all_to_all":
        return Topology(device).all_to_all_gb_per_s(op.gpus)
    return Topology(device).ring_gb_per_s(op.gpus, op.span_gpus)
