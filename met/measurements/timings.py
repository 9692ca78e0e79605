"""Read a table of timings, CSV or Parquet, as columns of text that repeat."""

import io
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from met.csv_files import CsvFile, column_names
from met.errors import MetError, install_extra
from met.files import decode_text, read_bytes

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

MAX_TABLE_BYTES = 512 << 20
MAX_ROWS = 20_000_000
_CHUNK_CELLS = 1 << 14  # cells held as text before they are coded


class Column(Struct, frozen=True):
    """A column that holds each distinct cell once, so that each is parsed only once."""

    values: list[str]
    codes: Indices  # each row's index into `values`

    def cell(self, row: int) -> str:
        return self.values[int(self.codes[row])]


class Sheet(Struct, frozen=True):
    path: Path
    header: tuple[str, ...]  # as written
    columns: dict[str, Column]  # by plain name, in the header's order
    lines: Indices | None  # where each row is in a text file
    decimal_comma: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())).codes)

    def text(self, row: int, name: str) -> str:
        """A cell without its padding. It is blank if the table has no such column."""
        return self.columns[name].cell(row).strip() if name in self.columns else ""

    def error(self, row: int, column: str, cause: str, fix: str) -> MetError:
        line = None if self.lines is None else int(self.lines[row])
        return MetError(cause, file=self.path, line=line, field=f"row {row + 1}, {column}", fix=fix)

    def number(self, text: str) -> float:
        """A cell as a number, or NaN. A comma is a decimal point only where no comma separates."""
        try:
            return float(text.replace(",", ".") if self.decimal_comma else text)
        except ValueError:
            return float("nan")

    def is_count(self, text: str, least: int, most: int) -> bool:
        # Some locales write 1000 as "1.000", which must not pass for 1.
        value, grouped = self.number(text), text.endswith((".000", ",000"))
        return least <= value <= most and value.is_integer() and not grouped

    def numbers(self, name: str) -> Floats:
        column = self.columns[name]
        return np.array([self.number(text) for text in column.values], float)[column.codes]

    def times(
        self, name: str, unit: str, shortest: float, longest: float, *, blanks: bool = False
    ) -> Floats:
        """A column of measured times. A time outside the range is taken to be in another unit."""
        self.require([name])
        column, times = self.columns[name], self.numbers(name)
        commas = np.array(["," in text for text in column.values])[column.codes]
        if self.decimal_comma and commas.any() and any("." in text for text in column.values):
            cause = "the column has both commas and points, so either could mark thousands"
            fix = "write times with no thousands mark"
            raise self.error(int(commas.argmax()), name, cause, fix)
        excused = np.array([blanks and not text.strip() for text in column.values])[column.codes]
        for row in np.flatnonzero(~((times > 0) & (times < np.inf) | excused))[:1].tolist():
            cell = column.cell(row)
            cause = f"{cell[:40]!r} is not a positive number" if cell.strip() else "is empty"
            fix = "give a time above zero, with no unit or thousands mark, or remove the row"
            raise self.error(row, name, cause, fix)
        for row in np.flatnonzero((times < shortest) | (times > longest))[:1].tolist():
            cause = f"{times[row]:g} {unit} is not a plausible time"
            raise self.error(row, name, cause, f"give every time in {unit}")
        return times

    def require(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if name not in self.columns]:
            raise MetError(
                f"the header row has no column {', '.join(missing)}",
                file=self.path,
                fix=f"add it, or rename the column that holds it; needed: {', '.join(names)}",
            )


def read_sheet(path: Path, known: Collection[str]) -> Sheet:
    """Read a table. `known` column names tell its header from any title above it."""
    data = read_bytes(path, MAX_TABLE_BYTES)
    if data.startswith(b"PAR1") or (data and path.suffix.lower() == ".parquet"):
        sheet = _read_parquet(path, data)
    elif data.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise MetError("is a workbook or an archive", file=path, fix="save it as CSV or Parquet")
    else:
        sheet = _read_csv(path, decode_text(data, path), known)
    if not sheet.columns or not len(sheet):
        raise MetError("has no rows", file=path, fix="add a row below the header for each timing")
    return sheet


class _Coder:
    """Builds a column from its cells, some at a time, so that they are never all in memory."""

    def __init__(self) -> None:
        self._known: defaultdict[str, int] = defaultdict(count().__next__)
        self._codes: list[Indices] = []

    def add(self, cells: Sequence[str]) -> None:
        self._codes.append(np.fromiter(map(self._known.__getitem__, cells), np.int64, len(cells)))

    def column(self) -> Column:
        return Column(list(self._known), np.concatenate(self._codes))


def column_of(cells: Sequence[str]) -> Column:
    coder = _Coder()
    coder.add(cells)
    return coder.column()


def _read_parquet(path: Path, data: bytes) -> Sheet:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        fix = f"{install_extra('fit')}, or save the table as CSV"
        raise MetError("reading Parquet needs pyarrow", file=path, fix=fix) from None
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        if file.metadata.num_rows > MAX_ROWS:
            cause = f"has more than the limit of {MAX_ROWS:,} rows"
            raise MetError(cause, file=path, fix="split it into several files")
        table = file.read(use_threads=False)
        columns = []
        for cells in table.columns:
            if pa.types.is_dictionary(cells.type):
                cells = cells.cast(cells.type.value_type)
            coded = cells.combine_chunks().dictionary_encode(null_encoding="encode")
            values = ["" if cell is None else str(cell) for cell in coded.dictionary.to_pylist()]
            columns.append(Column(values, np.from_dlpack(coded.indices).astype(np.int64)))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = f"is not a Parquet table of plain columns ({error})"
        raise MetError(cause, file=path, fix="export or download it again") from None
    named = dict(zip(column_names(table.column_names, path), columns, strict=True))
    return Sheet(path, tuple(table.column_names), named, None)


def _read_csv(path: Path, text: str, known: Collection[str]) -> Sheet:
    if not text or text.isspace():
        raise MetError("is empty", file=path, fix="give a header row, then a row for each timing")
    table = CsvFile(path, io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline=""), known)
    while table.header and not table.header[-1].strip():
        table.header.pop()
    coders = {name: _Coder() for name in column_names(table.header, path)}
    cells: list[str] = []
    lines = array("q")

    def flush() -> None:
        for index, coder in enumerate(coders.values()):
            coder.add(cells[index :: len(coders)])
        cells.clear()

    for line, row in table.rows():
        cells += row
        lines.append(line)
        if len(cells) > _CHUNK_CELLS:
            flush()
    flush()
    columns = {name: coder.column() for name, coder in coders.items()}
    return Sheet(path, tuple(table.header), columns, np.array(lines), table.separator != ",")
