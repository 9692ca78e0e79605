"""Run a Triton kernel's grid on a GPU: its limits, its share of memory, and its waves."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil, fsum, prod

from msgspec import Struct
from msgspec.structs import astuple, replace

from met.errors import MetError
from met.findings import Finding
from met.formats import ceil_div
from met.hardware.cores import Multiprocessor
from met.kernelsim.frontends.builder import KernelJob
from met.kernelsim.frontends.strides import SECTOR_BYTES
from met.kernelsim.frontends.triton import Triton
from met.kernelsim.partitions import merged
from met.kernelsim.program import KernelIr
from met.kernelsim.resolver import resolve
from met.kernelsim.resources import Liveness, Resources, launch_findings, resources_of
from met.kernelsim.thread_blocks import BLOCK, block_kinds, dram_shares, last_sm, with_tasks
from met.timeline.stream import DMA, Task, TaskGroup, stored_tasks

# These are assumed. Of L2, a kernel can count on this share, as its two halves each hold a copy.
_USABLE_L2 = 0.5
# Up to this many blocks that share a tile run in step, so that they all wait for DRAM.
_BLOCKS_IN_STEP = 4


class Spread(Struct, frozen=True):
    blocks: int
    sms: int  # that get a block
    resident_blocks: int


class GpuRun:
    """`items` are the tasks of the multiprocessor that ends last. The totals are the grid's."""

    def __init__(self, job: KernelJob, given: Sequence[int] | None) -> None:
        if given is None or len(given) > 3:
            raise MetError(
                "does not hold its launch grid, of up to three axes",
                fix="pass it, for example --grid 32,32",
            )
        self.device, self.sm = job.device, job.device.multiprocessor or Multiprocessor()
        self.grid, blocks = (*given, 1, 1)[:3], prod(given)
        live = Liveness(job)
        self.resources = needs = resources_of(live, self.sm)
        spills = {
            line: 4 * needs.threads * (registers - needs.register_limit)
            for line, registers in live.registers_by_line.items()
            if registers > needs.register_limit
        }
        self.lowering = lowering = Triton(job, self.sm, self.grid, spills)
        body = lowering.lower_block()
        self._block = KernelIr(lowering.registers, body)
        self.findings = list(self._limits(job, needs, live))
        resident = min(needs.resident_blocks, ceil_div(blocks, job.device.sms))
        self.spread = Spread(blocks, min(job.device.sms, blocks), resident)

        axes = zip(lowering.block_ids, lowering.grid, (BLOCK, "row", "plane"), strict=True)
        for index, bound, trip in axes:
            body = [lowering.counting("grid", index, bound, body, trip)]
        resolved = resolve(KernelIr(lowering.registers, body, lowering.memory, lowering.missing))
        self.notes = resolved.notes
        kinds = block_kinds(resolved.items)
        # What each distinct task does, and how often the whole grid runs it.
        tasks = (pair for kind, count in kinds.items() for pair in stored_tasks([kind], count))
        self.works = [(task.work, times) for task, times in tasks if task.work.counts]
        shares = self._miss_shares()
        self.dram_ns = self._dram_bytes(shares) / job.device.roofline.dram_gb_per_s
        # In a last wave that is part full, each block has more of the bandwidth.
        sharers = blocks / ceil_div(blocks, job.device.sms)
        price = partial(self._priced, shares, sharers)
        priced = {kind: with_tasks(self._in_order(kind), price) for kind in kinds}
        self.items = last_sm(resolved.items, priced, job.device.sms, resident)

    def total(self, field: str) -> int:
        return sum(getattr(work, field) * count for work, count in self.works)

    def _in_order(self, block: TaskGroup) -> TaskGroup:
        if not self.lowering.specialised:
            return block
        ordered, every_wait_met = merged(block)
        if not every_wait_met:
            text = "A partition waits on a barrier that no op known to met signals, and was let by."
            self.findings.append(Finding("barrier_unmet", "assumed", text))
        return ordered

    def _miss_shares(self) -> dict[int, float]:
        """Blocks share tiles within a wave, and across as many waves as fit in L2."""
        lowering, (blocks, sms, resident) = self.lowering, astuple(self.spread)
        sample = partial(
            dram_shares, self._block, lowering.loads, lowering.block_ids, lowering.arguments
        )
        running = min(sms * resident, blocks)
        shares = sample(self.grid, running)
        l2_bytes = (self.device.l2_mb or 0) * 2**20 * _USABLE_L2
        cached_blocks = min(int(l2_bytes * blocks / max(self._dram_bytes(shares), 1)), blocks)
        return sample(self.grid, cached_blocks) if cached_blocks > running else shares

    def _dram_bytes(self, shares: dict[int, float]) -> float:
        return fsum(
            (work.loaded_bytes * shares.get(work.line, 1) + work.stored_bytes) * count
            for work, count in self.works
        )

    def _priced(self, shares: dict[int, float], sharers: float, task: Task) -> Task:
        """A copy, at this multiprocessor's share of DRAM's bandwidth."""
        if not task.stream.startswith(DMA):
            return task
        sm, work = self.sm, task.work
        # A marker for a group of copies has no share of its own, and waits for the slowest.
        share = shares.get(work.line, max(shares.values(), default=1))
        missing = min(share * _BLOCKS_IN_STEP, 1)
        if work.stored_bytes or 0 < work.loaded_bytes < SECTOR_BYTES:
            share, missing = 1, 0  # A store ends in L2, and a scalar is found there.
        latency_ns = round(sm.l2_latency_ns + missing * (sm.dram_latency_ns - sm.l2_latency_ns))
        if not work.unit_ns:
            return replace(task, latency_ns=latency_ns)
        (_, alone_ns), l2 = work.unit_ns
        work = replace(work, unit_ns=(("dram", dram_ns := alone_ns * share * sharers), l2))
        duration_ns = max(task.duration_ns, ceil(dram_ns / sm.sustained_dram))
        return replace(task, duration_ns=duration_ns, latency_ns=latency_ns, work=work)

    def _limits(self, job: KernelJob, needs: Resources, live: Liveness) -> Iterator[Finding]:
        device = self.device
        if device.multiprocessor is None:
            text = f"The limits of a multiprocessor of {device.id} are not known."
            yield Finding("limits_unknown", "unknown", text, "Give it a `multiprocessor` table.")
        else:
            yield from launch_findings(live, self.sm, self.grid)
        target = re.search(r'ttg\.target = "\w+:(\w+)"', " ".join(o.text for o in job.module.ops))
        if target and not re.fullmatch(rf"(sm_)?{target[1]}[af]?", device.arch):
            text = f"It was compiled for {target[1]}, and the device is {device.arch}."
            yield Finding("other_target", "assumed", text, f"Dump it for {device.arch}.")
        if needs.registers > needs.register_limit:
            text = (
                f"It spills registers: a thread needs about {needs.registers:,}, "
                f"and can have {needs.register_limit}."
            )
            yield Finding("register_spill", "assumed", text, "Use smaller tiles, or more warps.")
        for moved, used, line in sorted(self.lowering.uncoalesced)[-1:]:
            text = f"Line {line} is not coalesced: it moves {moved:,} B to use {used:,} B."
            fix = "Give neighbouring threads neighbouring addresses."
            yield Finding("uncoalesced", "info", text, fix)
        if live.cluster_blocks > 1:
            text = f"Each cluster of {live.cluster_blocks} blocks is timed as one block on one SM."
            yield Finding("cluster", "assumed", text)
