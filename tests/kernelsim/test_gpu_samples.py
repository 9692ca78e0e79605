"""Real Triton dumps, against Triton and ptxas, hand arithmetic and published timings."""

import pytest

from met.cost.dump_model import FILE_NAME
from met.kernelsim.kernel import simulate
from met.tree import BUILT_IN
from tools.accuracy.sim import ATTENTION, attention_tflops, compiled_dumps, tiling_scores
from tools.calibration import sim as fit

DEVICES = {"80": "a100-sxm-80", "89": "rtx-4090", "90": "h100-sxm", "100": "b200"}
FLOPS = 2 * 4096**3


@pytest.mark.parametrize("name", compiled_dumps())
def test_shared_memory_and_spills_agree_with_the_compiler(registry, name):
    built = compiled_dumps()[name]
    result = simulate(built["ttgir"], registry.device(DEVICES[name.split("_")[1]]), grid=(1,))
    assert result.resources.shared_bytes == built["shared_bytes"]
    spills = "register_spill" in [finding.code for finding in result.findings]
    assert spills == (built["spilled_bytes"] > 0)
    assert min(result.resources.registers, 255) == pytest.approx(built["registers"], rel=0.3)
    assert result.launchable is not None


@pytest.mark.parametrize(("name", "device", "published_tflops"), ATTENTION)
def test_attention_is_within_a_quarter_of_its_published_speed(name, device, published_tflops):
    assert attention_tflops(name, device)[0] == pytest.approx(published_tflops, rel=0.25)


def test_tilings_of_a_shape_that_the_fit_did_not_see_are_ranked_and_timed_well(shared):
    scores = tiling_scores(fit.fitted()[1])
    assert scores.mean_regret < 0.08
    assert scores.median_error < 0.10
    # As a control, the roofline cannot tell the tilings apart.
    assert tiling_scores([result.roofline_ns for result in fit.tilings()[1]]).mean_regret > 0.08


def test_the_shipped_fit_is_the_one_that_the_tilings_give(shared):
    assert fit.refit()[FILE_NAME] == (BUILT_IN / "calibration" / FILE_NAME).read_text()


@pytest.fixture
def sim(met, shared):
    def run(name, device, grid, *args):
        options = [word for arg in args for word in ("--arg", arg)]
        path = shared / f"faults/{name}.ttgir"
        return met(
            "sim", path, "--device", device, "--grid", grid, *options, "--format", "json"
        ).json

    return run


@pytest.mark.parametrize(
    ("name", "device", "needed", "limit"),
    [("mm80_smem", "a100-sxm-80", 524_288, 166_912), ("mm89_smem", "rtx-4090", 147_456, 99 << 10)],
)
def test_too_much_shared_memory_cannot_launch(sim, name, device, needed, limit):
    found = sim(name, device, 256)
    assert (found["launchable"], found["total_ns"]) == (False, None)
    assert all(f"{size:,}" in found["findings"][0]["text"] for size in (needed, limit))


def test_a_tile_that_spills_is_slower_than_one_that_does_not(sim):
    found = sim("mm90_spill", "h100-sxm", 256)
    assert "register_spill" in [finding["code"] for finding in found["findings"]]
    assert (
        found["total_ns"] > 1.5 * sim("../kernel-ir/sm90/matmul", "h100-sxm", "32,32")["total_ns"]
    )


def test_exact_fp32_runs_at_the_vector_peak(sim):
    found = sim("mm90_ieee", "h100-sxm", 4096)
    assert found["total_ns"] > found["roofline_ns"] == pytest.approx(FLOPS / 67e3, rel=0.01)


@pytest.mark.parametrize(
    ("name", "device", "tflops"), [("fp4_100", "b200", 9000), ("fp4_120", "rtx-5090", 1676)]
)
def test_a_scaled_matmul_counts_its_flops_at_the_fp4_peak(sim, name, device, tflops):
    found = sim(name, device, "32,32")
    assert (found["flops"], found["unknown_ops"]) == (FLOPS, [])
    assert found["roofline_ns"] == pytest.approx(FLOPS / tflops / 1e3, abs=1)


def test_b200_matmuls_are_near_the_libraries_with_and_without_specialised_warps(sim):
    specialised = sim("tma100_ws1_p1", "b200", 148, "M=4096", "N=4096", "K=4096")
    assert "barrier_unmet" not in [finding["code"] for finding in specialised["findings"]]
    for found in (specialised, sim("mm100", "b200", 512)):
        assert (found["flops"], found["unknown_ops"]) == (FLOPS, [])
        assert 90_000 < found["total_ns"] < 135_000


def test_attention_on_b200_is_no_slower_than_on_h100(sim):
    assert sim("attn100_d128", "b200", "32,128")["total_ns"] < 1_920_000


def test_a_strided_copy_takes_several_times_as_long(sim):
    plain, strided = (sim(f"copy_s{stride}", "h100-sxm", 65536) for stride in (1, 32))
    assert strided["total_ns"] > 3 * plain["total_ns"]
    for found, flagged in ((plain, False), (strided, True)):
        assert ("uncoalesced" in [finding["code"] for finding in found["findings"]]) == flagged


def test_each_paged_sequence_has_its_own_length(sim):
    def pages(*args):
        return (sim("paged", "h100-sxm", 1024, *args)["loaded_bytes"] - 1024 * 4) / (4096 + 8)

    assert pages("L[0]=256") == 1024 * 256
    assert pages("L[0]=256", "L=1") == 256 + 1023
    assert pages(f"L={list(range(1024))}") == 1023 * 1024 / 2


def test_a_vector_of_unknown_size_is_refused_with_its_line(met, shared):
    outcome = met("sim", shared / "faults/dynamic-dim.mlir", "--device", "tpu-v6e")
    assert outcome.refused("dynamic-dim.mlir:44")
