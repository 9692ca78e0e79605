"""`met kernels scan`: its flags, and its report as text."""

import re
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs

from met.commands.kernels.build_options import DefineOption, IncludeOption, build_of
from met.commands.kernels.scan_document import (
    ScanDocument,
    find_inputs,
    find_targets,
    scan_document,
)
from met.commands.kernels.scan_table import (
    binary_status,
    changes_between,
    read_table,
    table_of,
    table_text,
)
from met.commands.output import emit, progress, say_notes
from met.commands.shared import TableFormat, TreeOption, device_ids, open_tree
from met.cuda.archs import in_order, parse_arch
from met.cuda.compile_commands import read_compile_commands
from met.errors import MetError
from met.findings import VERDICTS
from met.hardware.registry import load_registry
from met.render.text import csv_text, notes_text, plain, plural, sections, text_table


def scan(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="CUDA sources, folders, wheels or libraries."),
    ],
    device: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="A device. Repeat it for more.", autocompletion=device_ids),
    ] = None,
    arch: Annotated[
        list[str] | None, typer.Option(metavar="A[,A...]", help="Archs, such as sm_80,sm_90a.")
    ] = None,
    compile_commands: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Take each file's macros, includes and archs from here."),
    ] = None,
    include: IncludeOption = None,
    define: DefineOption = None,
    undefine: Annotated[
        list[str] | None,
        typer.Option("--undefine", "-U", metavar="NAME", help="Nothing sets this macro."),
    ] = None,
    tree: TreeOption = None,
    format: TableFormat = "table",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here, in a form to commit.")
    ] = None,
    check: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Exit 1 if an answer differs from this file's."),
    ] = None,
) -> None:
    """Say which kernels of a source work on each device, and whether a binary loads.

    Example: met kernels scan csrc --device h100-sxm --arch sm_80,sm_120a
    """
    build, registry = build_of(define, undefine, include), load_registry(open_tree(tree))
    if check and out and check.resolve() == out.resolve():
        raise MetError(
            "is the file that --check reads", file=out, field="--out", fix="give one of the two"
        )
    committed, inputs = check and read_table(check), find_inputs(paths)
    commands = (
        read_compile_commands(compile_commands, set(inputs.sources)) if compile_commands else None
    )
    archs = [name for names in arch or () for name in re.findall(r"[^\s,;]+", names)]
    for name in archs:
        if not parse_arch(name) and all(each.arch != name for each in registry.classes.values()):
            raise MetError(
                f"{name!r} is not an arch", field="--arch", fix="write it as sm_90a or gfx942"
            )
    every_command = chain.from_iterable((commands or {}).values())
    built = (image.arch for command in every_command for image in command.images)
    names = [*(device or ()), *archs] or (committed.targets if committed else in_order(built))
    if compile_commands and not names:
        fix = "add --device ID or --arch sm_90a"
        raise MetError("names no arch in its commands", file=compile_commands, fix=fix)
    with progress("Scanning") as update:
        document = scan_document(
            registry, inputs, find_targets(registry, names), build, commands, update
        )
    if committed:
        document = structs.replace(document, changes=changes_between(committed, table_of(document)))
    text = _changes_text if committed else _committed_text if out else _text
    emit(document, format, out, {"table": text, "csv": _csv})
    if format == "csv" or (format == "table" and text is _committed_text):
        say_notes(document.notes)
    if document.changes:
        raise typer.Exit(1)


def _committed_text(document: ScanDocument) -> str:
    return table_text(table_of(document))


def _text(document: ScanDocument) -> str:
    several = len(document.targets) > 1
    rows = [
        (VERDICTS[row.available], row.name, row.kind, f"{row.file}:{row.line}", row.reason)
        for row in document.kernels
    ]
    kernels = text_table(("available", "name", "kind", "file", "reason"), rows) if rows else ""
    summary = ""
    for target in document.targets if rows or not document.binaries else ():
        counts = Counter(
            k.available for k in document.kernels if (k.device or k.arch) == target.label
        )
        name = f"{target.device} ({target.arch})" if target.device else target.arch
        tally = f"{counts[True]} available, {counts[False]} not, {counts[None]} unknown"
        summary += f"{plain(name)}: {tally}\n"
    if several and rows:
        kernels = _matrix_text(document)
    listed = sections(kernels, _binaries_text(document)) or "No kernel is defined here.\n"
    return sections(listed, summary + notes_text(document.notes))


def _matrix_text(document: ScanDocument) -> str:
    """A column for each target, and then the reason for each answer that is not a plain yes."""
    table = table_of(structs.replace(document, binaries=()))
    targets_by_reason: dict[tuple[str, str], list[str]] = {}
    for (subject, target), cell in table.cells.items():
        if cell != "yes":
            targets_by_reason.setdefault((subject, table.reasons[subject, target]), []).append(
                target
            )
    reasons = (
        plain(f"{subject} on {', '.join(targets)}: {reason}") + "\n"
        for (subject, reason), targets in sorted(targets_by_reason.items())
    )
    return sections(table_text(table).partition("\n")[2], "".join(reasons))


def _binaries_text(document: ScanDocument) -> str:
    texts: dict[str, str] = {}
    for row in document.binaries:
        held = f"  cubins: {' '.join(row.cubins) or 'none'}\n  PTX: {' '.join(row.ptx) or 'none'}\n"
        loads = plain(f"  loads on {row.device or row.arch}: {binary_status(row)}; {row.reason}")
        texts[row.file] = texts.get(row.file, f"{plain(row.file)}\n{held}") + loads + "\n"
    return sections(*texts.values())


def _changes_text(document: ScanDocument) -> str:
    if not document.changes:
        return f"No change on {plain(', '.join(target.label for target in document.targets))}.\n"
    lines = (
        f"{plain(change.subject)} on {plain(change.target)}: {change.before or 'absent'} -> "
        f"{change.after or 'absent'}\n  {plain(change.reason)}\n"
        for change in document.changes
    )
    advice = "If they are meant, run this with --out in place of --check."
    return f"{''.join(lines)}\n{plural(len(document.changes), 'change')}. {advice}\n"


def _csv(document: ScanDocument) -> str:
    rows: list[tuple[object, ...]] = [
        (k.name, k.file, k.line, k.kind, VERDICTS[k.available], k.reason, k.arch, k.device or "")
        for k in document.kernels
    ]
    rows += [
        ("", b.file, "", "binary", VERDICTS[b.loads], b.reason, b.arch, b.device or "")
        for b in document.binaries
    ]
    header = ("name", "file", "line", "kind", "available", "reason", "arch", "device")
    return csv_text(header, rows)
