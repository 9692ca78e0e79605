"""How fast kernels are priced: a table's rows by `met cost predict`, and a plan's calls."""

import tempfile
import time
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet

from met.cost.kernel_call import KernelCall
from met.cost.kernel_library import KernelLibrary
from met.cost.kernel_pricer import KernelPricer
from met.hardware.registry import load_registry
from met.tree import Tree
from tools.bench.harness import MET, SHARED, Result, timed

ROWS_PER_S = 100_000
CALL_US = 100


def measure() -> list[Result]:
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("gemm", "moe"):
            parquet, csv = SHARED / f"measurements/kernels/{name}.parquet", Path(scratch, "in.csv")
            table = pyarrow.parquet.read_table(parquet)
            pyarrow.csv.write_csv(table, csv)
            for path in (parquet, csv):
                timing = timed(
                    MET, "cost", "predict", path, "--out", Path(scratch, "o.csv"), runs=1
                )
                rate = len(table) / timing.seconds
                results.append(
                    Result(
                        f"cost predict, {name}{path.suffix}",
                        f"{rate:,.0f} rows/s, {timing.peak_mb:.0f} MB",
                        f"{ROWS_PER_S:,} rows/s",
                        rate >= ROWS_PER_S,
                    )
                )
    call_us = _call_us()
    return [
        *results,
        Result("one new kernel call", f"{call_us:.0f} us", f"{CALL_US} us", call_us <= CALL_US),
    ]


def _call_us() -> float:
    registry = load_registry(Tree())
    pricer = KernelPricer(
        KernelLibrary.of_tree(Tree(), registry), registry.device("h100-sxm"), "vllm"
    )
    calls = [KernelCall("gemm", m=rows, n=4096, k=4096) for rows in range(1, 5001)]
    calls += [
        KernelCall("attention_decode", heads=32, kv_heads=8, batch=32, kv_tokens=tokens)
        for tokens in range(1, 5001)
    ]
    start = time.process_time()
    for call in calls:
        pricer.price(call)
    return (time.process_time() - start) / len(calls) * 1e6
