"""Scan sources and binaries for some devices and archs, and note what the answer depends on."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct, structs

from met.cuda import binary
from met.cuda.archs import chosen_image, in_order, parse_arch
from met.cuda.compile_commands import CompileCommand
from met.cuda.judge import Judgement
from met.cuda.predefined import TOOLKIT
from met.cuda.scan import (
    HEADER_SUFFIXES,
    UNIT_SUFFIXES,
    Build,
    Compilation,
    Kernel,
    files_under,
    is_unit,
    relative_name,
    root_of,
    scan_files,
    source_files,
)
from met.cuda.table import class_for, covers
from met.errors import MetError
from met.hardware.device import DeviceClass
from met.hardware.registry import Registry
from met.progress import Progress
from met.render.text import plural

_MOST_MISSING_NOTED = 8
Commands = dict[Path, list[CompileCommand]]


class ScannedDevice(Struct, frozen=True):
    id: str


class ScanTarget(Struct, frozen=True):
    arch: str
    device: str | None = None  # None for a bare arch

    @property
    def label(self) -> str:
        return self.device or self.arch


class MissingInclude(Struct, frozen=True):
    name: str
    file: str
    line: int


class ScannedBinary(Struct, frozen=True):
    file: str
    cubins: tuple[str, ...]
    ptx: tuple[str, ...]
    loads: bool | None  # whether any of its modules does; None if it has none that we can read
    reason: str
    modules: int  # The driver loads each source file's code apart from the rest.
    modules_loading: int
    arch: str
    device: str | None


class Change(Struct, frozen=True):
    subject: str
    target: str
    before: str | None  # None where a table has no such cell
    after: str | None
    reason: str


class ScanDocument(Struct, frozen=True):
    device: ScannedDevice  # This and `arch` are the first target's.
    arch: str
    files: int
    kernels: tuple[Kernel, ...]  # one for each kernel and target
    missing_includes: tuple[MissingInclude, ...]  # the first place that asks for each
    notes: tuple[str, ...]
    targets: tuple[ScanTarget, ...]
    binaries: tuple[ScannedBinary, ...]  # one for each file and target
    changes: tuple[Change, ...] | None = None  # with --check


class Inputs(Struct, frozen=True):
    root: Path
    sources: list[Path]
    binaries: list[Path]


def find_inputs(paths: Sequence[Path]) -> Inputs:
    """The binaries in a folder of .cu files are its build's output, and are passed over."""
    sources, binaries = list[Path](), list[Path]()
    for path in paths:
        if path.is_dir() and not files_under(path, UNIT_SUFFIXES):
            found = files_under(path, binary.SUFFIXES)
        else:
            named_as_source = path.suffix.lower() in UNIT_SUFFIXES + HEADER_SUFFIXES
            found = (
                [path] if path.is_file() and not named_as_source and binary.is_binary(path) else []
            )
        binaries += found
        if not found or (path.is_dir() and files_under(path, HEADER_SUFFIXES)):
            sources += source_files(path)
    return Inputs(root_of(paths), list(dict.fromkeys(sources)), list(dict.fromkeys(binaries)))


def find_targets(registry: Registry, names: Sequence[str]) -> dict[ScanTarget, DeviceClass]:
    """Each name is a device or an arch."""
    targets = {}
    built = {device_class.arch for device_class in registry.classes.values()}
    for name in names:
        arch = None if name in registry.devices else name if name in built else parse_arch(name)
        if arch:
            targets[ScanTarget(arch)] = class_for(registry, arch)
        else:
            device = registry.device(name)
            targets[ScanTarget(device.arch, device.id)] = registry.class_of(device)
    if not targets:
        raise MetError(
            "there is no device or arch to scan for", fix="add --device ID or --arch sm_90a"
        )
    return targets


