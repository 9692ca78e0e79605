"""`met sim` on long loops and large dumps."""

import gzip
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.bench.harness import MET, SHARED, Result, timed

SAMPLES = SHARED / "kernel-ir"


def measure() -> Iterator[Result]:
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


def _tenfold(text: str) -> str:
    """The same kernel with its body ten times over, each copy under names of its own."""
    lines = text.splitlines(keepends=True)
    end = next(index for index, line in enumerate(lines) if line.strip().startswith("return"))
    body = "".join(lines[2:end])
    copies = (re.sub(r"%(\d+)", rf"%c{copy}_\1", body) for copy in range(10))
    return "".join([*lines[:2], *copies, *lines[end:]])
