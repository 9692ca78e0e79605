"""Render a scan, a check of a tree, and a measured roofline."""

from collections.abc import Mapping, Sequence
from typing import Any

from met.cuda.scan import Kernel
from met.hardware.check import Finding
from met.report.text import csv_text, plain, text_table

_AVAILABLE = {True: "yes", False: "no", None: "unknown"}
_CELLS = {"native": "Y", "accepted": "y", "emulated": "E", "rejected": "-"}
_LEGEND = "Y one hardware instruction, E emulated, y assembles (not disassembled), - rejected\n"


def scan_table(device: str, arch: str, kernels: Sequence[Kernel], notes: Sequence[str]) -> str:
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
    return (table if rows else "No kernel is defined here.\n") + "\n" + summary + _notes(notes)


def scan_csv(kernels: Sequence[Kernel]) -> str:
    return csv_text(
        ("name", "file", "line", "kind", "available", "reason"),
        ((k.name, k.file, k.line, k.kind, _AVAILABLE[k.available], k.reason) for k in kernels),
    )


def check_text(
    findings: Sequence[Finding],
    checked: Mapping[str, int],
    instructions: Mapping[str, Mapping[str, str]],
    notes: Sequence[str],
) -> str:
    parts = []
    if instructions:
        names = next(iter(instructions.values()))
        rows = ([name, *(_CELLS[row[name]] for row in instructions.values())] for name in names)
        parts.append(text_table(["instruction", *instructions], rows) + _LEGEND)
    for each in findings:
        place = f"{each.file}:{each.line}" if each.line else each.file
        line = ": ".join(filter(None, (place, each.subject, each.problem)))
        parts.append(f"{plain(line)}\nFix: {plain(each.fix)}\n")
    counts = ", ".join(f"{count} {what}" for what, count in checked.items())
    verdict = f"{len(findings) or 'No'} contradiction{'s' * (len(findings) != 1)}"
    parts.append(f"{verdict}{f' in {counts}' * bool(counts)}.\n" + _notes(notes))
    return "\n".join(parts)


def check_csv(findings: Sequence[Finding]) -> str:
    return csv_text(
        ("subject", "problem", "fix", "file", "line"),
        ((each.subject, each.problem, each.fix, each.file, each.line) for each in findings),
    )


def device_toml(entry: Mapping[str, Any]) -> str:
    """One `[[device]]` entry, to be added to the end of a DEVICES.toml."""
    import tomli_w

    # tomli_w would write a short list of tables inline, which cannot be appended to a file.
    return "[[device]]" + tomli_w.dumps({"device": entry}).removeprefix("[device]")


def _notes(notes: Sequence[str]) -> str:
    return "".join(f"Note: {plain(note)}\n" for note in notes)
