"""`met sim`: read a kernel dump, plain or gzipped, and simulate it on a device."""

import gzip
import io
import re
import zlib
from math import prod
from pathlib import Path
from typing import Annotated, Literal

import typer

from met.commands.output import emit, progress, say, write
from met.commands.shared import FORMAT, DeviceOption, OutOption, TreeOption, open_tree
from met.commands.sim import report
from met.errors import MetError
from met.files import decode_text, read_bytes
from met.hardware.registry import load_registry
from met.kernelsim.kernel import simulate
from met.render.text import record_json, sections
from met.timeline.text import tree_text
from met.timeline.trace import trace_text

_WHOLE = r"\d{1,3}(?:[,_]\d{3}){1,5}|\d{1,18}"
MAX_GRID_STEPS = 10**15
MAX_DUMP_BYTES = 64 << 20
_GZIP, _BYTECODE = b"\x1f\x8b", b"ML\xefR"


def sim(
    file: Annotated[Path, typer.Argument(help="A Mosaic, LLO or TTGIR dump, plain or gzipped.")],
    device: DeviceOption,
    arg: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="Set a scalar of the dump, with or without its %."),
    ] = None,
    grid: Annotated[
        str | None,
        typer.Option(metavar="X,Y,Z", help="Triton's launch grid, or another for a TPU kernel."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a timeline for Perfetto.")
    ] = None,
    format: Annotated[Literal["table", "tree", "json", "csv", "html"], FORMAT] = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Simulate a kernel's compiler dump, and say where it waits.

    `--format tree` adds the folded events, and `--format csv` lists the stalls.

    Example: met sim matmul.ttgir --device h100-sxm --grid 32,32 --trace matmul.json
    """
    args, sizes = _args(arg or []), None if grid is None else _grid(grid)
    paths = [path.resolve() for path in (file, trace, out) if path and not path.is_char_device()]
    if len(set(paths)) < len(paths):
        cause = "the dump, --trace and --out must be different files"
        raise MetError(cause, fix="give each its own name")
    target = load_registry(open_tree(tree)).device(device)
    with progress(f"Simulating {file.name}") as update:
        text = read_dump(file)
        try:
            result = simulate(text, target, args, sizes, progress=update)
        except MetError as error:
            raise error.at(file=file) from None
    if trace is not None:
        write(trace_text(result.tree), trace)
        say(f"Wrote {trace}; open it at https://ui.perfetto.dev")
    renderers = {
        "table": report.summary_text,
        "tree": lambda result: sections(report.summary_text(result), tree_text(result.tree)),
        "json": lambda result: record_json(report.sim_document(result)),
        "csv": report.stalls_csv,
        "html": report.sim_page,
    }
    emit(result, format, out, renderers)


def _args(pairs: list[str]) -> dict[str, int]:
    args: dict[str, int] = {}
    for pair in pairs:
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
        raise MetError(cause, file=path, fix="check that this is the right file")
    return data
