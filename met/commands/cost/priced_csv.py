"""Write the rows that `met cost predict` priced as CSV, a chunk at a time."""

import re
from collections.abc import Iterator
from math import isfinite

import numpy as np
from numpy.typing import NDArray

from met.calibrate.outcomes import Prediction
from met.measurements.timings import Column, Sheet
from met.render.text import csv_cell, csv_text

_CHUNK_ROWS = 1 << 16
_NEEDS_QUOTES = re.compile('[",\n\r]')


def prediction_csv(prediction: Prediction) -> Iterator[bytes]:
    """The table's rows in order, with the added columns last. They replace any of the same name."""
    sheet, added = prediction.sheet, prediction.added
    kept = [
        (written, column)
        for written, (name, column) in zip(sheet.header, sheet.columns.items(), strict=True)
        if name not in added
    ]
    header, columns = zip(*kept, *added.items(), strict=True)
    texts = [
        np.array([_cell(sheet, text) for text in column.values], object)
        if isinstance(column, Column)
        else column
        for column in columns
    ]
    yield csv_text(header, []).encode()
    for start in range(0, len(sheet), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        cells = [
            text[column.codes[rows]].tolist()
            if isinstance(column, Column)
            else _decimals(text[rows])
            for column, text in zip(columns, texts, strict=True)
        ]
        yield ("\n".join(map(",".join, zip(*cells, strict=True))) + "\n").encode()


def _decimals(values: NDArray[np.float64]) -> list[str]:
    return ("%.3f " * len(values) % tuple(values.tolist())).replace("nan", "").split(" ")[:-1]


def _cell(sheet: Sheet, text: str) -> str:
    if isfinite(sheet.number(text)):
        return text.strip().replace(",", ".")
    safe = str(csv_cell(text))
    return '"' + safe.replace('"', '""') + '"' if _NEEDS_QUOTES.search(safe) else safe
