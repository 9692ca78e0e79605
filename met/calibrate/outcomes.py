"""What predicting, scoring and fitting a table of any kind give."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from met.errors import MetError
from met.measurements.timings import Column, Floats, Sheet

_MOST_NAMED = 10


class Notes(Struct):
    """What the user should know beside the result."""

    texts: list[str] = []

    def skipped(self, errors: Sequence[MetError]) -> None:
        for error in errors[:_MOST_NAMED]:
            self.texts.append(
                f"Skipped {error.file}, {error.field}: {error.cause}. Fix: {error.fix}"
            )
        if (rest := len(errors) - _MOST_NAMED) > 0:
            self.texts.append(
                f"Skipped {rest:,} more; `met cost predict` gives every row's reason."
            )


class Prediction(Struct, frozen=True):
    table: str
    sheet: Sheet
    # Numbers are written to three decimals, and NaN as an empty cell. `reason` comes last.
    added: dict[str, Column | Floats]
    priced: int


class Score(Struct, frozen=True, kw_only=True):
    """Errors are fractions of the measured time; they are None where no row was priced."""

    table: str
    device: str  # or "all"
    quantity: str  # the measured column
    rows: int
    priced: int
    median_error: float | None = None
    p90_error: float | None = None
    median_ratio: float | None = None  # of estimated to measured
    coverage: float | None = None  # the share of times at or under their bound
    median_margin: float | None = None  # of the bound over the estimate


class Fitted(Struct, frozen=True, kw_only=True):
    table: str
    file: str  # within the output folder
    rows: int
    series: int
    left_out_error: float | None  # the median, on rows that the fit did not see
    bound_level: float | None  # None where nothing could be left out


def score_of(times: Floats, table: str = "", device: str = "all", quantity: str = "") -> Score:
    """`times` stacks the measured times, the estimates (0 or NaN if none) and the bounds."""
    measured, estimate, upper = times[:, times[1] > 0]
    figures = {}
    if len(ratios := estimate / measured):
        figures = {
            "median_error": np.quantile(np.abs(ratios - 1), 0.5),
            "p90_error": np.quantile(np.abs(ratios - 1), 0.9),
            "median_ratio": np.median(ratios),
        }
    if len(ratios) and np.isfinite(upper).all():
        figures["coverage"] = np.mean(measured <= upper)
        figures["median_margin"] = np.median(upper / estimate) - 1
    rounded = {name: round(float(figure), 4) for name, figure in figures.items()}
    rows, priced = times.shape[1], len(ratios)
    return Score(table=table, device=device, quantity=quantity, rows=rows, priced=priced, **rounded)


def scores_by_device(times: Floats, table: str, quantity: str, devices: Column) -> list[Score]:
    """Score all the measured rows, and then each device's if there are several."""
    parts = {"all": np.isfinite(times[0])}
    if len(names := sorted(set(devices.values) - {""})) > 1:
        for name in names:
            parts[name] = parts["all"] & (devices.codes == devices.values.index(name))
    return [
        score_of(times[:, rows], table, name, quantity)
        for name, rows in parts.items()
        if rows.any()
    ]
