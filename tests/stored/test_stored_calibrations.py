"""Released calibrations open whole, and their coefficients keep their meaning."""

import csv
import json
from pathlib import Path

import pytest

import met as api
from met.serving.calibration import read_calibration

pytestmark = pytest.mark.usefixtures("team")
GEMM = Path("kernels/calibration/gemm.json")
SERVING = Path("kernels/calibration/serving.json")
COEFFICIENTS = json.loads((Path(__file__).parent / "bd79124" / SERVING).read_text())["engines"]
SETUP = "vllm on my-h100"


def priced(path):
    columns = ("estimate_us", "upper_us", "basis", "bound_level")
    with Path(path).open() as stream:
        return [[row[column] for column in columns] for row in csv.DictReader(stream)]


def estimate(checkpoint="acme/support", **changes):
    load = {"input_tokens": 1024, "output_tokens": 256, "concurrency": 16}
    return api.estimate(checkpoint, "my-h100", **load | changes)


def test_a_kernel_calibration_gives_the_released_times_and_bounds(met):
    def predict():
        assert met("cost", "predict", "inputs/gemm.csv", "--out", "priced.csv").code == 0
        return priced("priced.csv")

    released = priced("saved/gemm-priced.csv")
    assert predict() == released
    GEMM.unlink()
    assert predict() != released


def test_a_later_fit_keeps_the_released_series(met, edit):
    (released,) = json.loads(GEMM.read_text())["series"]
    edit("inputs/gemm.csv", "my-h100", "l40s")
    assert met("cost", "fit", "inputs/gemm.csv", "--out", GEMM.parent).code == 0
    series = {entry["device"]: entry for entry in json.loads(GEMM.read_text())["series"]}
    assert set(series) == {"my-h100", "l40s"}
    assert released.items() <= series["my-h100"].items()


def test_a_serving_calibration_still_predicts_a_run_that_it_was_fitted_on():
    measured_tpot_ms = 4.5  # The second run of inputs/runs.csv.
    assert estimate().tpot_ms == pytest.approx(measured_tpot_ms, rel=0.1)
    SERVING.unlink()
    assert estimate().tpot_ms != pytest.approx(measured_tpot_ms, rel=0.1)


@pytest.mark.parametrize("name", COEFFICIENTS[SETUP])
def test_every_serving_coefficient_is_read(name):
    # `static` applies only to a checkpoint that stores its activation scales.
    checkpoint = "nvidia/Llama-3.1-70B-Instruct-FP8" if name == "static" else "acme/support"

    def total_ms():
        found = estimate(checkpoint, tp=2, equal_lengths=name.startswith("wave"))
        return found.ttft_ms + 256 * found.tpot_ms

    before_ms = total_ms()
    stored = json.loads(SERVING.read_text())
    stored["engines"][SETUP][name] *= 4
    SERVING.write_text(json.dumps(stored))
    assert total_ms() > before_ms


def test_a_teams_serving_residuals_set_the_bound(edit):
    before = estimate()
    edit(SERVING, "103616", "655360")
    after = estimate()
    assert after.tpot_ms == before.tpot_ms
    assert after.tpot_upper_ms > before.tpot_upper_ms


def test_a_serving_calibration_is_migrated_as_it_is_read_and_left_as_it_was():
    stored_bytes = SERVING.read_bytes()
    fit, released = read_calibration(SERVING).engines[SETUP], COEFFICIENTS[SETUP]
    assert (fit.linear, fit.linear_compute, fit.unpacked) == (1.49, 1.49, 1.49)
    assert (fit.step_us, fit.request_us) == (1200, released["request_us"] + released["wave_us"] / 2)
    assert SERVING.read_bytes() == stored_bytes


def test_a_later_fit_keeps_the_released_serving_coefficients(met):
    before_ms = estimate().tpot_ms
    header = "model,device,engine,input_tokens,output_tokens,concurrency,tpot_ms"
    Path("more.csv").write_text(f"{header}\nQwen/Qwen3-8B,l40s,vllm,512,64,2,30\n")
    assert met("cost", "fit", "more.csv", "--out", SERVING.parent).code == 0
    assert json.loads(SERVING.read_text())["schema"] == 2
    assert estimate().tpot_ms == before_ms
