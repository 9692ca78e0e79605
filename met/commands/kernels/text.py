"""What `met kernels scan` and `met kernels check` report."""

from collections.abc import Mapping

from msgspec import Struct

from met.cuda.scan import Kernel
from met.hardware.check import Contradiction
from met.render.text import csv_text, notes_text, plain, plural, text_table

_AVAILABLE = {True: "yes", False: "no", None: "unknown"}
_CELLS = {"native": "Y", "accepted": "y", "emulated": "E", "rejected": "-"}
_LEGEND = "Y one hardware instruction, E emulated, y assembles (not disassembled), - rejected\n"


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


class CheckDocument(Struct, frozen=True):
    ok: bool
    findings: tuple[Contradiction, ...]
    checked: dict[str, int]
    instructions: Mapping[str, Mapping[str, str]] = {}  # by arch, then instruction; from ptxas
    notes: tuple[str, ...] = ()


def scan_table(document: ScanDocument) -> str:
    device, arch, kernels = document.device.id, document.arch, document.kernels
    answers = [_AVAILABLE[each.available] for each in kernels]
    summary = (
        f"{plain(device)} ({plain(arch)}): {answers.count('yes')} available, "
        f"{answers.count('no')} not, {answers.count('unknown')} unknown\n"
    )
    rows = [
        (answer, each.name, each.kind, f"{each.file}:{each.line}", each.reason)
        for each, answer in zip(kernels, answers, strict=True)
    ]
    table = text_table(("available", "name", "kind", "file", "reason"), rows)
    listed = table if rows else "No kernel is defined here.\n"
    return f"{listed}\n{summary}{notes_text(document.notes)}"


def scan_csv(document: ScanDocument) -> str:
    rows = (
        (each.name, each.file, each.line, each.kind, _AVAILABLE[each.available], each.reason)
        for each in document.kernels
    )
    return csv_text(("name", "file", "line", "kind", "available", "reason"), rows)


def check_text(document: CheckDocument) -> str:
    findings, instructions = document.findings, document.instructions
    parts = []
    if instructions:
        names = next(iter(instructions.values()))
        rows = ([name, *(_CELLS[row[name]] for row in instructions.values())] for name in names)
        parts.append(text_table(["instruction", *instructions], rows) + _LEGEND)
    for each in findings:
        place = f"{each.file}:{each.line}" if each.line else each.file
        line = ": ".join(filter(None, (place, each.subject, each.problem)))
        parts.append(f"{plain(line)}\nFix: {plain(each.fix)}\n")
    verdict = plural(len(findings), "contradiction") if findings else "No contradictions"
    if counts := ", ".join(f"{count} {what}" for what, count in document.checked.items()):
        verdict += f" in {counts}"
    parts.append(f"{verdict}.\n{notes_text(document.notes)}")
    return "\n".join(parts)


def check_csv(document: CheckDocument) -> str:
    rows = ((it.subject, it.problem, it.fix, it.file, it.line) for it in document.findings)
    return csv_text(("subject", "problem", "fix", "file", "line"), rows)
