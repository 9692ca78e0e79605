"""What predicting, scoring and fitting a table of any kind give."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from met.measurements.timings import Column, Sheet


class Prediction(Struct, frozen=True):
    table: str
    sheet: Sheet
    # Numbers are written to three decimals, and NaN as an empty cell. `reason` comes last.
    added: dict[str, Column | NDArray[np.float64]]
    priced: int


class Score(Struct, frozen=True):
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


class Fitted(Struct, frozen=True):
    table: str
    file: str  # within the output folder
    rows: int
    series: int
    left_out_error: float | None  # the median, on rows that the fit did not see
    bound_level: float | None  # None where nothing could be left out


def score_of(
    names: tuple[str, str, str],
    measured: NDArray[np.float64],
    estimate: NDArray[np.float64],
    upper: NDArray[np.float64],
) -> Score:
    """`names` are the table, device and quantity. A row with no estimate has 0 or NaN."""
    priced = estimate > 0
    if not priced.any():
        return Score(*names, len(measured), 0)
    ratios = estimate[priced] / measured[priced]
    figures = (
        *np.quantile(np.abs(ratios - 1), [0.5, 0.9]),
        np.median(ratios),
        np.mean(measured[priced] <= upper[priced]),
        np.median(upper[priced] / estimate[priced]) - 1,
    )
    return Score(*names, len(measured), len(ratios), *(round(float(each), 4) for each in figures))
