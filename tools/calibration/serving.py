"""Fit the serving coefficients on every serving table of ../shared, through the simulator.

Each round simulates the runs and fits on that linearisation. The residuals come from simulating
each run once more, with the coefficients of a fit that saw no run of its model.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from random import Random

import numpy as np
from msgspec.structs import astuple, replace

from met.calibrate.outcomes import Notes
from met.calibrate.serving_model import (
    NAMES,
    PooledFit,
    coverage_of,
    measured_runs,
)
from met.calibrate.serving_tables import measured_rows
from met.cost.conformal import DEFAULT_ALPHA
from met.cost.kernel_model import STORED_OCTAVE
from met.measurements.replay import Replay, Replayer
from met.measurements.serving_rows import (
    SERVING_COLUMNS,
    TIME_COLUMNS,
    Measurement,
    measurement_of,
)
from met.measurements.timings import column_of, read_sheet
from met.serving.bounds import OURS, traits_of
from met.serving.calibration import (
    FILE,
    SCHEMA,
    Coverage,
    ServingCalibration,
    ServingFit,
    calibration_text,
)
from met.tree import Tree
from met.workspace import Workspace
from tools.bench import harness
from tools.calibration._levels import LEVELS
from tools.calibration._margins import fit_margins

SOURCE = "Fitted on public serving runs of many sources, which CREDITS.md names"
TABLES = ("serving", "field_runs", "traffic_runs", "pool_runs")
# Each bounded quantity, with the column of measured times that gives its residuals.
COLUMNS = {
    "tpot": "tpot_ms",
    "ttft": "ttft_ms",
    "tpot_tail": "tpot_p99_ms",
    "ttft_tail": "ttft_p99_ms",
}
RUNS_PER_SETUP = 7  # The two large tables repeat set-ups, so this many of each are drawn.
_LIGHT_RUNS, _LIGHT_CLIENTS = 3, 256  # The first round has this many, with at most these clients.
_ROUNDS, _LEFT_OUT_ROUNDS = 12, 2  # A fit that leaves runs out starts from the whole one.
_START = ServingCalibration(SCHEMA, "serving", SOURCE, Coverage((), 1), {}, {"tpot": {}})


@dataclass(frozen=True)
class Row:
    part: str  # This is its table, or for the field's runs `steady` or `other`.
    run: Measurement


@dataclass(frozen=True)
class Study:
    """Arrays have the runs along their last axis, and times have `TIME_COLUMNS` before it."""

    calibration: ServingCalibration
    labels: dict[str, np.ndarray]  # The part, model, source, device, class, engine, basis, regime.
    setups: np.ndarray
    measured_ms: np.ndarray
    left_out_ms: dict[str, np.ndarray]  # These are by what the fit left out.


def all_rows() -> list[Row]:
    rows = []
    for table in TABLES:
        sheet = read_sheet(harness.SHARED / "measurements" / f"{table}.csv", SERVING_COLUMNS)
        for _, row in measured_rows([sheet], Notes()):
            steady = "steady" if sheet.text(row, "regime") == "steady" else "other"
            part = steady if table == "field_runs" else table
            rows.append(Row(part, measurement_of(sheet, row, DEFAULT_ALPHA)))
    return rows


def drawn(rows: list[Row], most: int, parts=("serving", "steady", "other")) -> list[Row]:
    """At most `most` runs of each set-up and release in these parts, and all of the others."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.part, row.run.setup, row.run.settings.engine].append(row)
    shuffle = Random(0).random
    return [
        row
        for (part, *_), group in groups.items()
        for row in sorted(group, key=lambda _: shuffle())[: most if part in parts else None]
    ]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _fitter(replays: list[Replay]) -> PooledFit:
    _say(f"Simulating {len(replays):,} runs")
    priors = np.log(astuple(ServingFit()))[:, None, None]
    return PooledFit(replace(measured_runs(replays), priors=priors), LEVELS)


def _calibration(fitter: PooledFit, solution: np.ndarray, seen: list[Replay]) -> ServingCalibration:
    shifts = {}
    for group, logs in fitter.shifts(solution).items():
        # Steps of 1%, so that a refit's last bits seldom reach the file.
        steps = 4 * np.round(logs / np.log(2) * STORED_OCTAVE / 4).astype(int)
        shifts[group] = {
            name: step for name, step in zip(NAMES, steps.tolist(), strict=True) if step
        }
    return replace(
        _START, coverage=coverage_of(seen), shifts={k: v for k, v in shifts.items() if v}
    )


