"""`met kernels scan`: scan sources for a device, and note what the answer depends on."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec import Struct, structs

from met.commands.output import emit, progress, say_notes
from met.commands.shared import DeviceOption, OutOption, TableFormat, TreeOption, open_tree
from met.cuda import scan as scanner
from met.cuda.predefined import TOOLKIT
from met.cuda.scan import Build, Kernel, relative_name
from met.errors import MetError
from met.hardware.device import Device
from met.hardware.registry import Registry, load_registry
from met.progress import Progress
from met.render.text import csv_text, notes_text, plain, text_table

_MOST_MISSING_NOTED = 8
_AVAILABLE = {True: "yes", False: "no", None: "unknown"}


class ScannedDevice(Struct, frozen=True):
    id: str


class MissingInclude(Struct, frozen=True):
    name: str
    file: str
    line: int


class ScanDocument(Struct, frozen=True):
    device: ScannedDevice
    arch: str
    files: int
    kernels: tuple[Kernel, ...]
    missing_includes: tuple[MissingInclude, ...]  # the first place that asks for each
    notes: tuple[str, ...]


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
    format: TableFormat = "table",
    out: OutOption = None,
) -> None:
    """Say which kernels exist on a device, and which are compiled out, left empty or trap.

    Example: met kernels scan csrc --device h100-sxm -D ENABLE_FP8
    """
    build = Build(tuple(define or ()), tuple(undefine or ()), tuple(include or ()))
    registry = load_registry(open_tree(tree))
    with progress("Scanning") as update:
        document = _document(registry, path, registry.device(device), build, update)
    emit(document, format, out, {"table": _text, "csv": _csv})
    if format == "csv":
        say_notes(document.notes)


def _document(
    registry: Registry, path: Path, device: Device, build: Build, update: Progress
) -> ScanDocument:
    device_class = registry.class_of(device)
    _check_flags(build)
    # A guard that the class leaves undefined is known to be so, whatever header is missing.
    given = {each.partition("=")[0] for each in build.defines}
    unset = sorted(registry.guards.keys() - device_class.macros - given)
    build = structs.replace(build, undefines=(*build.undefines, *unset))
    result = scanner.scan(path, device_class, build, update)
    root = (path if path.is_dir() else path.parent).resolve()
    missing: dict[str, MissingInclude] = {}
    for header in sorted(result.missing, key=lambda header: header.angled):
        place = relative_name(header.file, root)
        missing.setdefault(header.name, MissingInclude(header.name, place, header.line))
    noted = list(missing.values())[:_MOST_MISSING_NOTED]
    notes = [f"missing include {header.name} ({header.file}:{header.line})" for header in noted]
    if missing:
        unnoted = len(missing) - len(noted)
        more = f"{unnoted} more are missing. " if unnoted else ""
        notes.append(f"{more}Use -I DIR to say where the headers are.")
    compiler = TOOLKIT if device_class.vendor == "nvidia" else "the vendor's compiler"
    notes.append(f"This was read as {compiler} would. A build may set macros or skip whole files.")
    scanned, includes = ScannedDevice(device.id), tuple(missing.values())
    return ScanDocument(scanned, device.arch, result.files, result.kernels, includes, tuple(notes))


def _check_flags(build: Build) -> None:
    for flag, values in (("-D", build.defines), ("-U", build.undefines)):
        for value in values:
            if not (value.partition("=")[0] if flag == "-D" else value).isidentifier():
                raise MetError(f"{value!r} is not a macro", field=flag, fix=f"write {flag} NAME")
    for folder in build.include_dirs:
        if not folder.is_dir():
            raise MetError("is not a folder", file=folder, field="-I", fix="check the path")


def _text(document: ScanDocument) -> str:
    device, arch, kernels = document.device.id, document.arch, document.kernels
    answers = [_AVAILABLE[each.available] for each in kernels]
    summary = (
        f"{plain(device)} ({plain(arch)}): {answers.count('yes')} available, "
        f"{answers.count('no')} not, {answers.count('unknown')} unknown\n"
    )
    rows = [
        (answer, kernel.name, kernel.kind, f"{kernel.file}:{kernel.line}", kernel.reason)
        for kernel, answer in zip(kernels, answers, strict=True)
    ]
    table = text_table(("available", "name", "kind", "file", "reason"), rows)
    listed = table if rows else "No kernel is defined here.\n"
    return f"{listed}\n{summary}{notes_text(document.notes)}"


def _csv(document: ScanDocument) -> str:
    rows = (
        (row.name, row.file, row.line, row.kind, _AVAILABLE[row.available], row.reason)
        for row in document.kernels
    )
    return csv_text(("name", "file", "line", "kind", "available", "reason"), rows)
