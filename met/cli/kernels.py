"""`met kernels check` and `met kernels scan`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from met.cli.shared import DeviceOption, OutOption, TreeOption, emit, open_tree, progress, say


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the answer.")]


def check(
    compile_too: Annotated[
        bool,
        typer.Option("--compile", help="Also ask ptxas and nvcc, for every NVIDIA class. No GPU."),
    ] = False,
    tree: TreeOption = None,
    output: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that a tree's devices, classes, rules and sources agree. Exit 1 if they do not.

    Example: met kernels check --compile
    """
    from msgspec import structs

    from met.report.kernels import check_csv, check_text
    from met.report.text import json_text
    from met.workflows.kernels import check_tree

    opened = open_tree(tree)
    with progress("Checking") as update:
        report = check_tree(opened, compile_too=compile_too, progress=update)
    if output is Format.json:
        emit(json_text({"ok": not report.findings, **structs.asdict(report)}), out)
    elif output is Format.csv:
        emit(check_csv(report.findings), out)
    else:
        emit(check_text(report.findings, report.checked, report.instructions, report.notes), out)
    if report.findings:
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
    output: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Say which kernels exist on a device, and which are compiled out, left empty or trap.

    Example: met kernels scan csrc --device h100-sxm -D ENABLE_FP8
    """
    from msgspec import structs

    from met.cuda.scan import Build
    from met.report.kernels import scan_csv, scan_table
    from met.report.text import json_text
    from met.workflows.scan import scan_sources

    build = Build(tuple(define or ()), tuple(undefine or ()), tuple(include or ()))
    opened = open_tree(tree)
    with progress("Scanning") as update:
        report = scan_sources(opened, path, device, build, update)
    if output is Format.json:
        emit(json_text(structs.asdict(report) | {"device": {"id": report.device}}), out)
    elif output is Format.csv:
        emit(scan_csv(report.kernels), out)
        say("\n".join(f"Note: {note}" for note in report.notes))
    else:
        emit(scan_table(report.device, report.arch, report.kernels, report.notes), out)
