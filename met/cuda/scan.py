"""Say which kernels of a CUDA source exist on a class, and why the others do not."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, structs

from met.cuda.judge import Judge, Judgement
from met.cuda.outline import CudaFunction, outline
from met.cuda.predefined import predefined
from met.cuda.preprocess import Enter, Fork, Missing, Skipped, Sources, Unit, preprocess
from met.errors import MetError
from met.hardware.device import DeviceClass
from met.progress import Progress, silent

UNIT_SUFFIXES = (".cu", ".hip")
HEADER_SUFFIXES = (".cuh", ".h", ".hh", ".hpp", ".hxx", ".inl", ".inc", ".cpp", ".cc")
_BEST_FIRST = (True, None, False)


class Kernel(Struct, frozen=True):
    name: str
    file: str  # relative to the folder that was scanned, or to the file's own
    available: bool | None  # None when the sources do not tell
    reason: str
    line: int
    kind: str  # `kernel`, or `function` for device code that depends on a guard
    instructions: tuple[str, ...]  # the registry's instructions that it uses on this class


class Build(Struct, frozen=True):
    """What a build adds to the class's own macros: nvcc's -D, -U and -I."""

    defines: tuple[str, ...] = ()
    undefines: tuple[str, ...] = ()
    include_dirs: tuple[Path, ...] = ()


class ScanResult(Struct, frozen=True):
    kernels: tuple[Kernel, ...]
    missing: tuple[Missing, ...]
    files: int


def scan(
    path: Path, device_class: DeviceClass, build: Build | None = None, progress: Progress = silent
) -> ScanResult:
    """Scan a file or a folder. A header is judged as the files that include it see it."""
    build = build or Build()
    paths = source_files(path)
    root = (path if path.is_dir() else path.parent).resolve()
    sources, wanted = Sources(root, build.include_dirs), set(paths)
    macros = predefined(device_class)
    for define in build.defines:
        name, equals, value = define.partition("=")
        macros[name] = value if equals else "1"
    macros = {name: value for name, value in macros.items() if name not in build.undefines}
    found: dict[tuple[str, str], Kernel] = {}
    missing: set[Missing] = set()
    seen: set[Path] = set()
    for done, file in enumerate(paths):
        progress(done, len(paths))
        if file in seen:
            continue
        unit = preprocess(file, sources, macros, build.undefines)
        seen.update(unit.files)
        missing.update(unit.missing)
        for kernel in _unit_kernels(unit, device_class, root, wanted):
            known = found.setdefault((kernel.file, kernel.name), kernel)
            if _BEST_FIRST.index(kernel.available) < _BEST_FIRST.index(known.available):
                found[kernel.file, kernel.name] = kernel
    kernels = sorted(found.values(), key=lambda kernel: (kernel.file, kernel.line, kernel.name))
    return ScanResult(tuple(kernels), tuple(sorted(missing)), len(paths))


def source_files(path: Path) -> list[Path]:
    """The files to scan, translation units first."""
    if path.is_file():
        return [path.resolve()]
    if not path.is_dir():
        raise MetError("is not a file or a folder", file=path, fix="give a CUDA source's path")
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in UNIT_SUFFIXES + HEADER_SUFFIXES
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and file.is_file()
    ]
    if not files:
        raise MetError(
            "holds no CUDA source", file=path, fix="give a folder with .cu, .cuh or .h files in it"
        )
    files.sort(key=lambda file: file.suffix.lower() not in UNIT_SUFFIXES)
    return [file.resolve() for file in files]


def relative_name(path: Path, root: Path) -> str:
    shared = next(each for each in (root, *root.parents) if path.is_relative_to(each))
    return "../" * (len(root.parts) - len(shared.parts)) + path.relative_to(shared).as_posix()


def _unit_kernels(
    unit: Unit, device_class: DeviceClass, root: Path, wanted: set[Path]
) -> Iterable[Kernel]:
    outlines = {path: outline(items) for path, items in unit.files.items()}
    callable_by_name: defaultdict[str, list[CudaFunction]] = defaultdict(list)
    for function in (each for functions in outlines.values() for each in functions):
        # A missing header may define a function that the sources at hand compile out.
        if not function.is_kernel and not (function.context.removed_by and unit.missing):
            callable_by_name[function.name].append(function)
    judge = Judge(device_class, lambda name: callable_by_name.get(name, []))
    for path, functions in outlines.items():
        for name, versions in _by_name(functions).items():
            is_kernel = any(each.is_kernel for each in versions)
            if is_kernel or (path in wanted and any(map(_depends_on_a_guard, versions))):
                shown, judgement = _best(versions, judge)
                judgement = _within_unit(judgement, unit, device_class)
                yield Kernel(
                    name=name,
                    file=relative_name(path, root),
                    available=judgement.available,
                    reason=judgement.reason or "compiled in",
                    line=shown.line,
                    kind="kernel" if is_kernel else "function",
                    instructions=judgement.instructions,
                )


def _depends_on_a_guard(function: CudaFunction) -> bool:
    inside = any(isinstance(item, Enter | Skipped | Fork) for item in function.body)
    return inside or function.guarded or bool(function.context.removed_by)


def _by_name(functions: list[CudaFunction]) -> dict[str, list[CudaFunction]]:
    """Group overloads and alternatives under the shortest name that tells them from the rest."""
    groups: defaultdict[tuple[str, ...], list[CudaFunction]] = defaultdict(list)
    for function in functions:
        groups[function.qualified].append(function)
    members = Counter(qualified[:-1] for qualified in groups)
    short = {}
    for qualified, (function, *_) in groups.items():
        owner = function.context.owner
        # A wrapper such as `enable_sm90_or_later` is known by its class, not by its one member.
        whole_class = function.name == "operator()" or members[qualified[:-1]] == 1
        member = owner if whole_class else f"{owner}::{function.name}"
        short[qualified] = member if owner else function.name
    uses = Counter(short.values())
    return {
        name if uses[name] == 1 else "::".join(filter(None, qualified)): groups[qualified]
        for qualified, name in short.items()
    }


def _best(versions: list[CudaFunction], judge: Judge) -> tuple[CudaFunction, Judgement]:
    live = [each for each in versions if not each.context.removed_by]
    removed = [each for each in versions if each.context.removed_by]
    judged = sorted(
        ((each, judge.judgement(each)) for each in live or removed),
        key=lambda pair: _BEST_FIRST.index(pair[1].available),
    )
    function, judgement = judged[0]
    reason = judgement.reason
    if judgement.available is False and live and removed and "`" not in reason:
        reason = f"a stub ({reason}); the real one is {judge.judgement(removed[0]).reason}"
    elif judgement.available and not judged[-1][1].available:
        other = f"but for the overload at line {judged[-1][0].line}: {judged[-1][1].reason}"
        reason = f"{reason or 'compiled in'}; {other}"
    return function, structs.replace(judgement, reason=reason)


def _within_unit(judgement: Judgement, unit: Unit, device_class: DeviceClass) -> Judgement:
    """Apply what holds for a whole translation unit."""
    if device_class.vendor not in ("nvidia", "amd"):
        return Judgement(False, f"class {device_class.id} runs neither CUDA nor HIP")
    if device_class.vendor == "nvidia" and device_class.capability is None:
        return Judgement(None, f"class {device_class.id} names no CUDA arch, such as sm_90a")
    if unit.error:
        return Judgement(False, unit.error)
    if unit.possible_error and judgement.available:
        return Judgement(None, f"the build {unit.possible_error}")
    return judgement
