"""The shipped calibration against a seeded sample of the runs that it was fitted on.

These guard against a change that breaks it. docs/accuracy.md has the errors on unseen runs.
"""

from random import Random
from statistics import fmean, median

import pytest
from msgspec.structs import replace

from met.calibrate.serving_model import KERNELS
from met.measurements.replay import Replayer
from met.tree import Tree
from met.workspace import Workspace

# Each part has its most median error on TPOT and on TTFT.
MOST_ERRORS = {
    "steady": (0.12, 0.3),
    "other": (0.25, 0.35),
    "serving": (0.1, 0.4),
    "traffic_runs": (0.08, 0.25),
    "pool_runs": (0.2, 0.5),
}


@pytest.fixture(scope="module")
def rows(shared):
    from tools.calibration.serving import all_rows

    return all_rows()


@pytest.fixture(scope="module")
def replayer(shared):
    return Replayer(Workspace(Tree(), checkpoints=shared / "checkpoints"))


# A true 90% bound holds for under 80% of 60 runs only about one time in 170.
def sample(rows, part, count=60):
    """Long runs are left out or cut short, to keep this quick."""
    runs = [row.run for row in rows if row.part == part and row.run.load.concurrency <= 128]
    for run in Random(0).sample(runs, min(count, len(runs))):
        is_long = not run.load.concurrency and run.load.requests > 300
        yield replace(run, load=replace(run.load, num_requests=300)) if is_long else run


def errors(found, name):
    pairs = ((one.times_ms[name], one.replay.run.times_ms[name]) for one in found)
    return [abs(estimate / measured - 1) for estimate, measured in pairs if measured > 0]


def test_every_run_has_a_server(rows, replayer):
    setups = {(row.run.setup, row.run.settings.engine): row.run for row in rows}
    assert all(replayer.replay(run).server.deployment.runs for run in setups.values())


@pytest.mark.parametrize("part", MOST_ERRORS)
def test_a_sample_is_near_its_measured_times_and_under_its_bounds(rows, replayer, part):
    found = [replayer.replay(run).estimate() for run in sample(rows, part)]
    for name, most in zip(("tpot_ms", "ttft_ms"), MOST_ERRORS[part], strict=True):
        assert median(errors(found, name)) <= most
    held = [not one.replay.run.times_ms["tpot_ms"] > one.uppers_ms["tpot_ms"] for one in found]
    assert fmean(held) >= 0.8


def test_the_sample_would_show_a_calibration_that_is_a_half_too_slow(rows, replayer):
    ours = Workspace(Tree()).serving
    slower = {name: ours.shifts["all"].get(name, 0) + 150 for name in KERNELS}
    broken = replace(ours, shifts=ours.shifts | {"all": slower})
    found = [replayer.replay(run, broken).estimate() for run in sample(rows, "steady", 10)]
    assert median(errors(found, "tpot_ms")) > MOST_ERRORS["steady"][0]
