"""What a matmul of a TTGIR dump costs on one multiprocessor's tensor cores."""

import re
from math import ceil

from msgspec.structs import replace

from met.errors import MetError
from met.hardware.cores import Multiprocessor
from met.kernelsim.frontends.builder import ProgramBuilder
from met.kernelsim.frontends.mlir import MlirOp, MlirType, shapes
from met.kernelsim.machine import ISSUE
from met.timeline.stream import TENSOR, Task

_NEEDS_FAMILY = {"ttng.warp_group": "wgmma", "ttng.tc_gen5": "tcgen05"}


class TensorCores:
    def __init__(self, builder: ProgramBuilder, sm: Multiprocessor) -> None:
        self._builder, self.device, self.sm = builder, builder.device, sm
        self.latency_ns = round(sm.matmul_latency_cycles / sm.clock_ghz)

    def readers(self, op: MlirOp) -> int:
        """How many warps each read the same part of a matmul's operand from shared memory."""
        operand = re.search(r"opIdx = ([01]), parent = (#\w+)", op.text.rpartition("->")[2])
        return self.warps(operand[2])[1 - int(operand[1])] if operand else 1

    def warps(self, layout: str) -> tuple[int, int]:
        """A layout's warps along the rows, and along the columns."""
        text = self._builder.module.aliases.get(layout, "")
        found = re.search(r"warpsPerCTA = \[(?:\d+, )*(\d+), (\d+)\]", text)
        return (int(found[1]), int(found[2])) if found else (1, 1)

    def multiply(self, op: MlirOp, result: MlirType) -> tuple[int, float]:
        """A matmul's FLOPs, and its time in ns on one multiprocessor's tensor cores."""
        for prefix, family in _NEEDS_FAMILY.items():
            if op.name.startswith(prefix) and self.device.mma_family != family:
                raise MetError(
                    f"{op.name} needs {family}, which {self.device.id} does not have",
                    line=op.line,
                    fix="name a GPU of the kind that this was compiled for",
                )
        left = shapes(op.text)[0]
        flops = 2 * left.elements * result.dims[-1]
        peak = {"i8": "int8", "f8": "fp8", "f1": "fp16"}.get(left.element[:2], "bf16")
        if scaled := re.search(r"lhs = (\w+) rhs = (\w+)", op.text):
            flops *= 2 if scaled[1] == "e2m1" else 1  # Each byte holds two FP4 values.
            narrow = "mxfp4" if scaled[1] == scaled[2] == "e2m1" else "fp8"
            peak = "bf16" if "16" in scaled[0] else narrow
        tflops = self._builder.matmul_tflops(peak, left) * self.sm.sustained_matmul
        return flops, flops * self.device.sms / tflops / 1e3

    def task(self, op: MlirOp, result: MlirType, rows: int, left_reads: int) -> Task:
        """An asynchronous matmul, in instructions of `rows` rows that each read the right side."""
        flops, time_ns = self.multiply(op, result)
        left, right, *_ = shapes(op.text)
        instructions = ceil(result.dims[-2] / rows)
        padding = instructions * rows / result.dims[-2]
        read_bytes = left.bytes * left_reads + right.bytes * instructions
        shared_ns = read_bytes / self.sm.shared_bytes_per_cycle / self.sm.clock_ghz
        work = replace(
            self._builder.place(op, "matmul"), flops=flops, padded_flops=round(flops * padding)
        )
        work = replace(work, unit_ns=(("tensor", time_ns * padding), ("shared", shared_ns)))
        duration_ns = ceil(max(time_ns * padding, shared_ns))
        return Task("matmul", TENSOR, duration_ns, (ISSUE.name,), self.latency_ns, work)
