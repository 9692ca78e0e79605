"""Say which kernels of a CUDA source exist on a class, and why the others do not."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from met.cuda.digest import Function, ParsedFile
from met.cuda.judge import Judge, Judgement, Memo
from met.cuda.predefined import predefined
from met.cuda.preprocess import Build as Build
from met.cuda.preprocess import Missing, Sources, Unit, preprocess
from met.errors import MetError
from met.findings import VERDICTS
from met.hardware.device import DeviceClass
from met.progress import Progress, silent

UNIT_SUFFIXES = (".cu", ".hip")
HEADER_SUFFIXES = (".cuh", ".h", ".hh", ".hpp", ".hxx", ".inl", ".inc", ".cpp", ".cc")
_rank = (True, None, False).index  # the best answer first


# `partly` is available, though some variants do not build. `error` stops the compiler.
Status = Literal["yes", "partly", "no", "error", "unknown"]


class Kernel(Struct, frozen=True):
    name: str
    file: str  # relative to the folder that was scanned, or to the file's own
    available: bool | None  # None when the sources do not tell
    reason: str
    line: int
    kind: str  # `kernel`, or `function` for device code that depends on a guard
    instructions: tuple[str, ...]  # the registry's instructions that it uses on this class
    status: Status
    arch: str
    device: str | None = None


class Compilation(Struct, frozen=True):
    """One way in which a file is compiled for a target."""

    device_class: DeviceClass
    build: Build
    verdict: Judgement | None = None  # what holds for all its kernels, whatever the source says


Target = Callable[[Path], Sequence[Compilation]]


class ScanResult(Struct, frozen=True):
    kernels: tuple[Kernel, ...]
    missing: tuple[Missing, ...]


def scan(path: Path, device_class: DeviceClass, build: Build | None = None) -> ScanResult:
    """Scan a file or a folder for one class."""
    compilations = [Compilation(device_class, build or Build())]
    return scan_files(source_files(path), root_of([path]), [lambda _: compilations])[0]


def scan_files(
    paths: Sequence[Path], root: Path, targets: Sequence[Target], progress: Progress = silent
) -> list[ScanResult]:
    """Scan for every target in one pass. A header is judged as the files that include it see it."""
    scanner = _Scanner(root, set(paths))
    tallies = [_Tally() for _ in targets]
    for done, path in enumerate(sorted(paths, key=lambda path: not is_unit(path))):
        progress(done, len(paths))
        for target, tally in zip(targets, tallies, strict=True):
            for compilation in () if path in tally.seen else target(path):
                scanner.add_unit(path, compilation, tally)
    return [tally.result() for tally in tallies]


def is_unit(path: Path) -> bool:
    return path.suffix.lower() in UNIT_SUFFIXES


def files_under(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and file.is_file()
    ]


def source_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path.resolve()]
    if not path.is_dir():
        raise MetError("is not a file or a folder", file=path, fix="give a CUDA source's path")
    if not (files := files_under(path, UNIT_SUFFIXES + HEADER_SUFFIXES)):
        fix = "give a folder with .cu, .cuh or .h files in it, or a wheel or a library"
        raise MetError("holds no CUDA source", file=path, fix=fix)
    return [file.resolve() for file in files]


def root_of(paths: Sequence[Path]) -> Path:
    """The folder that files are named from."""
    return Path(os.path.commonpath([(p if p.is_dir() else p.parent).resolve() for p in paths]))


def relative_name(path: Path, root: Path) -> str:
    shared = next(each for each in (root, *root.parents) if path.is_relative_to(each))
    return "../" * (len(root.parts) - len(shared.parts)) + path.relative_to(shared).as_posix()


class _Tally(Struct):
    """What the scan has found for one target."""

    kernels: dict[tuple[Path, str], Kernel] = {}
    missing: set[Missing] = set()
    seen: set[Path] = set()

    def result(self) -> ScanResult:
        kernels = sorted(self.kernels.values(), key=lambda row: (row.file, row.line, row.name))
        return ScanResult(tuple(kernels), tuple(sorted(self.missing)))


class _Scanner:
    def __init__(self, root: Path, wanted: set[Path]) -> None:
        self.root, self.wanted, self.sources = root, wanted, Sources(root)
        self.parsed: dict[int, ParsedFile] = {}  # by the id of the items, which `Sources` interns
        self.memo: Memo = {}

    def add_unit(self, source: Path, compilation: Compilation, tally: _Tally) -> None:
        device_class = compilation.device_class
        unit = preprocess(source, self.sources, predefined(device_class), compilation.build)
        tally.seen.update(unit.files)
        tally.missing.update(unit.missing)
        for items in unit.files.values():
            if id(items) not in self.parsed:
                self.parsed[id(items)] = ParsedFile(items)
        files = {path: self.parsed[id(items)] for path, items in unit.files.items()}
        missing = [header.name for header in sorted(unit.missing, key=lambda each: each.angled)]
        judge = Judge(device_class, list(files.values()), missing, self.memo)
        for path, file in files.items():
            for name, is_kernel, versions in file.rows:
                known = tally.kernels.get((path, name))
                if (known and known.available) or not (is_kernel or path in self.wanted):
                    continue
                shown, judgement = _best(versions, judge)
                judgement = compilation.verdict or _within_unit(judgement, unit, device_class)
                if not known or _rank(judgement.available) < _rank(known.available):
                    tally.kernels[path, name] = Kernel(
                        name=name,
                        file=relative_name(path, self.root),
                        available=judgement.available,
                        reason=judgement.reason or judgement.partly or "compiled in",
                        line=shown.source.line,
                        kind="kernel" if is_kernel else "function",
                        instructions=judgement.instructions,
                        status=_status(judgement),
                        arch=device_class.arch or "",
                    )


def _status(judgement: Judgement) -> Status:
    if judgement.available and judgement.partly:
        return "partly"
    return "error" if judgement.rejected else VERDICTS[judgement.available]


def _best(versions: list[Function], judge: Judge) -> tuple[Function, Judgement]:
    live = [each for each in versions if not each.source.context.removed_by]
    removed = [each for each in versions if each.source.context.removed_by]
    judged = sorted(
        ((each, judge.judgement(each)) for each in live or removed),
        key=lambda pair: (_rank(pair[1].available), pair[1].rejected),
    )
    function, judgement = judged[0]
    reason = judgement.reason
    if (
        judgement.available is False
        and live
        and removed
        and "`" not in reason
        and not judgement.rejected
    ):
        reason = f"a stub ({reason}); the real one is {judge.judgement(removed[0]).reason}"
    elif judgement.available and not (worst := judged[-1][1]).available:
        other = f"but for the overload at line {judged[-1][0].source.line}: {worst.reason}"
        reason = f"{reason or 'compiled in'}; {other}"
        judgement = structs.replace(judgement, partly=other if worst.rejected else judgement.partly)
    return function, structs.replace(judgement, reason=reason)


def _within_unit(judgement: Judgement, unit: Unit, device_class: DeviceClass) -> Judgement:
    """Apply what holds for a whole translation unit."""
    if device_class.vendor not in ("nvidia", "amd"):
        return Judgement(False, f"class {device_class.id} runs neither CUDA nor HIP")
    if device_class.vendor == "nvidia" and device_class.capability is None:
        return Judgement(None, f"class {device_class.id} names no CUDA arch, such as sm_90a")
    if unit.error:
        return Judgement(False, unit.error, rejected=True)
    if unit.possible_error and judgement.available:
        return Judgement(None, f"the build {unit.possible_error}")
    return judgement