def _labels(row: Row, replay: Replay) -> dict:
    deployment = replay.server.deployment
    model = deployment.circuit.model
    return {
        "part": row.part,
        # Checkpoints of one shape are one model, whatever their names and formats.
        "model": f"{model.depth} layers of {model.hidden}, for {model.vocab} tokens",
        "name": row.run.labels.model,
        "source": row.run.source,
        "device": deployment.device.card,
        "class": deployment.device.class_id,
        "engine": deployment.catalog.timings,
        "recipe": row.run.workers.recipe,
        "release": deployment.settings.engine,
    }


@cache
def study() -> Study:
    """Every run must be priced; one that is refused stops the fit."""
    replayer = Replayer(Workspace(Tree(), checkpoints=harness.SHARED / "checkpoints"))
    rows = all_rows()
    light = drawn(rows, _LIGHT_RUNS, {row.part for row in rows})
    replays = [replayer.replay(row.run, _START) for row in light]
    replays = [replay for replay in replays if replay.load.concurrency <= _LIGHT_CLIENTS]
    fitter = _fitter(replays)
    first = _calibration(fitter, fitter.solve(np.ones(len(replays), bool), rounds=_ROUNDS), replays)

    rows = drawn(rows, RUNS_PER_SETUP)
    replays = [replayer.replay(row.run, first) for row in rows]
    fitter = _fitter(replays)
    solution = fitter.solve(np.ones(len(rows), bool), rounds=_ROUNDS)
    described = list(map(_labels, rows, replays))
    labels = {name: np.array([one[name] for one in described]) for name in described[0]}

    times_ms, words = np.zeros((len(TIME_COLUMNS), len(rows))), np.zeros((2, len(rows)), object)
    linear_ns = {kind: np.zeros((2, len(rows))) for kind in ("model", "source", "class")}
    for kind, estimates_ns in linear_ns.items():
        _say(f"Leaving out each {kind}")
        for name in np.unique(labels[kind]):
            own = labels[kind] == name
            without = fitter.solve(~own, solution, _LEFT_OUT_ROUNDS)
            estimates_ns[:, own] = fitter.predicted_ns(without)[:, own]
            if kind == "model":
                unseen = _calibration(fitter, without, [replays[i] for i in np.flatnonzero(~own)])
                for index in np.flatnonzero(own):
                    replay = replayer.replay(rows[index].run, unseen)
                    outcome = replay.estimator.outcome(replay.load)
                    times_ms[:, index] = list(replay.times_ms(outcome.metrics).values())
                    words[:, index] = outcome.basis, outcome.regime
    # The other ways of leaving runs out scale those simulations, by the linearisation.
    follows = [int("ttft" in name) for name in TIME_COLUMNS]
    left_out_ms = {
        kind: times_ms * (ns / linear_ns["model"])[follows] for kind, ns in linear_ns.items()
    }
    return Study(
        _calibration(fitter, solution, replays),
        labels | {"basis": words[0].astype(str), "regime": words[1].astype(str)},
        column_of([str(row.run.setup) for row in rows]).codes,
        np.array([list(row.run.times_ms.values()) for row in rows]).T,
        left_out_ms,
    )


def traits(found: Study, basis: str = "") -> list[tuple[str, ...]]:
    columns = (found.labels[name].tolist() for name in ("basis", "regime", "release", "recipe"))
    return [traits_of(basis or own, *rest) for own, *rest in zip(*columns, strict=True)]


def margins_of(
    found: Study, quantity: str, used: np.ndarray
) -> tuple[dict[str, int], tuple[int, ...]]:
    """Each run counts with its model left out, with its source, and as a guess with its class."""
    column = TIME_COLUMNS.index(COLUMNS[quantity])
    ratios = [
        np.where(used, (found.measured_ms / ms)[column], np.nan)
        for ms in found.left_out_ms.values()
    ]
    all_traits = 2 * traits(found) + traits(found, "extrapolated")
    if "tail" in quantity:
        # Few runs at a rate give a p99, and a tighter bound fitted to them held for only 71%.
        all_traits = [tuple(name for name in own if name != "paced") for own in all_traits]
    return fit_margins(np.concatenate(ratios), all_traits, np.tile(found.setups, len(ratios)))


def refit() -> dict[str, str]:
    found = study()
    fitted = {name: margins_of(found, name, np.ones(len(found.setups), bool)) for name in COLUMNS}
    calibration = replace(
        found.calibration,
        spreads={name: spreads for name, (spreads, _) in fitted.items()},
        residuals={name: {OURS: residuals} for name, (_, residuals) in fitted.items()},
    )
    return {FILE: calibration_text(calibration)}
