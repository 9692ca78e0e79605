"""The table of kernel by target that a team commits, and how a new scan differs from it."""

from pathlib import Path

from msgspec import Struct

from met.commands.kernels.scan_document import Change, ScanDocument, ScannedBinary
from met.errors import MetError
from met.files import UPGRADE, convert, parse_json, read_text
from met.findings import VERDICTS
from met.render.text import plain

_TITLE = "# met kernels scan, schema "
_SCHEMA = "1"
_CELLS = ("yes", "partly", "no", "error", "unknown", "-")
_WIDTH = max(map(len, _CELLS))
_REWRITE = "write it with `met kernels scan PATH --arch ARCHS --out FILE`"


class ScanTable(Struct, frozen=True):
    """It has no line numbers and no reasons, so that an edit which changes no answer leaves it."""

    targets: list[str]
    cells: dict[tuple[str, str], str]  # by subject and target
    reasons: dict[tuple[str, str], str] = {}


def binary_status(row: ScannedBinary) -> str:
    if row.loads and row.modules_loading < row.modules:
        return "partly"
    return VERDICTS[row.loads]


def table_of(document: ScanDocument) -> ScanTable:
    table = ScanTable([target.label for target in document.targets], {}, {})

    def put(subject: str, target: str, cell: str, reason: str) -> None:
        key = (" ".join(plain(subject).split()), target)
        table.cells[key], table.reasons[key] = cell, reason

    for kernel in document.kernels:
        subject, target = f"{kernel.file}: {kernel.name}", kernel.device or kernel.arch
        put(subject, target, kernel.status, f"line {kernel.line}: {kernel.reason}")
        # A guard that falls back to slower code leaves the kernel available, so these rows tell.
        for instruction in kernel.instructions if kernel.available else ():
            reason = f"line {kernel.line}: uses {instruction}"
            put(f"{subject} uses {instruction}", target, "yes", reason)
    for row in document.binaries:
        # A wheel's name holds its version, which is no part of the answer.
        put(row.file.rpartition(".whl/")[2], row.device or row.arch, binary_status(row), row.reason)
    return table


def table_text(table: ScanTable) -> str:
    """The subject comes last, so that a longer name moves no other line."""

    def line(cells: list[str], subject: str) -> str:
        pairs = zip(cells, table.targets, strict=True)
        return "".join(f"{cell:{max(len(target), _WIDTH)}}  " for cell, target in pairs) + subject

    lines = [_TITLE + _SCHEMA, line(table.targets, "name")]
    for subject in sorted({subject for subject, _ in table.cells}):
        lines.append(line([table.cells.get((subject, t), "-") for t in table.targets], subject))
    return "\n".join(lines) + "\n"


def read_table(path: Path) -> ScanTable:
    """Read what --out wrote, as a table or as JSON."""
    if not path.exists():
        raise MetError("does not exist", file=path, fix=_REWRITE)
    text = read_text(path)
    if text.lstrip().startswith("{"):
        return table_of(convert(parse_json(text, path), ScanDocument, path))
    lines = [
        (number, line.split()) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    if len(lines) < 2 or lines[0][1][:-1] != _TITLE.split():
        raise MetError("is not a table of `met kernels scan`", file=path, fix=_REWRITE)
    (_, title), (_, (*targets, _)), *rows = lines
    if title[-1] != _SCHEMA:
        cause = f"has schema {title[-1]:.20}, and this met reads {_SCHEMA}"
        raise MetError(cause, file=path, fix=UPGRADE)
    cells: dict[tuple[str, str], str] = {}
    for number, words in rows:
        row, subject = words[: len(targets)], " ".join(words[len(targets) :])
        if not subject or not set(row) <= set(_CELLS):
            cause = f"is not {len(targets)} answers and a name"
            raise MetError(cause, file=path, line=number, fix=_REWRITE)
        cells |= {(subject, t): cell for t, cell in zip(targets, row, strict=True) if cell != "-"}
    return ScanTable(targets, cells)


def changes_between(before: ScanTable, after: ScanTable) -> tuple[Change, ...]:
    changes = []
    for key in sorted(before.cells.keys() | after.cells.keys()):
        subject, target = key
        user = (subject.partition(" uses ")[0], target)
        gone = (
            f"it no longer does; {after.reasons[user]}" if user in after.reasons else "it is gone"
        )
        reason = (
            after.reasons.get(key, gone) if target in after.targets else "it was not scanned for"
        )
        if before.cells.get(key) != after.cells.get(key):
            changes.append(
                Change(subject, target, before.cells.get(key), after.cells.get(key), reason)
            )
    return tuple(changes)
