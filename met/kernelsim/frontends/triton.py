"""Triton's TTGIR: one thread block, with its copies, barriers and matmuls.

An integer or pointer tensor is followed by its first element. That is enough to tell which blocks
load the same tile. A mask is followed only where it is the same for the whole tile.
"""

import re
from collections.abc import Sequence
from functools import partial
from math import ceil

from msgspec.structs import replace

from met.errors import MetError
from met.findings import Finding
from met.hardware.cores import Multiprocessor
from met.kernelsim.frontends.builder import KernelJob
from met.kernelsim.frontends.lowering import Handler, Lowering, issued_by
from met.kernelsim.frontends.mlir import MlirBlock, MlirOp, MlirType, every_op, shapes, values
from met.kernelsim.frontends.strides import FAR, Strides, combined, contiguous_runs
from met.kernelsim.frontends.tensor_cores import TensorCores
from met.kernelsim.machine import ISSUE
from met.kernelsim.partitions import Signal
from met.kernelsim.program import Assume, Branch, KernelOp, Mark, Priced, ScalarLoad, Start, Wait
from met.kernelsim.scalars import Contents
from met.timeline.stream import COMPUTE, DMA, TENSOR, Task, Work

_VIEWS = (
    "tt.broadcast tt.expand_dims tt.trans tt.reshape tt.bitcast arith.bitcast tt.int_to_ptr "
    "tt.ptr_to_int ttg.memdesc_subslice ttg.memdesc_trans ttg.memdesc_reshape "
    "ttg.memdesc_reinterpret ttng.reinterpret_tensor_descriptor ttng.tmem_subslice"
)
_ACCESS_BYTES = 16  # a thread's widest access, which needs one address
_SMALL_TILE_BYTES = 1024  # An access that wastes less than this is not worth a finding.
_ALLOCATION_SPACING_BYTES = 1 << 44  # wide enough that no two allocations overlap
_WARP_GROUP_ROWS, _TCGEN05_ROWS = 64, 128  # One instruction multiplies this many rows.


