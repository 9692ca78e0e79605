"""`met kernels check` and `met kernels scan`."""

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
    say_notes,
)
from met.render.text import record_json


def check(
    compile_too: Annotated[
        bool,
        typer.Option("--compile", help="Also ask ptxas and nvcc, for every NVIDIA class. No GPU."),
    ] = False,
    tree: TreeOption = None,
    format: Annotated[Literal["table", "json", "csv"], FORMAT] = "table",
    out: OutOption = None,
) -> None:
    """Check that a tree's devices, classes, rules and sources agree. Exit 1 if they do not.

    Example: met kernels check --compile
    """
    from met.commands.kernels.check import check_tree
    from met.commands.kernels.text import check_csv, check_text

    opened = open_tree(tree)
    with progress("Checking") as update:
        document = check_tree(opened, compile_too=compile_too, progress=update)
    renderers = {"table": check_text, "json": record_json, "csv": check_csv}
    emit(renderers[format](document), out)
    if not document.ok:
        raise typer.Exit(1)


def scan(
    path: Annotated[Path, typer.Argument(help="A CUDA source, or a folder of them.")],
    device: DeviceOption,
    include: Annotated[
        list[Path] | None,
        typer.Option("--include", "-I", metavar="DIR", help="Look for headers here too."),
    ] = None,
    define: Annotated[
        list[str] | None,
        typer.Option("--define", "-D", metavar="NAME[=VALUE]", help="The build sets this macro."),
    ] = None,
    undefine: Annotated[
        list[str] | None,
        typer.Option("--undefine", "-U", metavar="NAME", help="Nothing sets this macro."),
    ] = None,
    tree: TreeOption = None,
    format: Annotated[Literal["table", "json", "csv"], FORMAT] = "table",
    out: OutOption = None,
) -> None:
    """Say which kernels exist on a device, and which are compiled out, left empty or trap.

    Example: met kernels scan csrc --device h100-sxm -D ENABLE_FP8
    """
    from met.commands.kernels.scan import scan_sources
    from met.commands.kernels.text import scan_csv, scan_table
    from met.cuda.scan import Build

    build = Build(tuple(define or ()), tuple(undefine or ()), tuple(include or ()))
    opened = open_tree(tree)
    with progress("Scanning") as update:
        document = scan_sources(opened, path, device, build, update)
    renderers = {"table": scan_table, "json": record_json, "csv": scan_csv}
    emit(renderers[format](document), out)
    if format == "csv":
        say_notes(document.notes)
