"""How well kernels are priced when their shape family, device, kernel or format is left out."""

import numpy as np

from met.calibrate.kernel_batch import BatchPricer, RowPrices
from met.calibrate.kernel_trials import family_trials, run_trials
from met.calibrate.outcomes import Score, score_of
from met.cost.calibration import key_of
from met.cost.conformal import DEFAULT_ALPHA, conformal_bound
from met.cost.fixed import ONE
from met.cost.kernel_library import KernelLibrary
from met.cost.kernel_tables import COMMUNICATION, TABLES
from met.cost.physics import rates_of
from met.files import write_text
from met.render.text import markdown_table
from met.tree import Tree
from tools.accuracy._scatter import scatter_svg
from tools.accuracy.reference import reference_ns
from tools.bench.harness import ROOT
from tools.calibration._trials import REGISTRY, device_trials, generation
from tools.calibration.kernels import Study, residuals, study_table

TEXT = """
## Kernels

The timings are the {rows:,} of aiconfigurator 0.12.0 (NVIDIA, Apache 2.0). An error is
|estimate / measured - 1|, from the fixed-point path, and every row counts the same.
[calibration.md](calibration.md) describes the model.

### Shape families left out

A family, such as one `(n, k)`, leaves the fit on every device at once. Tables with 100 families
or more lose a fifth of them; the others lose each fifth in turn. For coverage, the left-out
families are split in two, and each half is bounded by the residuals of the other.
Experts leave with every model of the same hidden size, since one maker's shapes are near twins.
The form of the curves was chosen on the H100 and B200 rows of these tables.

{families}
![Predicted against measured kernel times, on left-out shape families](img/kernels.svg)

The series that fare worst, of those with 100 left-out rows or more:

{worst}
### Devices left out

Each device is priced from the others and its datasheet, on one row in ten of its compute kernels
(all tables but the collectives). Its bound uses only the errors made on other generations.
B300 has no other member in its class, but borrows from B200. The two constants that carry a
curve to another device were chosen on these same trials, so the A100 and RTX PRO 6000 figures
are somewhat hopeful.

{devices}
### Kernels and formats left out

These errors bound what was never timed, such as Marlin's GEMM. The median error is followed by
the ratio of the 90% bound to the estimate. The last column leaves out a generation of devices.

{borrowed}
### Fixed point

On {checked:,} rows drawn from every shipped series, the 16.16 path is at most {gap:.2%} from the
float reference.
"""


def section() -> str:
    studies = {name: study_table(name) for name in TABLES}
    write_text(ROOT / "docs/img/kernels.svg", scatter_svg(_points(studies), "microseconds"))
    gaps = np.concatenate([_fixed_point_gaps(study) for study in studies.values()])
    return TEXT.format(
        rows=sum(len(study.timed.times_ns) for study in studies.values()),
        families=_families(studies),
        worst=_worst(studies),
        devices=_devices([study for name, study in studies.items() if name not in COMMUNICATION]),
        borrowed=_borrowed(studies),
        checked=len(gaps),
        gap=gaps.max(),
    )


def _score(times_ns: np.ndarray, estimate_ns: np.ndarray, upper_ns: np.ndarray) -> Score:
    return score_of(np.array([times_ns, estimate_ns, upper_ns]))


def _cells(score: Score) -> list[str]:
    figures = (score.median_error, score.p90_error, score.coverage, score.median_margin)
    return [f"{score.priced:,}", *(f"{figure:.1%}" for figure in figures)]


_HEADER = ("Rows", "Median error", "p90 error", "Under 90% bound", "Bound over estimate")


def _families(studies: dict[str, Study]) -> str:
    rows = []
    for name, study in studies.items():
        timed, estimate_ns = study.timed, study.estimates_ns["family"]
        left_out = np.unique(timed.families[estimate_ns > 0])
        first_half, upper_ns = np.isin(timed.families, left_out[::2]), np.zeros_like(estimate_ns)
        for half in (first_half, ~first_half):
            pools = residuals(study, ~half)
            prices = run_trials(timed, family_trials(timed, study.fit), REGISTRY, pools)
            upper_ns[half] = prices.upper_ns[half]
        score = _score(timed.times_ns, estimate_ns, upper_ns)
        rows.append([name, *_cells(score)])
    return markdown_table(("Table", *_HEADER), rows)


