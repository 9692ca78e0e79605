"""`met kernels scan`: scan sources for a device, and note what the answer leans on."""

from pathlib import Path

from msgspec import structs

from met.commands.kernels.text import MissingInclude, ScanDocument, ScannedDevice
from met.cuda.predefined import TOOLKIT
from met.cuda.scan import Build, relative_name, scan
from met.errors import MetError
from met.hardware.registry import load_registry
from met.progress import Progress
from met.tree import Tree

_MOST_MISSING_NOTED = 8


def scan_sources(
    tree: Tree, path: Path, device_name: str, build: Build, progress: Progress
) -> ScanDocument:
    registry = load_registry(tree)
    device = registry.device(device_name)
    device_class = registry.class_of(device)
    _check_flags(build)
    # A guard that the class leaves undefined is known to be so, whatever header is missing.
    given = {each.partition("=")[0] for each in build.defines}
    unset = sorted(registry.guards.keys() - device_class.macros - given)
    build = structs.replace(build, undefines=(*build.undefines, *unset))
    result = scan(path, device_class, build, progress)
    root = (path if path.is_dir() else path.parent).resolve()
    missing: dict[str, MissingInclude] = {}
    for each in sorted(result.missing, key=lambda each: each.angled):
        place = relative_name(each.file, root)
        missing.setdefault(each.name, MissingInclude(each.name, place, each.line))
    notes = [
        f"missing include {each.name} ({each.file}:{each.line})"
        for each in list(missing.values())[:_MOST_MISSING_NOTED]
    ]
    if missing:
        more = len(missing) - len(notes)
        notes.append(f"{more} more are missing; " * bool(more) + "-I DIR says where headers are")
    compiler = TOOLKIT if device_class.vendor == "nvidia" else "the vendor's compiler"
    notes.append(f"read as {compiler} would; a build file may set macros or leave out whole files")
    return ScanDocument(
        ScannedDevice(device.id),
        device.arch,
        result.files,
        result.kernels,
        tuple(missing.values()),
        tuple(notes),
    )


def _check_flags(build: Build) -> None:
    for flag, values in (("-D", build.defines), ("-U", build.undefines)):
        for value in values:
            if not (value.partition("=")[0] if flag == "-D" else value).isidentifier():
                raise MetError(f"{value!r} is not a macro", field=flag, fix=f"write {flag} NAME")
    for folder in build.include_dirs:
        if not folder.is_dir():
            raise MetError("is not a folder", file=folder, field="-I", fix="check the path")
