"""Triton's TTGIR: one thread block, with its copies, barriers and matmuls.

An integer or pointer tensor is followed by its first element. That is enough to tell which blocks
load the same tile. A mask is followed only where it is the same for the whole tile.
"""

import re
from collections.abc import Sequence
from functools import partial
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from met.errors import MetError
from met.hardware.cores import Multiprocessor
from met.kernelsim.frontends.builder import KernelJob
from met.kernelsim.frontends.lowering import ELEMENTWISE, Handler, Lowering
from met.kernelsim.frontends.mlir import MlirBlock, MlirOp, MlirType, shapes, values
from met.kernelsim.machine import ISSUE
from met.kernelsim.program import Assume, Branch, KernelOp, Priced, Start, Wait
from met.timeline.stream import COMPUTE, DMA, TENSOR, Task

# The unit that works on each element; "" for none. The first pattern that matches wins.
_UNITS = (
    (r"ttg\.local_dealloc|ttng\.(tmem_alloc|tensormap_\w+)", ""),
    (r"ttng\.(fence_async_shared|init_barrier|inval_barrier|barrier_expect)", ""),
    (r"(gpu|ttg)\.(local_)?barrier|llvm\.intr\.assume|ub\.poison|tt\.(join|split|cat)", ""),
    (r"ttg\.(local_load|local_store|convert_layout)|ttng\.tmem_(load|store)", "shared"),
    (r"math\.(exp2?|log2?|tanh|sin|cos|erf|r?sqrt)|arith\.divf", "special"),
    (r"tt\.(precise_divf|precise_sqrt|extern_elementwise)", "special"),
    (ELEMENTWISE, "vector"),
    (r"math\.(abs[fi]|floor|ceil|fma)|tt\.(fp_to_fp|clampf|mulhiui|reduce|scan)", "vector"),
)
_VIEWS = (
    "tt.broadcast tt.expand_dims tt.trans tt.reshape tt.bitcast arith.bitcast tt.int_to_ptr "
    "tt.ptr_to_int ttg.memdesc_subslice ttg.memdesc_trans ttg.memdesc_reshape "
    "ttg.memdesc_reinterpret ttng.reinterpret_tensor_descriptor ttng.tmem_subslice"
)
_NEEDS_FAMILY = {"ttng.warp_group_dot": "wgmma", "ttng.tc_gen5_mma": "tcgen05"}
_ACCESS_BYTES = 16  # a thread's widest access, which needs one address
_ALLOCATION_SPACING_BYTES = 1 << 44  # wide enough that no two allocations overlap


class Occupancy(Struct, frozen=True):
    """How a block shares the GPU with the others."""

    active_sms: int
    resident_blocks: int = 1  # on one multiprocessor, where they hide each other's latency
    from_dram: Sequence[float] = ()  # for each load in the text: the part that misses L2


