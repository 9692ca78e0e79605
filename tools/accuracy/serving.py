"""Serving estimates and their bounds, on runs that the fit did not see."""

from functools import cache

import numpy as np

from met.calibrate.serving_model import QUANTITIES, residuals_of
from met.cost.conformal import DEFAULT_ALPHA, conformal_bound
from met.cost.fixed import ONE
from met.files import write_text
from met.render.text import markdown_table
from met.serving.bounds import GUESSES, WIDENING
from tools.accuracy._scatter import scatter_svg
from tools.bench.harness import ROOT
from tools.calibration.serving import left_out, study

KINDS = {"group": "Groups", "model": "Models", "device": "Devices"}
WORST = 5


@cache
def upper_ns(kind: str) -> np.ndarray:
    """Each run's bounds, from the residuals of the other folds alone."""
    measured, folds = study(), study().folds[kind]
    factors = np.ones(measured.runs.measured_ns.shape)
    for fold in np.unique(folds):
        for pool in ("model", "device") if kind == "device" else ("model",):
            found = residuals_of(measured.runs, left_out(pool), folds != fold)
            for row, name in enumerate(QUANTITIES):
                bound = conformal_bound(found[name], DEFAULT_ALPHA)
                own = factors[row, folds == fold]
                factors[row, folds == fold] = np.maximum(own, bound.residual / ONE)
    far = np.array([replay.estimate.basis in GUESSES for replay in measured.replays])
    return left_out(kind) * factors * np.where(far, WIDENING / ONE, 1)


def figures(kind: str) -> dict[str, float]:
    measured_ns, estimate_ns = study().runs.measured_ns, left_out(kind)
    errors, held = np.abs(estimate_ns / measured_ns - 1), measured_ns <= upper_ns(kind)
    margins = upper_ns(kind) / estimate_ns - 1
    return {
        "TPOT error, median": np.median(errors[0]),
        "TPOT error, p90": np.quantile(errors[0], 0.9),
        "TTFT error, median": np.median(errors[1]),
        "TPOT under its 90% bound": held[0].mean(),
        "TTFT under its 90% bound": held[1].mean(),
        "TPOT bound over the estimate, median": np.median(margins[0]),
        "TTFT bound over the estimate, median": np.median(margins[1]),
    }


def _worst() -> str:
    measured = study()
    ratios, rows = left_out("model") / measured.runs.measured_ns, []
    for group in np.unique(measured.runs.groups):
        own = measured.runs.groups == group
        run = measured.replays[own.argmax()].run
        tpot, ttft = np.median(ratios[:, own], axis=1)
        words = run.group
        rows.append((-abs(np.log(tpot)), *words, own.sum(), f"{tpot:.2f}", f"{ttft:.2f}"))
    header = ("Model", "Device", "Engine", "Precision", "Runs", "TPOT", "TTFT")
    return markdown_table(header, [row[1:] for row in sorted(rows)[:WORST]])


def section() -> str:
    measured = study()
    pairs = np.stack([measured.runs.measured_ns, left_out("model")], axis=2) / 1e6
    panels = {"TPOT": pairs[0].tolist(), "TTFT": pairs[1].tolist()}
    write_text(ROOT / "docs/img/serving.svg", scatter_svg(panels, "ms"))
    columns = [figures(kind) for kind in KINDS]
    rows = [[name, *(f"{column[name]:.1%}" for column in columns)] for name in columns[0]]
    groups, models, devices = (measured.folds[kind].max() + 1 for kind in KINDS)
    runs = len(measured.replays)
    return f"""\
All {runs:,} unflagged serving runs are priced, as `met cost predict` reads them; none is
refused. Each is predicted by a fit that saw no run of its (model, device, engine, precision)
group, of its model, or of its device: there are {groups} groups, {models} models and {devices}
devices. Its bound comes from the residuals of the other folds alone.

{markdown_table(("Left out", *KINDS.values()), rows)}
Two things flatter these figures. The form of the model, its priors and its fixed constants were
chosen while looking at these same runs; only the coefficients are refitted. And a left-out device
keeps its kernel timings. No run tests pipeline stages, a cached prefix, speculation or a second
node, so the wider bounds there are assumed.

![Predicted against measured, with each model left out](img/serving.svg)

The worst groups with their model left out, as the median of estimated over measured time:

{_worst()}
The Llama-3.1-8B runs on vLLM spend far less time on prompts than the kernel timings allow, so they
probably hit the prefix cache. TTFT's bound is wide because some runs wait for seconds, for no
recorded reason.
"""
