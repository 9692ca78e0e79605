"""Render predictions, scores and fits."""

import re
from collections.abc import Iterator
from math import isfinite

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from met.calibrate.outcomes import Fitted, Prediction, Score
from met.measurements.timings import Column, Sheet
from met.render.text import csv_cell, csv_text, text_table

_CHUNK_ROWS = 1 << 16
_NEEDS_QUOTES = re.compile('[",\n\r]')


class PredictionDocument(Struct, frozen=True):
    """How many rows were priced. The prices themselves are CSV."""

    table: str
    rows: int
    priced: int


class ScoreDocument(Struct, frozen=True):
    scores: tuple[Score, ...]


class FitDocument(Struct, frozen=True):
    fits: tuple[Fitted, ...]


def prediction_csv(prediction: Prediction) -> Iterator[bytes]:
    """The table's rows in order, with the added columns last, in place of any of their names."""
    sheet, added = prediction.sheet, prediction.added
    kept = [
        (written, column)
        for written, (name, column) in zip(sheet.header, sheet.columns.items(), strict=True)
        if name not in added
    ]
    header, columns = zip(*kept, *added.items(), strict=True)
    texts = [
        np.array([_cell(sheet, text) for text in each.values], object)
        if isinstance(each, Column)
        else each
        for each in columns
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


def prediction_document(prediction: Prediction) -> PredictionDocument:
    return PredictionDocument(prediction.table, len(prediction.sheet), prediction.priced)


def summary_csv(document: PredictionDocument) -> str:
    return csv_text(document.__struct_fields__, [astuple(document)])


def summary_text(document: PredictionDocument) -> str:
    rows, priced = document.rows, document.priced
    rest = "" if priced == rows else "; the `reason` column says why not the rest"
    return f"Priced {priced:,} of {rows:,} {document.table} rows{rest}.\n"


def scores_csv(document: ScoreDocument) -> str:
    return csv_text(Score.__struct_fields__, map(astuple, document.scores))


def scores_table(document: ScoreDocument) -> str:
    return text_table(
        ("table", "device", "time", "rows", "priced", "median error", "p90 error", "under bound"),
        [
            (
                *(each.table, each.device, each.quantity, f"{each.rows:,}", f"{each.priced:,}"),
                *map(_percent, (each.median_error, each.p90_error, each.coverage)),
            )
            for each in document.scores
        ],
    )


def fits_csv(document: FitDocument) -> str:
    return csv_text(Fitted.__struct_fields__, map(astuple, document.fits))


def fits_table(document: FitDocument) -> str:
    return text_table(
        ("table", "file", "rows", "series", "left-out error", "bound level"),
        [
            (
                *(each.table, each.file, f"{each.rows:,}", each.series),
                *map(_percent, (each.left_out_error, each.bound_level)),
            )
            for each in document.fits
        ],
    )


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"