class Triton(Lowering):
    """Lowers one thread block, priced at one multiprocessor's share of the GPU."""

    def __init__(self, job: KernelJob, grid: Sequence[int], share: Occupancy) -> None:
        super().__init__(job)
        self.share = share
        self.sm = job.device.multiprocessor or Multiprocessor()
        self.block_ids = [self.register(0) for _ in "xyz"]
        self.grid = [self.register(size) for size in grid]
        self.loads: list[list[int]] = []  # for each load in the text: what says where it reads
        self.arguments: set[int] = set()
        self.shared_bytes = 0
        self._masks: dict[int, int] = {}  # by tensor: the scalar that is false if all of it is
        self._arriving: dict[int, str] = {}  # by loaded value: the task that brings it
        self._last_copy = Task("copy", DMA, 0)
        self._groups, self._dots, self._stores = (self.register(n) for n in range(3))
        groups: dict[str, Handler] = {
            _VIEWS: self.alias,
            "tt.splat arith.constant": self._uniform,
            "arith.andi": self._and,
            "tt.make_range": lambda op: self.bind(op, self.register(op.attribute("start") or 0)),
            "tt.get_program_id": lambda op: self.bind(op, self.block_ids[_axis(op)]),
            "tt.get_num_programs": lambda op: self.bind(op, self.grid[_axis(op)]),
            "tt.addptr ttg.memdesc_index": self._add_pointer,
            "ttg.convert_layout": self._convert,
            "ttg.local_alloc": self._allocate,
            "ttg.global_scratch_alloc": lambda op: self.bind(op, self._new_address()),
            "tt.load": self._load,
            "tt.store tt.atomic_rmw tt.atomic_cas": self._store,
            "ttg.async_copy_global_to_local": self._copy,
            "ttg.async_commit_group": self._commit,
            "ttg.async_wait": lambda op: self._wait(op, self._groups, op.attribute("num")),
            "ttng.async_tma_copy_global_to_local": self._tma_load,
            "ttng.async_tma_copy_local_to_global": self._tma_store,
            "ttng.async_tma_store_wait": partial(self._wait_pending, self._stores),
            "ttng.wait_barrier": self._wait_barrier,
            "tt.dot": self._dot,
            "ttng.warp_group_dot ttng.tc_gen5_mma": self._asynchronous_dot,
            "ttng.warp_group_dot_wait": partial(self._wait_pending, self._dots),
            "ttg.warp_specialize": self._refuse_partitions,
        }
        self.handle(groups)

    def lower_block(self) -> list[KernelOp]:
        unmatched = set(self.overrides.arguments) | set(self.overrides.elements)
        for name, text in self.kernel.arguments.items():
            if "!tt." in text:
                self.scope[name] = self._new_address()
            else:
                self.scope[name] = self.register(self.overrides.arguments.get(name, name))
                unmatched -= {name} - set(self.overrides.elements)
        self.arguments = set(self.scope.values())
        if unmatched:
            raise MetError(
                f"{min(unmatched)} is not an integer argument",
                field="--arg",
                fix="name the scalar that is loaded from it",
            )
        with self.nested() as body:
            self.region(self.kernel.blocks)
            for channel in (self._groups, self._dots, self._stores):
                self.emit(
                    Wait(channel, self.zero, True, self.one, self.place(self.kernel.op, "wait"))
                )
        return body

    def region(self, blocks: list[MlirBlock], index: int = 0) -> list[int]:
        # A wait inside a region may not run, so the ops after the region must wait again.
        arriving = dict(self._arriving)
        yielded = super().region(blocks, index)
        self._arriving = arriving
        return yielded

    def read(self, op: MlirOp, names: Sequence[str] | None = None) -> list[int]:
        """An op that reads a loaded value first waits for it."""
        registers = super().read(op, names)
        if late := tuple(self._arriving.pop(r) for r in registers if r in self._arriving):
            self.emit(Priced((Task("use", COMPUTE, 0, late, work=self.place(op)),)))
        return registers

    def evaluates(self, op: MlirOp) -> bool:
        return True

    def cost(self, op: MlirOp) -> bool:
        unit = next((unit for form, unit in _UNITS if re.fullmatch(form, op.name)), None)
        if unit is not None:
            self._charge_tile(op, unit)
        return unit is not None

    def cost_unknown(self, op: MlirOp) -> None:
        self._charge_tile(op, "vector")

    def _charge_tile(self, op: MlirOp, unit: str) -> None:
        self.read(op)
        tile = max(shapes(op.text), key=lambda each: each.bytes, default=MlirType("", (), "i32"))
        cycles = {
            "vector": tile.elements / self.sm.vector_lanes,
            "special": tile.elements / self.sm.special_lanes,
            "shared": tile.bytes / self.sm.shared_bytes_per_cycle,
        }
        if unit:
            self.charge(op, unit, ceil(cycles[unit]) / self.sm.clock_ghz)
        self.define(op)

    def _new_address(self) -> int:
        return self.register(len(self.registers) * _ALLOCATION_SPACING_BYTES)

    def _transfer(self, op: MlirOp, size: int, where: list[int] | None) -> Task:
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

    def _issue(self, op: MlirOp, task: Task, when: int) -> None:
        run = Priced((ISSUE, task))
        self.emit(run if when == self.one else Branch(when, ([run], []), ((), ()), op.line))

    def _multiply(self, op: MlirOp) -> tuple[int, float]:
        """A matmul's FLOPs, and its time in ns on one multiprocessor."""
        left, right, *_ = shapes(op.text)
        flops = 2 * left.elements * right.dims[-1]
        peak = {"i8": "int8", "f8": "fp8", "f1": "fp16"}.get(left.element[:2], "bf16")
        return flops, flops * self.device.sms / self.matmul_tflops(peak, left) / 1e3

    def _uniform(self, op: MlirOp) -> None:
        """A tensor whose elements are all equal can serve as a mask for the whole tile."""
        (self.alias if op.name == "tt.splat" else self.constant)(op)
        self._masks[self.scope[op.results[0]]] = self.scope[op.results[0]]

    def _and(self, op: MlirOp) -> None:
        left, right = (self._masks.get(each, self.one) for each in self.read(op))
        self.arithmetic(op, "and")
        if "xi1" in op.text:
            self._masks[self.scope[op.results[0]]] = self.scalar("and", left, right)

    def _add_pointer(self, op: MlirOp) -> None:
        base, offset = self.read(op)
        if op.name == "tt.addptr":
            accesses = _tile(op).bytes / _ACCESS_BYTES
            self.charge(op, "vector", ceil(accesses / self.sm.vector_lanes) / self.sm.clock_ghz)
        self.bind(op, self.scalar("add", base, offset))

    def _convert(self, op: MlirOp) -> None:
        self.cost(op)
        self.alias(op)

    def _allocate(self, op: MlirOp) -> None:
        self.shared_bytes += shapes(op.text)[-1].bytes
        self._charge_tile(op, "shared" if op.operands else "")
        self.bind(op, self._new_address())

    def _when(self, op: MlirOp, mask: Sequence[int]) -> int:
        """Whether an access with this mask, if it has one, moves anything."""
        if not mask:
            return self.one
        if "tensor<" in op.text and mask[0] not in self._masks:
            return self.one
        note = "A mask depends on {}, known only at run time, and was taken to be true."
        value = self._masks.get(mask[0], mask[0])
        self.out.append(Assume(when := self.register(0), value, self.one, note))
        return when

    def _load(self, op: MlirOp) -> None:
        pointer, *rest = self.read(op)
        task = replace(self._transfer(op, _tile(op).bytes, [pointer]), name=f"load {op.line}")
        self._issue(op, task, self._when(op, rest[:1]))
        self._arriving[self.define(op)[0]] = task.name

    def _store(self, op: MlirOp) -> None:
        mask = self.read(op)[2:3] if op.name != "tt.atomic_cas" else []
        self._issue(op, self._transfer(op, _tile(op).bytes, None), self._when(op, mask))
        self.define(op)

    def _copy(self, op: MlirOp) -> None:
        pointer, _, *rest = self.read(op)
        task = self._transfer(op, _tile(op).bytes, [pointer])
        self._issue(op, task, self._when(op, rest[:1]))
        self._last_copy = task
        self.define(op)

    def _commit(self, op: MlirOp) -> None:
        """Copies finish in order, so a group is ready when a marker behind them is."""
        work = self.place(op, "load")
        marker = Task("", DMA, 0, (), self._last_copy.latency_ns, work)
        self._start(op, self._groups, marker, self.one)
        self.define(op)

    def _start(self, op: MlirOp, channel: int, task: Task, when: int) -> None:
        self.emit(Start(channel, self.zero, self.zero, lambda _: task, when, op.line))

    def _wait(self, op: MlirOp, channel: int, keep: int | None, when: int | None = None) -> None:
        when = self.one if when is None else when
        self.emit(Wait(channel, self.register(keep or 0), True, when, self.place(op, "wait")))
        self.define(op)

    def _wait_pending(self, channel: int, op: MlirOp) -> None:
        self._wait(op, channel, op.attribute("pendings"))

    def _wait_barrier(self, op: MlirOp) -> None:
        barrier, _, *predicate = self.read(op, values(op.text.partition(" deps ")[0]))
        self._wait(op, barrier, 0, self._when(op, predicate))

    def _tma_load(self, op: MlirOp) -> None:
        *where, _, barrier, predicate = self.read(op)
        task = self._transfer(op, shapes(op.text)[-1].bytes, where)
        self._start(op, barrier, task, self._when(op, [predicate]))

    def _tma_store(self, op: MlirOp) -> None:
        self._start(op, self._stores, self._transfer(op, shapes(op.text)[-1].bytes, None), self.one)

    def _dot(self, op: MlirOp) -> None:
        self.read(op)
        flops, time_ns = self._multiply(op)
        self.charge_flops(op, flops, flops)
        self.charge(op, "tensor", time_ns)
        self.define(op)

    def _asynchronous_dot(self, op: MlirOp) -> None:
        if self.device.mma_family != _NEEDS_FAMILY[op.name]:
            raise MetError(
                f"{op.name} needs {_NEEDS_FAMILY[op.name]}, which {self.device.id} does not have",
                line=op.line,
                fix="name a GPU of the kind that this was compiled for",
            )
        operands = self.read(op)
        flops, time_ns = self._multiply(op)
        work = replace(
            self.place(op, "matmul"),
            flops=flops,
            padded_flops=flops,
            unit_ns=(("tensor", time_ns),),
        )
        task = Task("", TENSOR, ceil(time_ns), (ISSUE.name,), 0, work)
        channel, when = self._dots, self.one
        if op.name == "ttng.tc_gen5_mma":
            # Operands: a, b, accumulator, whether to add to it, predicate, barrier[predicate].
            when = self._when(op, operands[4:5])
            channel = operands[5] if len(operands) > 5 else channel
        self._start(op, channel, task, when)
        if re.search(r"isAsync = true|is_async", op.text):
            self.define(op)
        else:
            self._wait(op, channel, 0)

    def _refuse_partitions(self, op: MlirOp) -> None:
        raise MetError(
            "warp specialisation runs several programs in one block, and met sim follows one",
            line=op.line,
            fix="dump the kernel with warp_specialize=False",
        )


def _axis(op: MlirOp) -> int:
    number = op.attribute("axis")
    return "xyz".index(op.text.strip()[0]) if number is None else number


def _tile(op: MlirOp) -> MlirType:
    """What the op's first pointer, or tensor of pointers, points at."""
    scalar = re.search(r"!tt\.ptr<(\w+)", op.text)
    return next(iter(shapes(op.text)), MlirType("", (), scalar[1] if scalar else "i32"))
