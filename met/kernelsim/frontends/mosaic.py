"""Mosaic: whole-tile ops, priced by how many vector registers each tile fills."""

import re
from math import prod

from met.formats import ceil_div, round_up
from met.kernelsim.frontends.builder import KernelJob
from met.kernelsim.frontends.lowering import Handler, issued_by
from met.kernelsim.frontends.mlir import MlirOp, MlirType, every_op, shapes
from met.kernelsim.frontends.tpu import LANES, SUBLANES, WORD_BYTES, TpuLowering, remote_copy

# An exact f32 matmul splits each operand in three bf16 parts, and keeps six of the products.
_EXACT_F32_PASSES = 6


def registers(shape: MlirType) -> int:
    """Vector registers that a tile fills."""
    *outer, rows, columns = (1, 1, *shape.dims)
    return prod(outer) * ceil_div(rows, _register_rows(shape)) * ceil_div(columns, LANES)


def _register_rows(shape: MlirType) -> int:
    return SUBLANES * (32 // shape.bits if 1 < shape.bits < 32 else 1)


class Mosaic(TpuLowering):
    def __init__(self, job: KernelJob) -> None:
        super().__init__(job)
        self._sizes: dict[int, list[int]] = {}  # by view: its dimensions set at run time
        self._broadcast_from: dict[int, MlirType] = {}
        self._used = {name for op in every_op(self.module.ops) for name in op.operands}
        groups: dict[str, Handler] = {
            "tpu.matmul": self._matmul,
            "vector.multi_reduction tpu.reduce_index": self._reduce,
            "vector.broadcast": self._broadcast,
            "tpu.memref_slice": self._slice,
            "tpu.memref_squeeze tpu.memref_reshape tpu.memref_bitcast memref.cast": self.alias,
            "tpu.assume_multiple tpu.erase_memref_layout tpu.reinterpret_cast": self.alias,
            "memref.alloca tpu.sem_alloc tpu.internal_scratch": self.allocate,
            "memref.load": lambda op: self.load_scalar(op, self._element(op, self.read(op))),
            "memref.store": self._store,
            "tpu.enqueue_dma": self._enqueue,
            "tpu.wait_dma tpu.wait_dma2": self._wait,
            "tpu.region tpu.trace": self.scoped,
            "tpu.iteration_bound": self.iteration_bound,
        }
        self.handle(groups)

    def cost(self, op: MlirOp) -> bool:
        per_register = issued_by("mosaic", op.name)
        if per_register is None:
            return False
        tile = self._tile(op)
        if "store" in per_register:
            for address in self.read(op):
                self.writes(address)
        if "load" in per_register and not self._used.intersection(op.results):
            per_register = {}  # JAX loads what a store overwrites, and the compiler drops the load
        counts = {unit: count * tile for unit, count in per_register.items()}
        if op.name == "arith.divf" and (divisor := self._broadcast_from.get(self.read(op)[1])):
            counts["eup"] = counts["pop"] = registers(divisor)
        self.issue(op, counts if tile or not per_register else {"scalar": 1})
        return True

    def cost_unknown(self, op: MlirOp) -> None:
        tile = self._tile(op)
        self.issue(op, {"vector": tile} if tile else {"scalar": 1})

    def _tile(self, op: MlirOp) -> int:
        return max((registers(s) for s in shapes(op.text) if s.kind == "vector"), default=0)

    def _broadcast(self, op: MlirOp) -> None:
        self.cost(op)
        *source, _ = shapes(op.text)
        scalar = MlirType("vector", (), "f32")
        self._broadcast_from[self.scope[op.results[0]]] = source[0] if source else scalar

    def _matmul(self, op: MlirOp) -> None:
        left, *_, result = shapes(op.text)
        contracting = re.search(r"dot_dimension_numbers<\[([\d, ]*)\]", op.text)
        axes = [int(axis) for axis in contracting[1].split(",")] if contracting else [-1]
        inner = prod(left.dims[axis] for axis in axes)
        *batch, rows, columns = (1, *result.dims)
        width, register_rows = self.core.mxu_width, _register_rows(left)
        inner_tiles = ceil_div(inner, width)
        passes = _EXACT_F32_PASSES if "contract_precision<fp32>" in op.text else 1
        tiles = passes * prod(batch) * inner_tiles * ceil_div(columns, width)
        padded = 2 * round_up(rows, register_rows) * tiles * width * width
        self.multiply(op, left, 2 * result.elements * inner, padded)
        counts = {
            "latch": tiles * width // register_rows,
            "pop": registers(result) * inner_tiles * passes,
            "vector": registers(result) * max(inner_tiles * passes - 1, 0),
        }
        self.issue(op, counts, self.matmul_latency_ns)

    def _reduce(self, op: MlirOp) -> None:
        source = shapes(op.text)[0]
        listed = re.search(r"(?:\[|array<i64:|axis = )([\d, ]+)", op.text)
        axes = [int(axis) for axis in listed[1].split(",")] if listed else []
        counts = {"vector": registers(source)}
        if len(source.dims) - 1 in axes:
            rows = registers(MlirType("vector", (*source.dims[:-1], 1), source.element))
            counts |= {"xlu": rows, "pop": rows}
        self.issue(op, counts)

    def _element(self, op: MlirOp, operands: list[int]) -> int:
        """The address of `base[indices]`. Only semaphores and scalars need one, a word each."""
        address, dims = operands[0], shapes(op.text)[0].dims
        for axis, index in enumerate(operands[1 : 1 + len(dims)]):
            address = self.offset(address, index, WORD_BYTES * abs(prod(dims[axis + 1 :])))
        return address

    def _slice(self, op: MlirOp) -> None:
        operands = self.read(op)
        view = self.offset(self._element(op, operands), self.zero, 0)
        self._sizes[view] = operands[1 + len(shapes(op.text)[0].dims) :]
        self.define(op, [view])

    def _store(self, op: MlirOp) -> None:
        value, *place = self.read(op)
        self.store_scalar(op, self._element(op, place), value)

    def _bytes(self, view: int, shape: MlirType) -> int:
        size, dynamic = self.register(shape.bytes), self._sizes.get(view, [])
        for index in range(shape.dims.count(-1)):
            size = self.scalar("mul", size, dynamic[index])
        return size

    def _enqueue(self, op: MlirOp) -> None:
        operands = self.read(op)
        if len(operands) > 3:
            raise remote_copy(op)
        source, target, semaphore = operands
        size = self._bytes(source, shapes(op.text)[0])
        self.start_dma(op, [source, target], semaphore, size, size)

    def _wait(self, op: MlirOp) -> None:
        semaphore, *ends = self.read(op)[:3]
        size = self._bytes(ends[-1], shapes(op.text)[len(ends)])
        self.wait_dma(op, semaphore, size)
