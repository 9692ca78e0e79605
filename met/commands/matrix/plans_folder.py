"""Compare `plans/` with fresh goldens, or replace it with them."""

import difflib
import os
import shutil
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from met.commands.diff import PlanDiff, compare
from met.commands.matrix.build import FENCE, MATRIX, Golden, Goldens
from met.commands.plan.file import parse_plan
from met.errors import MetError, cannot_write
from met.files import decode_text, read_bytes

_MOST_LINES = 12


class Drift(Struct, frozen=True):
    path: str
    kind: Literal["changed", "missing", "left over"]
    diff: PlanDiff | None = None
    lines: tuple[str, ...] = ()  # This is the text that differs, where no plan explains it.


def find_drifts(folder: Path, goldens: Goldens, *, kernels_only: bool = False) -> list[Drift]:
    present = _files(folder)
    drifts = [Drift(name, "left over") for name in present if name not in goldens.files]
    for name, golden in goldens.files.items():
        if name not in present:
            drifts.append(Drift(name, "missing"))
        elif (stored := read_bytes(present[name])) != golden.text.encode():
            drifts += _changed(name, stored, golden, kernels_only)
    if any(drift.path.startswith("hw/") and drift.path != MATRIX for drift in drifts):
        told = ("it sums up the reports under plans/hw/",)
        drifts = [replace(drift, lines=told) if drift.path == MATRIX else drift for drift in drifts]
    return sorted(drifts, key=lambda drift: drift.path)


def write_plans(folder: Path, goldens: Goldens) -> list[str]:
    """Swap in a complete new folder. Files that `matrix` never writes are kept, and returned."""
    foreign = [
        name for name in _files(folder) if name not in goldens.files and not _is_golden(name)
    ]
    work = folder.with_name(f".{folder.name}-{os.getpid()}")
    try:
        _swap(folder, goldens, work / "new", work / "old")
        # Were this left to the `finally`, a signal could stop it half way.
        shutil.rmtree(work)
    except OSError as error:
        raise cannot_write(folder, error) from None
    finally:
        if (work / "old").exists() and not folder.exists():
            (work / "old").rename(folder)
        shutil.rmtree(work, ignore_errors=True)
    return foreign


def _swap(folder: Path, goldens: Goldens, new: Path, old: Path) -> None:
    new.mkdir(parents=True)
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and not _is_golden(name):
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, new / name)
    for name, golden in goldens.files.items():
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).write_bytes(golden.text.encode())
    if folder.exists():
        folder.rename(old)
    new.rename(folder)


def _is_golden(name: str) -> bool:
    return name.endswith(".plan") or (name.startswith("hw/") and name.endswith(".md"))


def _files(folder: Path) -> dict[str, Path]:
    """Hidden files, such as `.gitattributes`, are nobody's goldens."""
    if folder.exists() and not folder.is_dir():
        raise MetError("is a file, not a folder", file=folder, fix="move it out of the way")
    paths = sorted(folder.rglob("*"))
    for path in (folder, *paths):
        if path.is_symlink():
            fix = "replace it with a real file or folder"
            raise MetError("is a link, which could lead outside plans/", file=path, fix=fix)
    return {
        path.relative_to(folder).as_posix(): path
        for path in paths
        if path.is_file() and not path.name.startswith(".")
    }


def _changed(name: str, stored: bytes, golden: Golden, kernels_only: bool) -> list[Drift]:
    shown = Path("plans", name)
    try:
        text = decode_text(stored, shown)
        saved = _embedded_plan(text) if name.endswith(".md") else text
        diff = compare(parse_plan(saved, shown), golden.plan) if golden.plan else None
    except MetError as error:
        return [Drift(name, "changed", lines=(str(error).partition("\n")[0],))]
    if kernels_only and not (diff and diff.kernels_differ):
        return []
    if diff and (diff.sites or diff.facts or diff.removed or diff.added):
        return [Drift(name, "changed", diff)]
    if text.split() == golden.text.split():
        cause = "only its encoding or white space differs; add `plans/** -text` to .gitattributes"
        return [Drift(name, "changed", lines=(cause,))]
    same_report = not name.endswith(".md") or _same_figures(text, golden.text)
    if same_report and not (diff and diff.differs):
        return []
    changes = difflib.unified_diff(text.split("\n"), golden.text.split("\n"), n=0, lineterm="")
    return [Drift(name, "changed", lines=tuple(islice(changes, 2, 2 + _MOST_LINES)))]


def _embedded_plan(report: str) -> str:
    """Cut the plan out of a cell's report. It keeps its line numbers, for the sake of errors."""
    before, fence, rest = report.partition(f"{FENCE}text\n")
    return "\n" * (before + fence).count("\n") + rest.partition(f"\n{FENCE}")[0]


def _same_figures(stored: str, fresh: str) -> bool:
    """A fresh report may word its prose differently, and may have more labels and columns."""
    pairs = zip_longest(_figures(stored), _figures(fresh))
    return all(old and new and old.items() <= new.items() for old, new in pairs)


def _figures(report: str) -> Iterator[dict[str, str]]:
    """Read a Markdown report's title, its summary by label, and its tables' rows by column."""
    for block in report.split("\n\n"):
        lines = block.strip().split("\n")
        if block.startswith("# "):
            yield {"title": block}
        elif block.startswith("- **Model:** "):
            yield dict(line.partition(":** ")[::2] for line in lines)
        elif block.startswith("| "):
            header = lines[0].strip("| ").split(" | ")
            for line in lines[2:]:
                yield dict(zip_longest(header, line.strip("| ").split(" | "), fillvalue=""))
