"""Simulated GPU kernels against measured tilings and published attention speeds."""

import gzip
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any, NamedTuple

from met.cost.dump_model import DumpModel
from met.hardware.registry import load_registry
from met.kernelsim.kernel import simulate
from met.render.text import markdown_table
from met.tree import Tree
from tools.calibration.sim import fitted, tilings

DUMPS = Path(__file__).resolve().parents[2] / "tests/kernelsim/triton_dumps.json.gz"
# Our own kernel of the tutorial's form, the GPU, and the TFLOPS published for the tutorial's.
ATTENTION = [
    ("attention_80_128x64x64_s3_w4", "a100-sxm-80", 161),
    ("attention_90_128x64x128_s3_w8", "h100-sxm", 460),
]


class TilingScores(NamedTuple):
    median_error: float
    p90_error: float
    mean_regret: float  # how much slower than a shape's best tiling the one ranked first is
    worst_regret: float


@cache
def compiled_dumps() -> dict[str, Any]:
    return json.loads(gzip.decompress(DUMPS.read_bytes()))


def attention_tflops(name: str, device: str) -> tuple[float, float]:
    """At the simulated time and at its bound, for batch 4, 32 heads and 4,096 tokens."""
    target, model = load_registry(Tree()).device(device), DumpModel(Tree(), device, 0.1)
    result = simulate(compiled_dumps()[name]["ttgir"], target, grid=(32, 128), model=model)
    flops = result.analysis.flops
    return flops / result.total_ns / 1e3, flops / result.upper_ns / 1e3


def tiling_scores(times_ns: Sequence[float]) -> TilingScores:
    by_shape: dict[tuple[str, ...], list[tuple[float, float]]] = {}
    for dump, time_ns in zip(tilings()[0], times_ns, strict=True):
        shape = tuple(dump.path.name.split("_")[:3])
        by_shape.setdefault(shape, []).append((time_ns, dump.measured_ns))
    errors = [abs(ours / theirs - 1) for rows in by_shape.values() for ours, theirs in rows]
    # Of tilings that tie for first, the slowest is counted.
    regrets = [
        min(rows, key=lambda row: (row[0], -row[1]))[1] / min(theirs for _, theirs in rows) - 1
        for rows in by_shape.values()
    ]
    return TilingScores(median(errors), quantiles(errors, n=10)[-1], mean(regrets), max(regrets))


def section() -> str:
    times_ns = {
        "The rules alone": [result.total_ns for result in tilings()[1]],
        "Fitted, with each shape left out": fitted()[1],
    }
    header = ("Tilings", "Median error", "p90 error", "First choice over the best", "At worst")
    rows = [[name, *(f"{x:.1%}" for x in tiling_scores(ns))] for name, ns in times_ns.items()]
    speeds = []
    for name, device, published in ATTENTION:
        tflops, at_bound = attention_tflops(name, device)
        error = f"{tflops / published - 1:+.0%}"
        speeds.append([device, published, f"{tflops:.0f}", error, f"{at_bound:.0f}"])
    speed_header = ("Attention on", "Published TFLOPS", "Simulated", "Error", "At the bound")
    return f"{markdown_table(header, rows)}\n{markdown_table(speed_header, speeds)}"
