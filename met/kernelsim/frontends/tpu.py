"""What Mosaic and LLO share: a TensorCore's units, its buffers, its scalar memory and its DMAs."""

import re
from collections.abc import Callable
from functools import cache
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from met.errors import MetError
from met.findings import Finding
from met.kernelsim.frontends.builder import KernelJob
from met.kernelsim.frontends.lowering import Lowering
from met.kernelsim.frontends.mlir import MlirOp, MlirType, shapes
from met.kernelsim.machine import ISSUE
from met.kernelsim.program import ScalarLoad, ScalarStore, Start, Wait
from met.kernelsim.scalars import Contents
from met.timeline.stream import DMA, Task, Work

LANES, SUBLANES = 128, 8  # the shape of a vector register, in 32-bit words
WORD_BYTES = 4
# Buffers get addresses this far apart, so that no two overlap.
_BUFFER_BYTES = 1 << 60


class Buffer(Struct, frozen=True):
    name: str
    address: int  # a register
    space: str
    shape: MlirType
    unwritten: int  # a register: what scalar memory holds until it is stored to

    @property
    def base(self) -> int:
        return self.address * _BUFFER_BYTES

    @property
    def in_hbm(self) -> bool:
        return self.space in ("any", "hbm")


class TpuLowering(Lowering):
    def __init__(self, job: KernelJob) -> None:
        if (core := job.device.tensor_core) is None:
            raise MetError(
                f"{job.device.id} has no simulator costs",
                fix="add a [device.tensor_core] table to it, as the built-in TPUs have",
            )
        super().__init__(job)
        self.core = core
        self.buffers: dict[int, Buffer] = {}  # by any register that points into it
        self.written: set[int] = set()  # buffers, by address
        self.memory: dict[int, dict[int, Contents]] = {}
        self.grid: list[int] = []
        cycle_ns = self.cycle_ns = 1 / core.clock_ghz
        self._op_ns = {
            "scalar": cycle_ns / core.scalar_slots,
            "vector": cycle_ns / core.vector_slots,
            "load": cycle_ns / core.load_slots,
            "store": cycle_ns / core.store_slots,
            "pop": cycle_ns / core.pop_slots,
            "latch": cycle_ns * core.latch_cycles / core.mxus,
            "xlu": cycle_ns * core.xlu_issue_cycles / core.xlu_slots,
            "eup": cycle_ns * core.eup_issue_cycles / core.eup_slots,
        }
        self._latency_ns = {
            "xlu": cycle_ns * core.xlu_latency_cycles,
            "eup": cycle_ns * core.eup_latency_cycles,
        }
        # The first weights go in before the first matmul; later ones are hidden behind it.
        first_latch_cycles = core.latch_cycles * core.mxu_width / (2 * SUBLANES)
        self.matmul_latency_ns = cycle_ns * (first_latch_cycles + core.mxu_latency_cycles)

    def issue(self, op: MlirOp, counts: dict[str, int], latency_ns: float = 0) -> None:
        """Charge `counts` ops to each unit, and define the results."""
        for unit, count in counts.items():
            self.charge(op, unit, count * self._op_ns[unit])
            latency_ns += self._latency_ns.get(unit, 0) if count else 0
        self.block.chain(self.read(op), self.define(op), latency_ns)

    def multiply(self, op: MlirOp, operand: MlirType, flops: int, padded_flops: int) -> None:
        """Charge a matmul to the MXUs, at the device's peak."""
        element = operand.element.lstrip("su")[:2]
        peak = {"i8": "int8", "i4": "int8", "f8": "fp8"}.get(element, "bf16")
        self.charge_flops(op, flops, padded_flops)
        self.charge(op, "mxu", padded_flops / self.matmul_tflops(peak, operand) / 1e3)

    def buffer(self, name: str, type_text: str) -> Buffer:
        space = re.search(r"memory_space<(\w+)", type_text)
        shape = next(iter(shapes(type_text)), MlirType("memref", (), "i32"))
        address = self.register(len(self.registers) * _BUFFER_BYTES)
        unwritten = self.register(name)
        buffer = Buffer(name, address, space[1] if space else "vmem", shape, unwritten)
        self.buffers[address] = buffer
        return buffer

    def allocate(self, op: MlirOp) -> None:
        self.define(op, [self.buffer(op.results[0], op.text).address])

    def offset(self, address: int, index: int, stride: int) -> int:
        moved = self.scalar("add", address, self.scalar("mul", index, self.register(stride)))
        if address in self.buffers:
            self.buffers[moved] = self.buffers[address]
        return moved

    def writes(self, address: int) -> None:
        if address in self.buffers:
            self.written.add(self.buffers[address].address)

    def load_scalar(self, op: MlirOp, address: int) -> None:
        self.issue(op, {"scalar": 1})
        buffer = self.buffers.get(address)
        if buffer is None:
            return
        unwritten = buffer.unwritten
        # An index map's results cannot be named, so it asks for the buffer.
        if isinstance(self.registers[unwritten], str) and self.overrides.defines(op):
            unwritten = self.scope[op.results[0]]
        self.out.append(ScalarLoad(result := self.register(0), buffer.address, address, unwritten))
        self.define(op, [result])

    def store_scalar(self, op: MlirOp, address: int, value: int) -> None:
        self.issue(op, {"scalar": 1})
        self.writes(address)
        if address in self.buffers:
            self.out.append(ScalarStore(self.buffers[address].address, address, value))

    def iteration_bound(self, op: MlirOp) -> None:
        self.define(op, [self.grid[int(re.findall(r"\d+", op.text)[0])]])

    def start_dma(
        self, op: MlirOp, ends: list[int], semaphore: int, size: int, signal: int
    ) -> None:
        source, target = (self.buffers.get(each) for each in ends)
        self.writes(ends[1])
        stores = target is not None and target.in_hbm
        far = target if stores else source
        work = self.place(op, f"copy {'to' if stores else 'from'} {far.name}" if far else "copy")
        self.emit(Start(semaphore, size, signal, self.dma_price(work, stores), self.one, op.line))

    def wait_dma(self, op: MlirOp, semaphore: int, amount: int) -> None:
        self.emit(Wait(semaphore, amount, False, self.one, self.place(op, "wait")))

    def dma_price(self, work: Work, stores: bool) -> Callable[[int], Task]:
        if self.core.dma_latency_cycles is None:
            text = (
                f"No DMA latency has been measured on {self.device.id}, so none is charged. "
                "On v4 and v5e it is about 0.4 us, and slows kernels with small blocks."
            )
            self.findings.append(Finding("dma_latency_unmeasured", "assumed", text))
        latency_ns = round((self.core.dma_latency_cycles or 0) * self.cycle_ns)

        @cache
        def price(size: int) -> Task:
            moved = {"stored_bytes" if stores else "loaded_bytes": size}
            time_ns = ceil(size / self.device.roofline.dram_gb_per_s)
            return Task("", DMA, time_ns, (ISSUE.name,), latency_ns, replace(work, **moved))

        return price


def remote_copy(op: MlirOp) -> MetError:
    return MetError(
        "this copy goes to another core, and met sim models one TensorCore",
        line=op.line,
        fix="dump the kernel without its remote copies",
    )
