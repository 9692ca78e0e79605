"""What the fit leans on: the groups of a platform, the linearisation, and the pooling."""

import numpy as np
import pytest
from msgspec.structs import astuple, replace

import met as api
from met.calibrate.serving_model import KERNELS, PooledFit, measured_runs
from met.calibrate.serving_samples import predicted_ns
from met.cost.kernel_call import BASES
from met.measurements.replay import Replayer
from met.measurements.serving_rows import SERVING_COLUMNS, measurement_of
from met.measurements.timings import read_sheet
from met.serving.calibration import ServingFit
from met.serving.platforms import engine_release, later_eras
from met.serving.step_cost import kind_times_ns
from met.serving.step_timer import StepShape, sharing_prefixes
from tests.serving.servers import WORKSPACE, serve

HEADER = "model,device,engine,input_tokens,output_tokens,concurrency,request_rate,num_prompts"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "runs.csv"
    loads = ("1,,", "16,,48", ",8,200")
    path.write_text(
        "\n".join([HEADER, *(f"Qwen/Qwen3-8B,h100-sxm,vllm,2000,99,{x}" for x in loads)])
    )
    sheet = read_sheet(path, SERVING_COLUMNS)
    return [measurement_of(sheet, row, 0.1) for row in range(len(sheet))]


def simulated_ns(replays):
    times = [replay.estimate().times_ms for replay in replays]
    return 1e6 * np.array([[one[name] for one in times] for name in ("tpot_ms", "ttft_ms")])


@pytest.mark.parametrize(
    ("version", "date", "release"),
    [
        ("0.11.0rc1", "2026-08-01", "vllm@0.11.0"),
        ("vllm-openai:v0.18.0-cu130", "", "vllm@0.18.0"),
        ("dynamo-runtime:0.8.1", "2026-02-10", "vllm@0.14"),  # The tag is Dynamo's version.
        ("latest of 2025-05-02", "", "vllm@0.8"),
        ("nightly", "", "vllm"),
    ],
)
def test_a_runs_release_comes_from_its_version_or_its_date(version, date, release):
    assert engine_release("vllm", version, date) == release


def test_a_release_that_no_run_had_shares_its_neighbours_era():
    assert later_eras("vllm@0.13.2") == later_eras("vllm@0.11") != later_eras("vllm@0.14.0")
    assert later_eras("vllm@0.99") == later_eras("vllm") == []


def test_the_linearisation_follows_a_new_simulation(runs):
    replayer, ours = Replayer(WORKSPACE), WORKSPACE.serving
    moved = ours.shifts["all"] | {
        name: ours.shifts["all"].get(name, 0) + 64 for name in ("linear", "linear_compute")
    }
    slower = replace(ours, shifts=ours.shifts | {"all": moved})
    before, after = ([replayer.replay(run, one) for run in runs] for one in (ours, slower))
    values = np.array(astuple(after[0].server.timer.fit))[:, None, None] * np.ones((2, len(runs)))
    expected_ns = simulated_ns(after)
    assert predicted_ns(measured_runs(before).sampled, values) == pytest.approx(
        expected_ns, rel=0.08
    )
    assert (expected_ns > 1.08 * simulated_ns(before)).all()  # control: the times moved


def test_a_group_with_no_runs_takes_what_its_neighbours_share(runs):
    replays = [Replayer(WORKSPACE).replay(runs[0])] * 3
    groups = [("all", f"class {name}") for name in "abc"] * 2
    measured = replace(measured_runs(replays), groups=groups, setups=np.arange(3))
    measured = replace(measured, measured_ns=simulated_ns(replays) * [[1.3, 1.1, 9], [np.nan] * 3])
    fit = PooledFit(measured, {"all": [(KERNELS, 0.3)], "class": [(KERNELS, 0.1)]})
    first, second, unseen = fit.predicted_ns(fit.solve(np.array([True, True, False])))[0]
    assert second < unseen < first
    assert unseen / simulated_ns(replays)[0, 0] == pytest.approx(1.2, abs=0.05)


def test_a_weaker_basis_never_has_a_tighter_bound():
    bounds = serve("Qwen/Qwen3-8B").bounds
    for quantity in ("tpot", "ttft", "tpot_tail", "ttft_tail"):
        margins = [bounds.margin(quantity, basis, 0.1).residual for basis in BASES]
        assert margins == sorted(margins)
    wide, usual = (bounds.margin("tpot", basis, 0.1) for basis in ("extrapolated", "measured"))
    assert wide.residual > usual.residual


def test_a_shared_prefix_is_read_about_once():
    shape = StepShape(10, 10 * 1100)
    assert sharing_prefixes(shape, 1000, 1).decode_context_tokens == 1100 + 9 * (100 + 150)
    assert sharing_prefixes(shape, 1000, 10) == shape


@pytest.mark.parametrize(
    "checkpoint", ["openai/gpt-oss-20b", "Qwen/Qwen3-32B-AWQ", "Qwen/Qwen3-8B"]
)
@pytest.mark.parametrize(("mode", "rows"), [("prefill", 2048), ("prefill", 300), ("multi_seq", 8)])
def test_the_twin_with_faster_memory_is_not_the_slower(checkpoint, mode, rows):
    faster, slower = (
        api.plan(checkpoint, device, mode=mode, rows=rows).time.estimate_us
        for device in ("a100-sxm-80", "a100-pcie-40")
    )
    assert faster <= 1.005 * slower


@pytest.mark.parametrize("edge", [2048, 8192, 16384])
def test_a_prompt_one_token_past_a_steps_budget_is_not_faster(edge):
    load = {"output_tokens": 256, "concurrency": 8}
    within, past = (
        api.estimate("Qwen/Qwen3-32B-AWQ", "h200-sxm", input_tokens=tokens, **load)
        for tokens in (edge, edge + 1)
    )
    assert past.tpot_ms > 0.995 * within.tpot_ms
    assert past.requests_per_s < 1.005 * within.requests_per_s


def test_a_factor_never_takes_a_kernel_below_its_roofline():
    cost = serve("Qwen/Qwen3-8B").timer.parts(StepShape(1, 100)).cost
    fast, usual = (
        kind_times_ns(cost, ServingFit(linear=factor, linear_compute=factor), False)[0]
        for factor in (1e-6, 1)
    )
    # One step reads 7.57 billion weights of two bytes, at 3,350 bytes a nanosecond.
    assert 2 * 7.56e9 / 3350 < fast < usual
