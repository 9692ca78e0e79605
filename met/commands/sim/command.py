"""`met sim`."""

import re
from math import prod
from pathlib import Path
from typing import Annotated, Literal

import typer

from met.commands.shared import (
    FORMAT,
    DeviceOption,
    OutOption,
    TreeOption,
    emit,
    open_tree,
    progress,
    say,
)
from met.errors import MetError
from met.render.text import record_json

_WHOLE = r"\d{1,3}(?:[,_]\d{3}){1,5}|\d{1,18}"
MAX_GRID_STEPS = 10**15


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
    from met.commands.sim import text as report
    from met.commands.sim.build import simulate_dump
    from met.commands.sim.page import sim_page
    from met.timeline.trace import trace_text

    args, sizes = _args(arg or []), None if grid is None else _grid(grid)
    paths = [path.resolve() for path in (file, trace, out) if path and not path.is_char_device()]
    if len(set(paths)) < len(paths):
        raise MetError(
            "the dump, --trace and --out must be different files", fix="give each its own name"
        )
    kernels = open_tree(tree)
    with progress(f"Simulating {file.name}") as update:
        result = simulate_dump(file, device, kernels, args, sizes, update)
    if trace is not None:
        emit(trace_text(result.tree), trace)
        say(f"Wrote {trace}; open it at https://ui.perfetto.dev")
    renderers = {
        "table": report.summary_text,
        "tree": report.summary_and_tree_text,
        "json": lambda result: record_json(report.sim_document(result)),
        "csv": report.stalls_csv,
        "html": sim_page,
    }
    emit(renderers[format](result), out)


def _args(pairs: list[str]) -> dict[str, int]:
    args: dict[str, int] = {}
    for pair in pairs:
        found = re.fullmatch(rf"\s*%?([^=\s]+)\s*=\s*([-+]?(?:{_WHOLE})|true|false)\s*", pair, re.I)
        if not found:
            raise MetError(
                f"{pair!r} is not a name and a whole number",
                field="--arg",
                fix="write it as --arg %0=37",
            )
        number = found[2].lower().replace("true", "1").replace("false", "0")
        value = int(number.replace(",", ""))
        if args.setdefault(found[1], value) != value:
            raise MetError(f"{found[1]} is given two values", field="--arg", fix="keep one")
    return args


def _grid(text: str) -> list[int]:
    parts = re.split(r"\s*[,xX*\u00d7]\s*|\s+", text.strip("()[], "))
    if not all(re.fullmatch(r"[1-9][0-9]{0,15}", part) for part in parts):
        raise MetError(
            f"{text!r} is not a list of sizes above zero", field="--grid", fix="write it as 32,32"
        )
    sizes = [int(part) for part in parts]
    if prod(sizes) > MAX_GRID_STEPS:
        raise MetError(
            f"has more than the limit of {MAX_GRID_STEPS:,} steps", field="--grid", fix="shrink it"
        )
    return sizes