class Triton(Lowering):
    """Lowers one thread block. A copy's time depends on the other blocks, so it is set later."""

    # A block's phases depend on each other, so its units overlap only in part. The share was
    # chosen with the published speeds of attention in view.
    exposed_share = 0.4

    def __init__(
        self, job: KernelJob, sm: Multiprocessor, grid: Sequence[int], spills: dict[int, int]
    ) -> None:
        """`spills` has the bytes that a block holds beyond its registers, by line."""
        super().__init__(job)
        self.sm, self._spills = sm, spills
        self._tensor_cores = TensorCores(self, sm)
        self.block_ids = [self.register(0) for _ in "xyz"]
        self.grid = [self.register(size) for size in grid]
        self.loads: dict[int, list[int]] = {}  # by line: what says where it reads
        self.missing: dict[int, str] = {}
        self.uncoalesced: list[tuple[int, int, int]] = []  # bytes moved, bytes used, and line
        self.arguments: set[int] = set()
        self.memory: dict[int, dict[int, Contents]] = {}
        self.specialised = any(op.name == "ttg.warp_specialize" for op in every_op(job.module.ops))
        self._masks: dict[int, int] = {}  # by tensor: the scalar that is false if all of it is
        self._strides: dict[int, Strides] = {}
        self._constants: dict[int, int] = {}
        self._pointees: dict[int, str] = {}  # by pointer: the argument that it points into
        self._defaults: dict[str, int] = {}  # by argument: what any element not in `memory` holds
        self._arriving: dict[int, str] = {}  # by loaded value: the task that brings it
        self._groups, self._dots, self._stores = (self.register(n) for n in range(3))
        groups: dict[str, Handler] = {
            _VIEWS: self.alias,
            "tt.splat arith.constant": self._uniform,
            "arith.andi": self._and,
            "tt.make_range": self._range,
            "tt.get_program_id": lambda op: self.bind(op, self.block_ids[_axis(op)]),
            "tt.get_num_programs": lambda op: self.bind(op, self.grid[_axis(op)]),
            "tt.addptr ttg.memdesc_index": self._add_pointer,
            "ttg.convert_layout": self._convert,
            "ttg.local_alloc": partial(self._allocate, "shared"),
            "ttng.tmem_alloc": partial(self._allocate, "tmem"),
            "ttg.global_scratch_alloc": lambda op: self.bind(op, self._new_address()),
            "tt.load": self._load,
            "tt.store tt.atomic_rmw tt.atomic_cas": self._store,
            "ttg.async_copy_global_to_local": self._copy,
            "ttg.async_commit_group": self._commit,
            "ttg.async_wait": lambda op: self._wait(op, self._groups, op.attribute("num")),
            "ttng.async_tma_copy_global_to_local": self._tma_load,
            "ttng.async_tma_copy_local_to_global ttng.async_tma_reduce": self._tma_store,
            "ttng.async_tma_store_wait": lambda op: self._wait_pending(op, self._stores),
            "ttng.init_barrier": partial(self._count_arrivals, "init"),
            "ttng.arrive_barrier ttng.barrier_expect": partial(self._count_arrivals, "arrive"),
            "ttng.wait_barrier": self._wait_barrier,
            "tt.dot tt.dot_scaled": self._dot,
            "ttng.warp_group_dot": self._warp_group_dot,
            "ttng.warp_group_dot_wait": lambda op: self._wait_pending(op, self._dots),
            "ttng.tc_gen5_mma ttng.tc_gen5_mma_scaled": self._tcgen05_dot,
            "ttng.tc_gen5_commit": lambda op: self._after_dots(op, *self.read(op)[:2]),
            "ttg.warp_specialize": self._partitions,
        }
        self.handle(groups)

    def lower_block(self) -> list[KernelOp]:
        given, elements = self.overrides.arguments, self.overrides.elements
        for name, text in self.kernel.arguments.items():
            if "!tt." in text:
                self.scope[name] = self._pointer(name)
            elif name in elements:
                cause = f"{name} is a scalar, and has no elements"
                raise MetError(cause, field="--arg", fix=f"write it as --arg {name}=N")
            else:
                self.scope[name] = register = self.register(given.get(name, name))
                if name in given:
                    self._constants[register] = given[name]
                else:
                    self.missing[register] = name
        self.arguments = set(self.scope.values())
        with self.nested() as body:
            self.region(self.kernel.blocks)
            for channel in (self._groups, self._dots, self._stores):
                self.emit(
                    Wait(channel, self.zero, True, self.one, self.place(self.kernel.op, "wait"))
                )
        return body

    def _pointer(self, name: str) -> int:
        """A pointer argument, with the scalars behind it that `--arg` gives."""
        base = len(self.registers) * _ALLOCATION_SPACING_BYTES
        pointer = self._new_address()
        cells, default = self.overrides.elements.get(name, {}), self.overrides.arguments.get(name)
        if default is None and cells:
            default = sum(cells.values()) // len(cells)
            text = f"Any element of {name} that --arg does not give is taken to be {default:,}."
            fix = f"Set the others with --arg {name}=N."
            self.findings.append(Finding("elements_assumed", "assumed", text, fix))
        if default is not None:
            # The register that holds the default also numbers the buffer.
            self._defaults[name] = buffer = self.register(default)
            self.memory[buffer] = {base + index: value for index, value in cells.items()}
        self._pointees[pointer] = name
        return pointer

    def region(self, blocks: list[MlirBlock], index: int = 0) -> list[int]:
        # Each pass through a region stores what it spills and loads it again, through L2.
        if ops := [op for op in blocks[index].ops if op.line in self._spills]:
            worst = max(ops, key=lambda op: self._spills[op.line])
            time_ns = 2 * self._spills[worst.line] / self.sm.l2_bytes_per_cycle / self.sm.clock_ghz
            work = replace(self.place(worst, "spills"), unit_ns=(("spill", time_ns),))
            self.emit(Priced((Task("spills", COMPUTE, ceil(time_ns), work=work),)))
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

    def carrying(self, first: int) -> int:
        register = self.register(0)
        self._strides[register] = self._strides.get(first, ())
        return register

    def scalar(self, operation: str, left: int, right: int) -> int:
        result = super().scalar(operation, left, right)
        strides = [self._strides.get(register, ()) for register in (left, right)]
        constant = self._constants.get(left if strides[1] else right)
        self._strides[result] = combined(operation, strides[0], strides[1], constant)
        if operation == "add" and left in self._pointees:
            self._pointees[result] = self._pointees[left]
        return result

    def choose(self, condition: int, chosen: int, otherwise: int) -> int:
        result = super().choose(condition, chosen, otherwise)
        self._strides[result] = self._strides.get(chosen) or self._strides.get(otherwise, ())
        return result

    def cost(self, op: MlirOp) -> bool:
        if (units := issued_by("ttgir", op.name)) is not None:
            self._charge_tile(op, next(iter(units), ""))
        return units is not None

    def cost_unknown(self, op: MlirOp) -> None:
        self._charge_tile(op, "vector")

    def _charge_tile(self, op: MlirOp, unit: str) -> None:
        operands, sm = self.read(op), self.sm
        tile = max(shapes(op.text), key=lambda each: each.bytes, default=MlirType("", (), "i32"))
        cycles = {
            "vector": tile.elements / sm.vector_lanes,
            "special": tile.elements / sm.special_lanes,
            "shared": tile.bytes * self._tensor_cores.readers(op) / sm.shared_bytes_per_cycle,
            "tmem": tile.bytes / sm.tensor_memory_bytes_per_cycle,
        }
        if tile.element in ("i1", "i32", "i64") and any(map(self._strides.get, operands)):
            cycles["vector"] *= 2 / _ACCESS_BYTES  # Only the first index of an access is needed.
        if unit:
            self.charge(op, unit, ceil(cycles[unit]) / sm.clock_ghz)
        self.define(op)

    def _new_address(self) -> int:
        return self.register(len(self.registers) * _ALLOCATION_SPACING_BYTES)

    def _transfer(self, op: MlirOp, tile: MlirType, where: list[int], *, stores: bool) -> Task:
        """A copy, as if its block were alone. `where` is its pointer, or its coordinates."""
        element_bytes, sm = ceil(tile.bits / 8), self.sm
        if "tma" in op.name:
            runs, run_bytes = tile.elements // tile.dims[-1], tile.dims[-1] * element_bytes
        else:
            strides = self._strides.get(where[0], ())
            runs, run_bytes = contiguous_runs(strides, tile.elements, element_bytes)
        if runs * run_bytes >= 2 * tile.bytes >= _SMALL_TILE_BYTES:
            self.uncoalesced.append((runs * run_bytes, tile.bytes, op.line))
        if not stores:
            self.loads[op.line] = where
        l2_ns = runs * run_bytes / (sm.l2_bytes_per_cycle * sm.clock_ghz)
        dram_ns = runs * (run_bytes + sm.dram_run_bytes) / self.device.roofline.dram_gb_per_s
        work = replace(
            self.place(op, "store" if stores else "load"),
            loaded_bytes=0 if stores else tile.bytes,
            stored_bytes=tile.bytes if stores else 0,
            unit_ns=(("dram", dram_ns), ("l2", l2_ns)),
        )
        # A partition's stores must not hold up the loads that another has issued since.
        stream = f"{DMA} out" if stores and self.specialised else DMA
        return Task("copy", stream, ceil(l2_ns), (ISSUE.name,), work=work)

    def _issue(self, op: MlirOp, task: Task, when: int) -> None:
        run = Priced((ISSUE, task))
        self.emit(run if when == self.one else Branch(when, ([run], []), ((), ()), op.line))

    def _uniform(self, op: MlirOp) -> None:
        """A tensor whose elements are all equal can serve as a mask for the whole tile."""
        (self.alias if op.name == "tt.splat" else self.constant)(op)
        register = self.scope[op.results[0]]
        self._masks[register] = register
        if op.name == "arith.constant" and isinstance(value := self.registers[register], int):
            self._constants[register] = value

    def _range(self, op: MlirOp) -> None:
        self.bind(op, register := self.register(op.attribute("start") or 0))
        self._strides[register] = ((1, shapes(op.text)[0].elements),)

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

    def _allocate(self, unit: str, op: MlirOp) -> None:
        self._charge_tile(op, unit if op.operands else "")
        self.define(op, [self._new_address() for _ in op.results])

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
        tile = _tile(op)
        task = replace(self._transfer(op, tile, [pointer], stores=False), name=f"load {op.line}")
        self._issue(op, task, self._when(op, rest[:1]))
        (result,) = self.define(op)
        self._arriving[result] = task.name
        if tile.dims and tile.element in ("i32", "i64"):
            self._strides[result] = ((FAR, tile.elements),)  # Loaded indices may lie anywhere.
        elif not tile.dims and (name := self._pointees.get(pointer)):
            if (default := self._defaults.get(name)) is not None:
                self.out.append(ScalarLoad(result, default, pointer, default))
            else:
                self.missing[result] = name

    def _store(self, op: MlirOp) -> None:
        operands = self.read(op)
        mask = operands[2:3] if op.name != "tt.atomic_cas" else []
        self._issue(op, self._transfer(op, _tile(op), operands, stores=True), self._when(op, mask))
        self.define(op)

    def _copy(self, op: MlirOp) -> None:
        pointer, _, *rest = self.read(op)
        task = self._transfer(op, _tile(op), [pointer], stores=False)
        self._issue(op, task, self._when(op, rest[:1]))
        self.define(op)

    def _commit(self, op: MlirOp) -> None:
        """Copies finish in order, so a group is ready when a marker behind them is."""
        self._start(op, self._groups, Task("", DMA, 0, work=self.place(op, "load")), self.one)
        self.define(op)

    def _start(self, op: MlirOp, channel: int, task: Task, when: int) -> None:
        self.emit(Start(channel, self.zero, self.zero, lambda _: task, when, op.line))

    def _wait(self, op: MlirOp, channel: int, keep: int | None, when: int | None = None) -> None:
        when = self.one if when is None else when
        self.emit(Wait(channel, self.register(keep or 0), True, when, self.place(op, "wait")))
        self.charge(op, "barrier", self.sm.barrier_cycles / self.sm.clock_ghz)
        self.define(op)

    def _wait_pending(self, op: MlirOp, channel: int) -> None:
        self._wait(op, channel, op.attribute("pendings"))

    def _signal(self, op: MlirOp, kind: str, step: tuple[int, int], task: Task, when: int) -> None:
        """A step on a barrier between partitions: its address, and a count or a phase."""

        def make(address: int, amount: int) -> Signal:
            return Signal(f"barrier {address:x}", (task,), kind, amount=amount)

        self.emit(Priced((ISSUE,)), Mark(step, make, when, op.line))

    def _count_arrivals(self, kind: str, op: MlirOp) -> None:
        barrier, *predicate = self.read(op)
        if self.specialised:
            count = 1 if "expect" in op.name else int(re.findall(r", (\d+)", op.text)[0])
            step, marker = (
                (barrier, self.register(count)),
                Task("", COMPUTE, 0, work=Work("barrier")),
            )
            self._signal(op, kind, step, marker, self._when(op, predicate))

    def _on_barrier(self, op: MlirOp, barrier: int, task: Task, arrivals: int, when: int) -> None:
        if self.specialised:
            self._signal(op, "arrive", (barrier, arrivals), task, when)
        else:
            self._start(op, barrier, task, when)

    def _wait_barrier(self, op: MlirOp) -> None:
        barrier, phase, *predicate = self.read(op, values(op.text.partition(" deps ")[0]))
        if self.specialised:
            task = Task("wait", COMPUTE, 1, work=self.place(op, "wait"))
            self._signal(op, "wait", (barrier, phase), task, self._when(op, predicate))
        else:
            self._wait(op, barrier, 0, self._when(op, predicate))

    def _tma_load(self, op: MlirOp) -> None:
        *where, _, barrier, predicate = self.read(op)
        task = self._transfer(op, shapes(op.text)[-1], where, stores=False)
        self._on_barrier(op, barrier, task, self.zero, self._when(op, [predicate]))

    def _tma_store(self, op: MlirOp) -> None:
        task = self._transfer(op, shapes(op.text)[-1], [], stores=True)
        self._start(op, self._stores, task, self.one)

    def _partitions(self, op: MlirOp) -> None:
        """Lower the partitions one after another. `partitions.merged` runs them side by side."""
        captured = self.read(op)
        headers = re.findall(r"partition\d+\((.*?)\) num_warps", op.text)
        for number, header in enumerate(headers, 1):
            outer = self.scope, self._groups, self._dots, self._stores
            self.scope = dict(zip(values(header), captured, strict=True))
            self._groups, self._dots, self._stores = (self._new_address() for _ in range(3))
            self.emit(Priced((Signal("", (), "enter", amount=number),)))
            self.region(op.regions[number])
            self.scope, self._groups, self._dots, self._stores = outer
        self.emit(Priced((Signal("", (), "enter"),)))
        results = self.region(op.regions[0])
        self.emit(Priced((Signal("", (), "join"),)))
        self.define(op, results)

    def _dot(self, op: MlirOp) -> None:
        self.read(op)
        result, layout = shapes(op.text)[-1], op.text.rpartition("->")[2]
        if "#blocked" in layout or result.bits == 64:
            # Exact FP32 runs on the vector lanes. So, at best, does FP64.
            flops = 2 * shapes(op.text)[0].elements * result.dims[-1]
            flops_per_ns = 2 * self.sm.vector_lanes * self.sm.clock_ghz
            self.peak_tflops = max(self.peak_tflops, flops_per_ns * self.device.sms / 1e3)
            self.charge(op, "vector", flops / flops_per_ns / self.sm.sustained_matmul)
        else:
            flops, time_ns = self._tensor_cores.multiply(op, result)
            self.charge(op, "tensor", time_ns / self.sm.mma_sync_share)
        self.charge_flops(op, flops, flops)
        self.define(op)

    def _warp_group_dot(self, op: MlirOp) -> None:
        self.read(op)
        left, *_, result = shapes(op.text)
        layout = "".join(re.findall(r"#\w+", op.text.rpartition("->")[2])[:1])
        left_reads = self._tensor_cores.warps(layout)[1] if left.kind == "memdesc" else 0
        task = self._tensor_cores.task(op, result, _WARP_GROUP_ROWS, left_reads)
        self._start(op, self._dots, task, self.one)
        # The warps feed it one instruction at a time, and do little else meanwhile.
        feeding_ns = int(task.duration_ns * self.exposed_share)
        self.emit(Priced((Task("feed", COMPUTE, feeding_ns, work=self.place(op, "feed matmul")),)))
        if "isAsync = true" in op.text:
            self.define(op)
        else:
            self._wait(op, self._dots, 0)

    def _tcgen05_dot(self, op: MlirOp) -> None:
        # Its operands are a, b, the accumulator, any two scales, whether to add, a predicate,
        # and then each barrier with a predicate of its own.
        operands = self.read(op)[6 if op.name.endswith("scaled") else 4 :]
        in_tensor_memory = "tensor_memory" in op.text.split("memdesc")[1]
        task = self._tensor_cores.task(
            op, shapes(op.text)[2], _TCGEN05_ROWS, int(not in_tensor_memory)
        )
        self._issue(op, task, self._when(op, operands[:1]))
        for barrier, predicate in zip(operands[1::2], operands[2::2], strict=True):
            self._after_dots(op, barrier, predicate)
        if "is_async" not in op.text and len(operands) == 1:
            self.emit(Priced((Task("use", COMPUTE, 0, (task.name,), work=self.place(op)),)))
        self.define(op)

    def _after_dots(self, op: MlirOp, barrier: int, *predicate: int) -> None:
        """Arrive on a barrier once the matmuls that were issued so far have ended."""
        latency_ns = self._tensor_cores.latency_ns
        marker = Task("", TENSOR, 0, (ISSUE.name,), latency_ns, self.place(op, "matmul"))
        self._on_barrier(op, barrier, marker, self.one, self._when(op, predicate))


def _axis(op: MlirOp) -> int:
    number = op.attribute("axis")
    return "xyz".index(op.text.strip()[0]) if number is None else number


def _tile(op: MlirOp) -> MlirType:
    """What the op's first pointer, or tensor of pointers, points at."""
    scalar = re.search(r"!tt\.ptr<(\w+)", op.text)
    return next(iter(shapes(op.text)), MlirType("", (), scalar[1] if scalar else "i32"))
