"""Serving estimates and their bounds, on runs that the fit did not see."""

from functools import cache

import numpy as np

from met.cost.conformal import DEFAULT_ALPHA, conformal_bound
from met.cost.fixed import ONE
from met.cost.kernel_call import BASES
from met.files import write_text
from met.measurements.serving_rows import TIME_COLUMNS
from met.render.text import markdown_table
from met.serving.bounds import widened
from tools.accuracy._scatter import scatter_svg
from tools.bench.harness import ROOT
from tools.calibration.serving import COLUMNS, RUNS_PER_SETUP, all_rows, margins_of, study, traits

PARTS = {
    "steady": "field_runs.csv, steady",
    "other": "field_runs.csv, other regimes",
    "serving": "serving.csv",
    "traffic_runs": "traffic_runs.csv",
    "pool_runs": "pool_runs.csv",
}
WORST = 8

TEXT = """\
`met cost predict` prices all {rows:,} unflagged runs of the four serving tables. The figures here
are of {runs:,} of them, in {setups} set-ups: every open-loop and pool run, and up to {most} drawn
from each other set-up and engine release. A set-up is one checkpoint, device, engine, layout and
source, and every set-up weighs the same. An error is |estimate / measured - 1|.

Each run is simulated with the coefficients of a fit that saw none of its model's runs, in any
format; there are {models} models. The figures without a source or a device class scale those
simulations by the fit's linearisation. A cell is TPOT's median error, its p90, and TTFT's median.

{parts}
Three things flatter these figures. The form of the model, its priors and the assumed settings of
recipes were chosen while looking at these runs. A left-out class keeps its kernel timings. And
where a run at a rate had under half the requests in flight that we simulate, that measured count
stands for the client's cap, which the table does not give.

On `traffic_runs.csv`, the median error is {ttft_p99} on p99 TTFT and {e2e_p99} on p99
end-to-end time.

![Predicted against measured, with each model left out](img/serving.svg)

### Bounds

Each run is bounded by the residuals of the other models alone. A cell is the share of runs under
the 90% bound, and how far above the estimate that bound is at the median. The further widening
near saturation is not counted.

{bounds}
### By device, engine and source

Each model is left out. The ratio is the median of estimated over measured TPOT.

{groups}
The models and devices that fare worst:

{worst}"""


def quantile(values: np.ndarray, rows: np.ndarray, share: float = 0.5) -> float:
    """Each set-up weighs the same."""
    if not (known := rows & np.isfinite(values)).any():
        return np.nan
    return np.quantile(values[known], share, weights=_weights(known), method="inverted_cdf")


def _weights(rows: np.ndarray) -> np.ndarray:
    setups = study().setups[rows]
    return 1 / np.bincount(setups)[setups]


def ratios(column: str, kind: str = "model") -> np.ndarray:
    return (study().left_out_ms[kind] / study().measured_ms)[TIME_COLUMNS.index(column)]


def _error(column: str, rows: np.ndarray, kind: str = "model", share: float = 0.5) -> str:
    error = quantile(np.abs(ratios(column, kind) - 1), rows, share)
    return "-" if np.isnan(error) else f"{error:.1%}"


def _errors(rows: np.ndarray, kind: str = "model") -> str:
    tpot, worst = (_error("tpot_ms", rows, kind, share) for share in (0.5, 0.9))
    return f"{tpot} ({worst}), {_error('ttft_ms', rows, kind)}"


@cache
def margins(quantity: str) -> np.ndarray:
    """The factor from each run's estimate to its bound."""
    labels, factors = study().labels, np.ones(len(study().setups))
    own_traits = traits(study())
    for model in np.unique(labels["model"]):
        spreads, residuals = margins_of(study(), quantity, labels["model"] != model)
        bound = conformal_bound(residuals, DEFAULT_ALPHA)
        for run in np.flatnonzero(labels["model"] == model):
            factors[run] = widened(bound, spreads, own_traits[run]).residual / ONE
    return factors


def _held(quantity: str, rows: np.ndarray) -> str:
    estimated = ratios(COLUMNS[quantity])
    if not (known := rows & np.isfinite(estimated)).any():
        return "-"
    held = np.average((estimated * margins(quantity) >= 1)[known], weights=_weights(known))
    return f"{held:.0%}, +{quantile(margins(quantity), known) - 1:.0%}"


def _count(rows: np.ndarray) -> int:
    return len(np.unique(study().setups[rows]))


def _parts() -> str:
    rows = []
    for part, name in PARTS.items():
        own = study().labels["part"] == part
        errors = (_errors(own, kind) for kind in ("model", "source", "class"))
        rows.append((name, _count(own), *errors))
    header = "Runs", "Set-ups", "Model left out", "Source left out", "Class left out"
    return markdown_table(header, rows)


def _bounds() -> str:
    labels = study().labels
    groups = {"All": np.ones(len(study().setups), bool)}
    groups |= {basis: labels["basis"] == basis for basis in BASES}
    groups |= {name: labels["part"] == part for part, name in PARTS.items()}
    rows = [
        (name, _count(own), _errors(own), *(_held(quantity, own) for quantity in COLUMNS))
        for name, own in groups.items()
        if own.any()
    ]
    return markdown_table(
        ("Runs", "Set-ups", "Error", "TPOT", "TTFT", "p99 TPOT", "p99 TTFT"), rows
    )


def _row(name: str, own: np.ndarray) -> tuple:
    return name, _count(own), _errors(own), f"{quantile(ratios('tpot_ms'), own):.2f}"


def _groups() -> str:
    labels, timed = study().labels, np.isfinite(study().measured_ms[0])
    return "\n".join(
        markdown_table(
            (kind.capitalize(), "Set-ups", "Error", "Ratio"),
            [_row(name, labels[kind] == name) for name in np.unique(labels[kind][timed]).tolist()],
        )
        for kind in ("device", "engine", "source")
    )


def _worst() -> str:
    labels = study().labels
    columns = labels["name"], labels["engine"], labels["device"]
    names = np.array(["{}, {} on {}".format(*words) for words in zip(*columns, strict=True)])
    rows = [
        _row(name, names == name) for name in np.unique(names).tolist() if sum(names == name) > 2
    ]
    rows.sort(key=lambda row: -abs(np.log(float(row[-1]))))
    return markdown_table(("Runs", "Set-ups", "Error", "Ratio"), rows[:WORST])


def section() -> str:
    found = study()
    pairs = np.stack([found.measured_ms, found.left_out_ms["model"]], axis=2)
    panels = {
        name: pair[np.isfinite(pair).all(axis=1)].tolist()
        for name, pair in zip(("TPOT", "TTFT"), pairs, strict=False)
    }
    write_text(ROOT / "docs/img/serving.svg", scatter_svg(panels, "ms"))
    traffic = found.labels["part"] == "traffic_runs"
    return TEXT.format(
        rows=len(all_rows()),
        runs=len(found.setups),
        setups=found.setups.max() + 1,
        most=RUNS_PER_SETUP,
        models=len(np.unique(found.labels["model"])),
        parts=_parts(),
        ttft_p99=_error("ttft_p99_ms", traffic),
        e2e_p99=_error("e2e_p99_ms", traffic),
        bounds=_bounds(),
        groups=_groups(),
        worst=_worst(),
    )