def scan_document(
    registry: Registry,
    inputs: Inputs,
    targets: dict[ScanTarget, DeviceClass],
    build: Build,
    commands: Commands | None,
    update: Progress,
) -> ScanDocument:
    plans = [partial(_compilations, registry, each, build, commands) for each in targets.values()]
    results = scan_files(inputs.sources, inputs.root, plans, update)
    kernels = tuple(
        structs.replace(kernel, arch=target.arch, device=target.device)
        for target, result in zip(targets, results, strict=True)
        for kernel in result.kernels
    )
    missing: dict[str, MissingInclude] = {}
    for header in sorted((h for result in results for h in result.missing), key=lambda h: h.angled):
        place = relative_name(header.file, inputs.root)
        missing.setdefault(header.name, MissingInclude(header.name, place, header.line))
    read = [found for path in inputs.binaries for found in binary.read_binaries(path, update)]
    first = next(iter(targets))
    return ScanDocument(
        device=ScannedDevice(first.label),
        arch=first.arch,
        files=len(inputs.sources) + len(inputs.binaries),
        kernels=kernels,
        missing_includes=tuple(missing.values()),
        notes=_notes(list(missing.values()), list(targets.values()), commands)
        if inputs.sources
        else (),
        targets=tuple(targets),
        binaries=tuple(_loading(found, *target) for target in targets.items() for found in read),
    )


def _compilations(
    registry: Registry, target: DeviceClass, build: Build, commands: Commands | None, file: Path
) -> list[Compilation]:
    """How a file becomes the code that a target runs. That may be the code of an older arch."""
    compilations = []
    for command in (commands or {}).get(file, [CompileCommand(Build(), {})]):
        device_class, verdict = target, None
        image = chosen_image(command.images, target.capability or 0)
        if image and command.images[image] != target.arch:
            device_class = class_for(registry, command.images[image])
        elif command.images and not image:
            archs = ", ".join(in_order(image.arch for image in command.images))
            verdict = Judgement(False, f"{file.name} is built only for {archs}")
        elif commands and file not in commands and is_unit(file):
            verdict = Judgement(None, f"{file.name} is not among the build's compile commands")
        defines = (*command.build.defines, *build.defines)
        # A guard that the class leaves undefined is known to be so, whatever header is missing.
        unset = (
            registry.guards.keys() - device_class.macros - {d.partition("=")[0] for d in defines}
        )
        undefines = (*command.build.undefines, *build.undefines, *sorted(unset))
        folders = (*build.include_dirs, *command.build.include_dirs)
        merged = Build(defines, undefines, folders, command.build.forced_includes)
        compilations.append(Compilation(device_class, merged, verdict))
    return compilations


def _loading(found: binary.Binary, target: ScanTarget, device_class: DeviceClass) -> ScannedBinary:
    chosen = [chosen_image(module, device_class.capability or 0) for module in found.modules]
    loading = [image for image in chosen if image]
    ways = []
    if cubins := in_order(image.arch for image in loading if not image.is_ptx):
        ways.append(f"runs its code for {', '.join(cubins)}")
    if ptx := in_order(image.arch for image in loading if image.is_ptx):
        ways.append(f"a driver as new as its toolkit compiles its PTX for {', '.join(ptx)}")
    if len(loading) < len(chosen):
        part = f"{len(chosen) - len(loading)} of its {plural(len(chosen), 'module')}"
        ways.append(f"no kernel image is available for {part if loading else target.arch}")
    nothing = f"met does not read {found.unread}" if found.unread else "holds no CUDA code"
    images = [image for module in found.modules for image in module]
    return ScannedBinary(
        file=found.name,
        cubins=in_order(image.arch for image in images if not image.is_ptx),
        ptx=in_order(image.arch for image in images if image.is_ptx),
        loads=bool(loading) if chosen else None,
        reason="; ".join(ways) or nothing,
        modules=len(chosen),
        modules_loading=len(loading),
        arch=target.arch,
        device=target.device,
    )


def _notes(
    missing: list[MissingInclude], classes: list[DeviceClass], commands: Commands | None
) -> tuple[str, ...]:
    noted = missing[:_MOST_MISSING_NOTED]
    notes = [f"missing include {header.name} ({header.file}:{header.line})" for header in noted]
    if missing:
        unnoted = len(missing) - len(noted)
        more = f"{unnoted} more are missing. " if unnoted else ""
        notes.append(f"{more}Use -I DIR to say where the headers are.")
    if strange := [
        each.arch or "" for each in classes if each.capability and not covers(each.arch or "")
    ]:
        notes.append(f"{TOOLKIT} does not build {', '.join(strange)}, so PTX is unknown there.")
    compiler = (
        TOOLKIT if all(each.vendor == "nvidia" for each in classes) else "the vendor's compiler"
    )
    caution = "" if commands else " A build may set macros or skip whole files."
    return (*notes, f"This was read as {compiler} would.{caution}")
