"""What an op costs on one multiprocessor, at its share of the GPU's bandwidth and peak."""

from collections.abc import Sequence
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from met.hardware.cores import Multiprocessor
from met.hardware.device import Device
from met.kernelsim.frontends.functions import Function
from met.kernelsim.frontends.lowering import Lowering
from met.kernelsim.frontends.mlir import Module, Op, Shape, shapes
from met.kernelsim.machine import ISSUE
from met.kernelsim.program import Branch, Run
from met.timeline.stream import DMA, Task

_ALLOCATION_SPACING = 1 << 44


class Share(Struct, frozen=True):
    """How a block shares the GPU with the others."""

    active_sms: int
    resident_blocks: int = 1  # on one multiprocessor, where they hide each other's latency
    from_dram: Sequence[float] = ()  # for each load in the text: the part that misses L2


class GpuLowering(Lowering):
    def __init__(
        self,
        module: Module,
        functions: dict[str, Function],
        args: dict[str, int],
        device: Device,
        share: Share,
    ) -> None:
        super().__init__(module, functions, args)
        self.device, self.share = device, share
        self.sm = device.multiprocessor or Multiprocessor()
        self.block_ids = [self.register(0) for _ in "xyz"]
        self.grid = [self.register(1) for _ in "xyz"]
        self.loads: list[list[int]] = []  # for each load in the text: what says where it reads
        self.arguments: set[int] = set()
        self.shared_bytes = 0

    def charge_tile(self, op: Op, unit: str) -> None:
        self.read(op)
        tile = max(shapes(op.text), key=lambda each: each.bytes, default=Shape("", (), "i32"))
        cycles = {
            "vector": tile.elements / self.sm.vector_lanes,
            "special": tile.elements / self.sm.special_lanes,
            "shared": tile.bytes / self.sm.shared_bytes_per_cycle,
        }
        if unit:
            self.charge(op, unit, ceil(cycles[unit]) / self.sm.clock_ghz)
        self.define(op)

    def new_address(self) -> int:
        return self.register(len(self.registers) * _ALLOCATION_SPACING)

    def transfer(self, op: Op, size: int, where: list[int] | None) -> Task:
        """A load from `where`, or with None a store, at this multiprocessor's share of the rate."""
        from_dram, sm = 1.0, self.sm
        if where is not None:
            from_dram = self.share.from_dram[len(self.loads)] if self.share.from_dram else 1.0
            self.loads.append(where)
        dram_ns = size * from_dram * self.share.active_sms / self.device.roofline.dram_gb_per_s
        l2_ns = size / (sm.l2_bytes_per_cycle * sm.clock_ghz)
        latency_ns = sm.l2_latency_ns + from_dram * (sm.dram_latency_ns - sm.l2_latency_ns)
        work = replace(
            self.place(op, "store" if where is None else "load"),
            loaded_bytes=0 if where is None else size,
            stored_bytes=size if where is None else 0,
            unit_ns=(("dram", dram_ns), ("l2", l2_ns)),
        )
        hidden_ns = round(latency_ns / self.share.resident_blocks)
        return Task("copy", DMA, ceil(max(dram_ns, l2_ns)), (ISSUE.name,), hidden_ns, work)

    def issue(self, op: Op, task: Task, when: int) -> None:
        run = Run((ISSUE, task))
        self.emit(run if when == self.one else Branch(when, ([run], []), ((), ()), op.line))

    def multiply(self, op: Op) -> tuple[int, float]:
        left, right, *_ = shapes(op.text)
        flops = 2 * left.elements * right.dims[-1]
        peak = {"i8": "int8", "f8": "fp8", "f1": "fp16"}.get(left.element[:2], "bf16")
        tflops = self.device.roofline.tflops(peak) / (2 if left.bits > 16 else 1)  # TF32: half
        self.peak_tflops = max(self.peak_tflops, tflops)
        return flops, flops * self.device.sms / tflops / 1e3