def _worst(studies: dict[str, Study]) -> str:
    found = []
    for name, study in studies.items():
        series: dict[tuple[str, ...], list[np.ndarray]] = {}
        for batch in study.timed.batches:
            key = " ".join(key_of(study.timed.table, batch.call))
            label = (name, batch.device.id, batch.engine, key, *batch.call.labels)
            series.setdefault(label, []).append(batch.rows)
        for label, parts in series.items():
            rows = np.concatenate(parts)
            estimate_ns = study.estimates_ns["family"][rows]
            score = _score(study.timed.times_ns[rows], estimate_ns, estimate_ns)
            if score.priced >= 100:
                found.append((score.median_error, label))
    return markdown_table(
        ("Table", "Device", "Engine", "Setting", "Kernel", "Median error"),
        [(*label, f"{error:.0%}") for error, label in sorted(found, reverse=True)[:6]],
    )


def _devices(studies: list[Study]) -> str:
    parts: dict[str, list[np.ndarray]] = {}
    for study in studies:
        pools = {
            left_out: residuals(study, study.generations != left_out)
            for left_out in np.unique(study.generations)
        }
        for device, trial in device_trials(study.timed, study.fit, whole_generation=False).items():
            prices = run_trials(study.timed, [trial], REGISTRY, pools[generation(device)])
            columns = np.array([study.timed.times_ns, prices.estimate_ns, prices.upper_ns])
            parts.setdefault(device, []).append(columns[:, prices.estimate_ns > 0])
    rows = [[device, *_cells(score_of(np.hstack(times)))] for device, times in parts.items()]
    return markdown_table(("Device", *_HEADER), rows)


def _borrowed(studies: dict[str, Study]) -> str:
    library = KernelLibrary.of_tree(Tree(), REGISTRY)

    def cell(study: Study, pool: str) -> str:
        if pool not in study.estimates_ns:
            return "-"
        estimate_ns, values = (
            study.estimates_ns[pool],
            library.table(study.timed.table.name).residuals[pool],
        )
        error = _score(study.timed.times_ns, estimate_ns, estimate_ns).median_error
        bound = conformal_bound(values, DEFAULT_ALPHA)
        return f"{error:.0%}, {bound.residual / ONE:.2f}x"

    return markdown_table(
        ("Table", "Kernel", "Format", "Generation"),
        [
            (name, *(cell(study, pool) for pool in ("kernel", "format", "device")))
            for name, study in studies.items()
        ],
    )


def _points(studies: dict[str, Study]) -> dict[str, list[tuple[float, float]]]:
    panels = {}
    for name, study in studies.items():
        estimate_ns = study.estimates_ns["family"]
        rows = np.random.RandomState(0).permutation(np.flatnonzero(estimate_ns))[:300]
        panels[name] = [(study.timed.times_ns[row] / 1000, estimate_ns[row] / 1000) for row in rows]
    return panels


def _fixed_point_gaps(study: Study) -> list[float]:
    timed, library = study.timed, KernelLibrary.of_tree(Tree(), REGISTRY)
    shipped = {
        (series.setting, series.kernel): series for series in library.table(timed.table.name).series
    }
    batches = [batch.only(slice(None, None, len(batch.rows) // 50 + 1)) for batch in timed.batches]
    prices = RowPrices.blank(len(timed.times_ns))
    BatchPricer(library, DEFAULT_ALPHA).price(batches, prices)
    gaps = []
    for batch in batches:
        setting = batch.device.id, batch.engine, key_of(timed.table, batch.call)
        coefficients, rates = (
            shipped[setting, *batch.call.labels].coefficients,
            rates_of(batch.device),
        )
        for index, row in enumerate(batch.rows):
            exact_ns = reference_ns(timed.table, coefficients, batch.row(index), rates)
            gaps.append(abs(prices.estimate_ns[row] / exact_ns - 1))
    return gaps
