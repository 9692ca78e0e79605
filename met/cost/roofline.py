"""The least time that a site can take: its bytes, FLOPs or link traffic at the device's peak."""

from math import ceil
from typing import Literal

from msgspec import Struct

from met.circuit import ops
from met.circuit.step import Step
from met.formats import parse_format
from met.hardware.device import Device
from met.planner.plan import Site

Limit = Literal["memory", "compute", "link"]


class Ceiling(Struct, frozen=True):
    """Of one layer's call."""

    time_ns: int
    bound_by: Limit
    flops: int
    traffic_bytes: int


def ceiling(site: Site, step: Step, device: Device) -> Ceiling:
    op, roofline = site.node.op, device.roofline
    if isinstance(op, ops.Collective):
        sent = op.link_bytes(step)
        return Ceiling(ceil(sent / device.peer_gb_per_s(op.span_gpus)), "link", 0, sent)
    read_as = site.choice.activation_format if isinstance(op, ops.Linear | ops.Moe) else None
    flops, traffic = op.flops(step), site.node.traffic_bytes(step, read_as)
    memory_ns = traffic / roofline.dram_gb_per_s
    compute_ns = flops / (1e3 * roofline.tflops(_multiplied_in(site))) if flops else 0.0
    bound_by: Limit = "compute" if compute_ns > memory_ns else "memory"
    return Ceiling(ceil(max(memory_ns, compute_ns)), bound_by, flops, traffic)


def _multiplied_in(site: Site) -> str:
    # Some kernels attend to an FP8 cache on the FP8 units, and a ceiling must allow for them.
    if site.choice.execution == "exact_fp8_emulation" or site.kv_format == "fp8":
        return "fp8"
    return parse_format(site.choice.activation_format).element
