"""Read a table of timings, CSV or Parquet, as columns of text that repeat."""

import csv
import io
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from met.errors import MetError
from met.files import decode_text, read_bytes

MAX_TABLE_BYTES = 512 << 20
MAX_ROWS = 20_000_000
_SEPARATORS = ",;\t|"
_TITLE_LINES = 20  # how far down a header is looked for


class Column(Struct, frozen=True):
    """Each distinct cell once, so that it is parsed once, and which of them each row holds."""

    values: list[str]
    codes: NDArray[np.int64]

    def cell(self, row: int) -> str:
        return self.values[int(self.codes[row])]


class Sheet(Struct, frozen=True):
    path: Path
    header: tuple[str, ...]  # as written
    columns: dict[str, Column]  # by plain name, in the header's order
    lines: NDArray[np.int64] | None  # where each row is in a text file
    decimal_comma: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())).codes)

    def error(self, row: int, column: str, cause: str, fix: str) -> MetError:
        line = None if self.lines is None else int(self.lines[row])
        return MetError(cause, file=self.path, line=line, field=f"row {row + 1}, {column}", fix=fix)

    def number(self, text: str) -> float:
        """A cell as a number, or NaN. A comma is a decimal point only where no comma separates."""
        try:
            return float(text.replace(",", ".") if self.decimal_comma else text)
        except ValueError:
            return float("nan")

    def numbers(self, name: str) -> NDArray[np.float64]:
        column = self.columns[name]
        return np.array([self.number(text) for text in column.values], float)[column.codes]

    def times(self, name: str) -> NDArray[np.float64]:
        """A column of measured times, every one of them positive."""
        self.require([name])
        times = self.numbers(name)
        for row in np.flatnonzero(~((times > 0) & (times < np.inf)))[:1].tolist():
            cell = self.columns[name].cell(row)
            cause = f"{cell[:40]!r} is not a positive number" if cell.strip() else "is empty"
            fix = "give a time above zero, with no unit or thousands mark, or remove the row"
            raise self.error(row, name, cause, fix)
        return times

    def require(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if name not in self.columns]:
            raise MetError(
                f"the header row has no column {', '.join(missing)}",
                file=self.path,
                fix=f"add it, or rename the column that holds it; needed: {', '.join(names)}",
            )


def plain_name(written: str) -> str:
    return re.sub(r"[\s()-]+", "_", written.lower()).strip("_")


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


def column_of(cells: Sequence[str]) -> Column:
    codes = {cell: code for code, cell in enumerate(dict.fromkeys(cells))}
    return Column(list(codes), np.fromiter(map(codes.__getitem__, cells), np.int64, len(cells)))


def _named(path: Path, header: Sequence[str], columns: Sequence[Column]) -> dict[str, Column]:
    named: dict[str, Column] = {}
    for index, (written, column) in enumerate(zip(header, columns, strict=True)):
        name = plain_name(written) or f"column {index + 1}"
        if name in named:
            raise MetError("is in the header twice", file=path, field=name, fix="keep one column")
        named[name] = column
    return named


def _read_parquet(path: Path, data: bytes) -> Sheet:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise MetError(
            "reading Parquet needs pyarrow",
            file=path,
            fix='run `pip install ".[fit]"` in a clone of met, or save the table as CSV',
        ) from None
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
            values = ["" if each is None else str(each) for each in coded.dictionary.to_pylist()]
            columns.append(Column(values, np.from_dlpack(coded.indices).astype(np.int64)))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise MetError(
            f"is not a Parquet table of plain columns ({error})",
            file=path,
            fix="export or download it again",
        ) from None
    return Sheet(path, tuple(table.column_names), _named(path, table.column_names, columns), None)


def _find_header(lines: list[str], known: Collection[str]) -> tuple[int, str]:
    """The line and separator that yield the most known column names."""

    def names(line: str, separator: str) -> int:
        return sum(plain_name(cell.strip(' "')) in known for cell in line.split(separator))

    choices = [(at, separator) for at in range(len(lines)) for separator in _SEPARATORS]
    return max(choices, key=lambda choice: names(lines[choice[0]][:10_000], choice[1]))


def _read_csv(path: Path, text: str, known: Collection[str]) -> Sheet:
    if not text.strip():
        raise MetError("is empty", file=path, fix="give a header row, then a row for each timing")
    skipped, separator = _find_header(text.split("\n", _TITLE_LINES)[:_TITLE_LINES], known)
    body = io.StringIO(text.split("\n", skipped)[-1])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    # One flat list: a list for each row would keep the garbage collector busy.
    cells: list[str] = []
    lines: list[int] = []
    add: Callable[[list[str]], None] = cells.extend
    try:
        header = next(reader)
        while header and not header[-1].strip():
            header.pop()
        width = len(header)
        for row in reader:
            if not "".join(row).strip() or row[:width] == header:
                continue
            if len(row) != width:
                if row[0].startswith("#"):
                    continue
                if len(row) < width or "".join(row[width:]).strip():
                    raise MetError(
                        f"has {len(row)} cells, and the header has {width}",
                        file=path,
                        line=skipped + reader.line_num,
                        field=f"row {len(lines) + 1}",
                        fix=f"give each column one cell, and quote any that holds {separator!r}",
                    )
                del row[width:]
            add(row)
            lines.append(reader.line_num)
    except csv.Error as error:
        line = skipped + reader.line_num
        raise MetError(
            f"is not valid CSV ({error})", file=path, line=line, fix="mend the quotes near there"
        ) from None
    columns = [column_of(cells[index::width]) for index in range(width)]
    places = np.array(lines, np.int64) + skipped
    return Sheet(path, tuple(header), _named(path, header, columns), places, separator != ",")
