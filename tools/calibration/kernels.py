"""Fit every kernel table of ../shared, with the residuals of each way of leaving rows out."""

import sys
from dataclasses import dataclass
from functools import cache

import numpy as np
from msgspec.structs import replace

from met.calibrate.kernel_fit import TableFit, TimedRows, fit_table, timed_rows
from met.calibrate.kernel_trials import (
    FEWEST_GROUPS,
    family_residuals,
    family_trials,
    residuals_of,
    run_trials,
)
from met.cost.calibration import SCHEMA, Calibration, calibration_text, file_name
from met.cost.conformal import DEFAULT_ALPHA, conformal_bound
from met.cost.kernel_call import KernelCall
from met.cost.kernel_tables import TABLES
from met.cost.physics import generic_ns, rates_of
from met.measurements.kernel_rows import KERNEL_COLUMNS, timed_batches
from met.measurements.timings import read_sheet
from met.progress import silent
from tools.bench.harness import SHARED
from tools.calibration._trials import (
    REGISTRY,
    device_trials,
    generation,
    kernel_trials,
    series_groups,
)

SOURCE = (
    "Fitted on the kernel timings of aiconfigurator-core 0.12.0, "
    "copyright NVIDIA Corporation & Affiliates, Apache License 2.0"
)


@dataclass(frozen=True)
class Study:
    """A table's fit, and each row's estimate when it was left out; zero where it never was."""

    timed: TimedRows
    fit: TableFit
    estimates_ns: dict[str, np.ndarray]  # by pool
    reach: np.ndarray  # of each row, from the fit that left its family out
    generations: np.ndarray  # of each row's device


def read(name: str) -> TimedRows:
    sheet = read_sheet(SHARED / "measurements" / "kernels" / f"{name}.parquet", KERNEL_COLUMNS)
    return timed_rows(TABLES[name], timed_batches(sheet, REGISTRY))


@cache
def study_table(name: str) -> Study:
    print(f"Fitting {name}", file=sys.stderr, flush=True)
    timed = read(name)
    return study_of(timed, fit_table(timed, None, silent))


def study_of(timed: TimedRows, fit: TableFit) -> Study:
    alone = device_trials(timed, fit, whole_generation=False)
    generations = [generation(device) for device in alone]
    trials = {
        "family": family_trials(timed, fit),
        "sibling": [
            trial for device, trial in alone.items() if generations.count(generation(device)) > 1
        ],
        "device": device_trials(timed, fit, whole_generation=True).values(),
        "kernel": kernel_trials(timed, fit, "kernel"),
    }
    if timed.table.keys == ("format",):
        trials["format"] = kernel_trials(timed, fit, "format")
    prices = {pool: run_trials(timed, trials[pool], REGISTRY) for pool in trials}
    estimates_ns = {pool: prices[pool].estimate_ns for pool in prices}
    of_rows = np.zeros(len(timed.times_ns), np.int64)
    for batch in timed.batches:
        of_rows[batch.rows] = generation(batch.device.id)
    return Study(timed, fit, estimates_ns, prices["family"].reach, of_rows)


def residuals(study: Study, usable: np.ndarray | bool = True) -> dict[str, tuple[int, ...]]:
    """Each pool, from the rows that are `usable`."""
    timed, by_series = study.timed, series_groups(study.timed)
    pools = family_residuals(timed, np.where(usable, study.estimates_ns["family"], 0), study.reach)

    def pool_of(name: str, rows: np.ndarray | bool = True, count: int = 0) -> tuple[int, ...]:
        estimate_ns = np.where(usable & rows, study.estimates_ns[name], 0)
        return residuals_of(timed.times_ns, estimate_ns, by_series, count)

    for name in study.estimates_ns.keys() - {"family"}:
        pools[name] = pool_of(name)
    # A device's series err together, so a new one is bounded by the generation that fared worst.
    candidates = [pools["device"]]
    for left_out in np.unique(study.generations):
        rows = study.generations == left_out
        if len(pool_of("device", rows)) >= FEWEST_GROUPS:
            candidates.append(pool_of("device", rows, len(pools["device"])))
    pools["device"] = max(
        candidates,
        key=lambda ratios: conformal_bound(ratios, DEFAULT_ALPHA).residual,
    )
    return {name: values for name, values in pools.items() if values}


def generic_residuals() -> tuple[int, ...]:
    """The scaled roofline on the only memory-bound ops that were timed, which it was not fit to."""
    timed = study_table("linear_attention").timed
    estimate_ns = np.zeros(len(timed.times_ns), np.int64)
    for batch in timed.batches:
        if batch.call.stage == "conv" or batch.call.phase == "decode":
            rates = rates_of(batch.device)
            (_, state_ns, activations_ns, *_), _ = timed.table.work(batch.call, rates)
            moved_bytes = (state_ns + activations_ns) * rates.dram_bytes
            call = replace(KernelCall("generic"), moved_bytes=moved_bytes)
            estimate_ns[batch.rows] = generic_ns(call, rates)
    return residuals_of(timed.times_ns, estimate_ns, series_groups(timed))


def table_text(name: str) -> str:
    if name == "generic":
        pools, series = {"roofline": generic_residuals()}, ()
    else:
        pools, series = residuals(study_table(name)), study_table(name).fit.series
    return calibration_text(Calibration(SCHEMA, name, SOURCE, pools, series))


def refit() -> dict[str, str]:
    return {file_name(name): table_text(name) for name in (*TABLES, "generic")}
