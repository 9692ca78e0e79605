"""`met sim` on long loops and large dumps, and the time of one planned step."""

import gzip
import re
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path

from met.sim.step import COMPUTE, LAUNCH, Repeat, Task, time_step
from tools.bench.harness import MET, SHARED, Result, timed

SAMPLES = SHARED / "kernel-ir"


def measure() -> Iterator[Result]:
    step_us = _step_us()
    yield Result("time a step of 40 tasks", f"{step_us:.0f} us", "under 100 us", step_us < 100)
    if not SAMPLES.is_dir():
        yield Result("met sim", "not run", "needs ../shared/kernel-ir", False)
        return

    looped = (MET, "sim", SAMPLES / "mosaic/dma_double.mlir", "--device", "tpu-v6e", "--arg")
    few, many = (timed(*looped, f"c128_i32={trips}").seconds for trips in (10**3, 10**9))
    yield Result("sim, 10^9 trips over 10^3", f"{many / few:.2f}x", "under 2x", many < 2 * few)

    largest = SAMPLES / "v5e/matmul_4096_large.llo.mlir.gz"
    once = timed(MET, "sim", largest, "--device", "tpu-v5e")
    yield Result("sim, largest LLO", f"{once.seconds:.2f} s", "under 1.5 s", once.seconds < 1.5)
    yield Result("sim, largest LLO", f"{once.peak_mb:.0f} MB", "under 300 MB", once.peak_mb < 300)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tenfold.mlir")
        path.write_text(_tenfold(gzip.decompress(largest.read_bytes()).decode()))
        ratio = timed(MET, "sim", path, "--device", "tpu-v5e", runs=3).seconds / once.seconds
    yield Result("sim, ten times the text", f"{ratio:.1f}x", "at most 12x", ratio <= 12)


def _step_us() -> float:
    layer = [
        task
        for n in range(15)
        for task in (Task(f"go{n}", LAUNCH, 5000), Task(f"op{n}", COMPUTE, 9000 + n, (f"go{n}",)))
    ]
    step = [*(Task(f"head{n}", COMPUTE, 7000) for n in range(10)), Repeat(61, layer)]
    seconds = timeit.repeat(lambda: time_step(step), timer=time.process_time, number=200)
    return min(seconds) / 200 * 1e6


def _tenfold(text: str) -> str:
    """The same kernel with its body ten times over, each copy under names of its own."""
    lines = text.splitlines(keepends=True)
    end = next(index for index, line in enumerate(lines) if line.strip().startswith("return"))
    body = "".join(lines[2:end])
    copies = (re.sub(r"%(\d+)", rf"%c{copy}_\1", body) for copy in range(10))
    return "".join([*lines[:2], *copies, *lines[end:]])
