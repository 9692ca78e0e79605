"""`met kernels check --compile`: put each class's claims and the tree's sources to the compiler."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from msgspec import Struct

from met.cuda.assemble import PROBES, Support, instruction_support, ptx_version
from met.cuda.compiler import INSTALL, Built, Compiler, find_compiler
from met.cuda.predefined import TOOLKIT
from met.cuda.preprocess import Build
from met.errors import MetError
from met.hardware.check import Contradiction, subject_of
from met.hardware.device import DeviceClass
from met.hardware.registry import Registry
from met.progress import Progress

_CLAIMS = {"native": "has", "emulated": "emulates", "rejected": "lacks"}
_ANSWERS = {"emulated": "emulates", "rejected": "rejects"}
_FIXES = {"emulated": "emulated", "rejected": "lacks"}


class Compiled(Struct, frozen=True):
    findings: list[Contradiction]
    instructions: dict[str, dict[str, Support]]
    notes: tuple[str, ...]


def compile_tree(
    registry: Registry,
    classes: Sequence[DeviceClass],
    sources: dict[Path, str],
    flags: Build,
    progress: Progress,
) -> Compiled:
    """`sources` gives each file's name within its tree."""
    compiler = find_compiler()
    findings: list[Contradiction] = []
    archs: dict[str, str] = {}  # by class
    for device_class in sorted(classes, key=lambda each: (each.capability, each.id)):
        arch = device_class.arch
        if arch and ptx_version(compiler, arch):
            archs[device_class.id] = arch
        else:
            problem = f"ptxas does not know {arch}, the arch of class {device_class.id}"
            fix = f"correct the arch, or use {TOOLKIT}"
            subject, file = subject_of(registry, device_class), f"{device_class.id}/HARDWARE.toml"
            findings.append(Contradiction(subject, problem, fix, file))
    if archs:
        _require_working(compiler, next(iter(archs.values())))
    builds = list(product(sources, archs))
    total = len(archs) + len(builds)
    table: dict[str, dict[str, Support]] = {}

    def build(job: tuple[Path, str]) -> Built:
        source, name = job
        macros = (*registry.classes[name].macros, *flags.defines)
        return compiler.compile(source, archs[name], macros, flags.include_dirs)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    try:
        answers = pool.map(lambda arch: instruction_support(compiler, arch), archs.values())
        cubins = pool.map(build, builds)
        for done, (name, row) in enumerate(zip(archs, answers, strict=True)):
            progress(done, total)
            table[archs[name]] = row
            findings += _contradictions(registry, registry.classes[name], row)
        for done, ((source, name), built) in enumerate(zip(builds, cubins, strict=True)):
            progress(len(archs) + done, total)
            if built.cubin is None:
                subject = subject_of(registry, registry.classes[name])
                error = _relative(built.error, flags.include_dirs)
                # A header that is not found says nothing about the tree's claims.
                if absent := re.search(r"error: (.+): No such file", error):
                    cause = f"includes {absent[1]}, which nvcc cannot find"
                    raise MetError(cause, file=source, fix="give its folder with -I DIR")
                problem = f"does not compile for {archs[name]}: {error}"
                fix = "correct the source, or put it behind a guard"
                findings.append(Contradiction(subject, problem, fix, sources[source]))
    finally:
        pool.shutdown(cancel_futures=True)
    return Compiled(findings, table, _notes(classes, table))


def _require_working(compiler: Compiler, arch: str) -> None:
    """A compiler that cannot build an empty file says nothing about the tree."""
    with tempfile.TemporaryDirectory() as scratch:
        empty = Path(scratch, "empty.cu")
        empty.touch()
        built = compiler.compile(empty, arch, ())
    if built.cubin is None:
        raise MetError(f"nvcc cannot compile an empty file: {built.error}", fix=INSTALL)


def _contradictions(
    registry: Registry, device_class: DeviceClass, answers: dict[str, Support]
) -> Iterator[Contradiction]:
    for instruction, answer in answers.items():
        emulated = "emulated" if instruction in device_class.emulated else "rejected"
        claim = "native" if instruction in device_class.instructions else emulated
        if claim != answer and (answer != "accepted" or claim == "rejected"):
            yield Contradiction(
                subject_of(registry, device_class),
                f"class {device_class.id} says that {device_class.arch} {_CLAIMS[claim]} "
                f"{instruction}, but ptxas {_ANSWERS.get(answer, 'accepts')} it",
                f"list it under `{_FIXES.get(answer, 'instructions')}`",
                f"{device_class.id}/HARDWARE.toml",
            )


def _relative(message: str, roots: Sequence[Path]) -> str:
    for root in roots:
        message = message.replace(f"{root.resolve()}{os.sep}", "")
    return re.sub(r"\S*tmpxft\S*", "(generated)", re.sub(r"^root\d+/", "", message))


def _notes(classes: Sequence[DeviceClass], table: dict[str, dict[str, Support]]) -> tuple[str, ...]:
    notes = []
    if any("accepted" in row.values() for row in table.values()):
        notes.append(
            "with no nvdisasm, an emulated instruction looks like a native one; "
            "`pip install nvidia-cuda-nvdisasm` adds it"
        )
    claimed = {name for each in classes for name in each.instructions | each.emulated}
    if unprobed := sorted(claimed - PROBES.keys()):
        notes.append(f"there is no probe for {', '.join(unprobed)}")
    return tuple(notes)
