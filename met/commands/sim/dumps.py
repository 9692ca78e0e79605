"""The dumps that `met sim` is given: files or a table of them, each with its grid and scalars."""

import gzip
import io
import re
import zlib
from math import prod
from pathlib import Path

from msgspec import Struct

from met.errors import MetError
from met.files import decode_text, read_bytes, wrong_file
from met.render.text import plural

MAX_GRID_STEPS = 10**15
MAX_DUMP_BYTES = 64 << 20
TIME_COLUMN = "measured_us"
_WHOLE = r"\d{1,3}(?:[,_]\d{3}){1,5}|\d{1,18}"
_GZIP, _BYTECODE = b"\x1f\x8b", b"ML\xefR"


class Dump(Struct, frozen=True):
    path: Path
    grid: list[int] | None
    args: dict[str, int]
    measured_ns: float | None = None


def given_dumps(files: list[Path], grids: list[str], pairs: list[str]) -> list[Dump]:
    if len(grids) not in (0, 1, len(files)):
        cause = f"is given {len(grids)} times, for {plural(len(files), 'file')}"
        raise MetError(cause, field="--grid", fix="give one for all, or one for each file in order")
    sizes = [_grid(text) for text in grids]
    dumps = []
    for index, path in enumerate(files):
        dump = Dump(path, sizes[index % len(sizes)] if sizes else None, _args(pairs))
        dumps += _listed(dump) if is_table(path) else [dump]
    return dumps


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".parquet")


def _listed(table: Dump) -> list[Dump]:
    """A table's rows. Each takes the command's own grid and scalars where it has none."""
    from met.measurements.timings import read_sheet  # It needs NumPy, which one dump does not.

    sheet = read_sheet(table.path, ("file", "grid", "args", TIME_COLUMN))
    sheet.require(["file"])
    times_ns: list[float | None] = [None] * len(sheet)
    if TIME_COLUMN in sheet.columns:
        times_ns = (1e3 * sheet.times(TIME_COLUMN, "microseconds", 0.1, 1e9)).tolist()
    dumps = []
    for row, time_ns in enumerate(times_ns):
        if not (name := sheet.text(row, "file")):
            raise sheet.error(row, "file", "is empty", "name a dump, from the table's own folder")
        try:
            grid = _grid(text) if (text := sheet.text(row, "grid")) else table.grid
            args = table.args | _args(sheet.text(row, "args").split())
        except MetError as error:
            column = "grid" if error.field == "--grid" else "args"
            raise sheet.error(row, column, error.cause, error.fix) from None
        dumps.append(Dump(table.path.parent / name, grid, args, time_ns))
    return dumps


def _args(pairs: list[str]) -> dict[str, int]:
    args: dict[str, int] = {}
    for pair in pairs:
        if listed := re.fullmatch(r"([^=]+)=\s*\[([^=\[\]]*)\]\s*", pair):
            name, numbers = listed[1].strip(), listed[2].split(",")
            pairs_of_list = [f"{name}[{index}]={n}" for index, n in enumerate(numbers)]
            args |= _args(pairs_of_list)
            continue
        found = re.fullmatch(rf"\s*%?([^=\s]+)\s*=\s*([-+]?(?:{_WHOLE})|true|false)\s*", pair, re.I)
        if not found:
            cause = f"{pair!r} is not a name and a whole number"
            raise MetError(cause, field="--arg", fix="write it as --arg %0=37")
        number = found[2].lower().replace("true", "1").replace("false", "0")
        value = int(number.replace(",", ""))
        if args.setdefault(found[1], value) != value:
            raise MetError(f"{found[1]} is given two values", field="--arg", fix="keep one")
    return args


def _grid(text: str) -> list[int]:
    parts = re.split(r"\s*[,xX*\u00d7]\s*|\s+", text.strip("()[], "))
    if not all(re.fullmatch(r"[1-9][0-9]{0,15}", part) for part in parts):
        cause = f"{text!r} is not a list of sizes above zero"
        raise MetError(cause, field="--grid", fix="write it as 32,32")
    sizes = [int(part) for part in parts]
    if prod(sizes) > MAX_GRID_STEPS:
        cause = f"has more than the limit of {MAX_GRID_STEPS:,} steps"
        raise MetError(cause, field="--grid", fix="give a smaller grid")
    return sizes


def read_dump(path: Path) -> str:
    data = read_bytes(path, MAX_DUMP_BYTES)
    if data.startswith(_GZIP):
        data = _unpacked(data, path)
    if data.startswith(_BYTECODE):
        raise MetError("is MLIR bytecode", file=path, fix="give the dump's text form")
    return decode_text(data, path)


def _unpacked(packed: bytes, path: Path) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(packed)) as stream:
            data = stream.read(MAX_DUMP_BYTES + 1)
    except (EOFError, OSError, zlib.error):
        cause = "is a truncated or damaged gzip file"
        raise MetError(cause, file=path, fix="copy the file again") from None
    if len(data) > MAX_DUMP_BYTES:
        cause = f"unpacks to more than the limit of {MAX_DUMP_BYTES >> 20} MiB"
        raise wrong_file(cause).at(file=path)
    return data
