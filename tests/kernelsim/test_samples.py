"""Real dumps, against their true work and the published timings in ../shared/kernel-ir."""

import json
from functools import cache

import pytest

from met.commands.sim.dumps import read_dump
from met.hardware.registry import load_registry
from met.kernelsim.kernel import simulate
from met.timeline.events import counted
from met.tree import Tree

TRUE_WORK = {  # FLOPs and HBM bytes, computed from the shapes
    "matmul_tiled": (17_179_869_184, 75_497_472),
    "matmul_4096_small": (137_438_953_472, 2_181_038_080),
    "matmul_4096_large": (137_438_953_472, 436_207_616),
    "dma_double": (17_179_869_184, 67_895_296),
    "dma_single": (17_179_869_184, 67_895_296),
    "flash_attention": (2_147_483_648, 4_194_304),
    "softmax_rows": (0, 67_108_864),
    "ragged_sum": (0, 131_072 * 38 + 12),
}
SMALL = [name for name in TRUE_WORK if "4096" not in name]
CASES = [
    *((folder, name) for folder in ("mosaic", "v6e") for name in SMALL),
    *((chip, "dma_double") for chip in ("v4", "v5e", "v7x")),
    ("v5e", "matmul_4096_small"),
    ("v5e", "matmul_4096_large"),
]


@pytest.fixture(scope="module")
def sample(shared):
    @cache
    def run(folder, name):
        (path,) = (shared / "kernel-ir" / folder).glob(f"{name}*.mlir*")
        args = {"arg0[0]": 37} if name == "ragged_sum" else {}
        device = load_registry(Tree()).device("tpu-" + folder.replace("mosaic", "v6e"))
        return simulate(read_dump(path), device, args)

    return run


@pytest.mark.parametrize(("folder", "name"), CASES)
def test_work_is_exact_no_op_is_unknown_and_nothing_beats_its_roofline(
    sample, registry, folder, name
):
    result = sample(folder, name)
    flops, hbm_bytes = TRUE_WORK[name]
    assert (result.analysis.flops, result.analysis.dma_bytes) == (flops, hbm_bytes)
    assert result.analysis.padded_flops == flops * (2 if name == "flash_attention" else 1)
    assert result.unknown_ops == {}
    device = registry.device(result.device)
    floor_ns = max(flops / device.peak_tflops["bf16"] / 1e3, hbm_bytes / device.dram_gb_per_s)
    assert result.analysis.total_ns >= result.roofline_ns >= floor_ns


@pytest.mark.parametrize("folder", ["mosaic", "v6e"])
def test_a_second_buffer_removes_the_dma_stalls(sample, folder):
    double, single = (sample(folder, name).analysis for name in ("dma_double", "dma_single"))
    assert 35_000 <= double.total_ns <= 50_000
    assert single.total_ns >= 1.7 * double.total_ns
    more_stall_ns = single.dma_stall_ns - double.dma_stall_ns
    assert more_stall_ns == pytest.approx(single.total_ns - double.total_ns, rel=0.02)


@pytest.mark.parametrize(("name", "published_us"), [("large", 744), ("small", 11_447)])
def test_the_v5e_matmuls_match_their_published_times(sample, name, published_us):
    total_us = sample("v5e", f"matmul_4096_{name}").analysis.total_ns / 1e3
    assert total_us == pytest.approx(published_us, rel=0.15)


@pytest.mark.parametrize("name", SMALL)
def test_mosaic_and_llo_agree(sample, name):
    llo_ns = sample("v6e", name).analysis.total_ns
    assert sample("mosaic", name).analysis.total_ns == pytest.approx(llo_ns, rel=0.02)


@pytest.mark.parametrize("chip", ["v4", "v5e", "v6e", "v7x"])
def test_a_matmul_trip_is_near_the_compilers_own_schedule(sample, shared, registry, chip):
    reference = json.loads((shared / "kernel-ir/reference.json").read_text())
    scheduled = reference[f"{chip}/dma_double"]["scheduled_cycles_by_loop_depth"]["1"]
    events = counted(sample(chip, "dma_double").tree)
    busy_ns = sum(e.duration_ns * n for e, n in events if e.kind in ("COMPUTE", "STALL"))
    cycles = busy_ns / 128 * registry.device(f"tpu-{chip}").tensor_core.clock_ghz
    assert cycles == pytest.approx(scheduled, rel=0.25)


def test_the_triton_matmul_spreads_over_the_sms_and_reuses_tiles(shared, registry):
    text = read_dump(shared / "kernel-ir/sm90/matmul.ttgir")
    result = simulate(text, registry.device("h100-sxm"), grid=(32, 32))
    found = result.analysis
    assert (found.flops, found.dma_bytes) == (137_438_953_472, 2_147_483_648)
    assert (found.stored_bytes, result.unknown_ops) == (4096 * 4096 * 2, {})
    assert 139_000 <= found.total_ns <= 300_000
    assert found.total_ns >= result.roofline_ns
