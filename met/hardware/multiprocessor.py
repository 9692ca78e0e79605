"""What one GPU multiprocessor costs, for the simulator, beyond the device's own peaks."""

from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[float, Meta(ge=0.001, le=1e6)]
Whole = Annotated[int, Meta(ge=1, le=10**6)]


class Multiprocessor(Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults are round figures for a recent data-centre GPU: assumed, not measured."""

    clock_ghz: Positive = 1.7
    vector_lanes: Whole = 128
    special_lanes: Whole = 16  # exp, log, reciprocal
    shared_bytes_per_cycle: Positive = 128
    l2_bytes_per_cycle: Positive = 48
    l2_latency_ns: Positive = 150
    dram_latency_ns: Positive = 500
    shared_kib: Whole = 164
    warps: Whole = 64
