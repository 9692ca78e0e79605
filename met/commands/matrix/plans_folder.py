"""Compare `plans/` with fresh goldens, or replace it with them."""

import difflib
import shutil
import tempfile
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from met.commands.diff.build import compare
from met.commands.matrix.build import MATRIX, Golden, Goldens
from met.commands.matrix.text import Drift, embedded_plan
from met.commands.plan.file import parse_plan
from met.errors import MetError
from met.files import decode_text, read_bytes
from met.tree import Tree

_MOST_LINES = 12


def plans_folder(tree: Tree) -> Path:
    if tree.team is None:
        raise MetError(
            "there is no kernel tree here or above", fix="run `met init`, or give --tree"
        )
    return tree.team.resolve().parent / "plans"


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
        drifts = [replace(each, lines=told) if each.path == MATRIX else each for each in drifts]
    return sorted(drifts, key=lambda drift: drift.path)


def write_plans(folder: Path, goldens: Goldens) -> list[str]:
    """Swap in a complete new folder. Files that `matrix` never writes are kept, and returned."""
    foreign = [name for name in _files(folder) if name not in goldens.files and not _ours(name)]
    try:
        work = Path(tempfile.mkdtemp(prefix=".plans-", dir=folder.parent))
        try:
            _swap(folder, goldens, work / "new", work / "old")
        finally:
            if (work / "old").exists() and not folder.exists():
                (work / "old").rename(folder)
            shutil.rmtree(work)
    except OSError as error:
        fix = "check the folder's permissions and the free space; the old plans are unchanged"
        raise MetError(f"cannot be written ({error.strerror})", file=folder, fix=fix) from None
    return foreign


def _swap(folder: Path, goldens: Goldens, new: Path, old: Path) -> None:
    new.mkdir()
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and not _ours(name):
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, new / name)
    for name, golden in goldens.files.items():
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).write_bytes(golden.text.encode())
    if folder.exists():
        folder.rename(old)
    new.rename(folder)


def _ours(name: str) -> bool:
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
        saved = embedded_plan(text) if name.endswith(".md") else text
        diff = compare(parse_plan(saved, shown), golden.plan) if golden.plan else None
    except MetError as error:
        return [Drift(name, "changed", lines=(str(error).partition("\n")[0],))]
    if kernels_only and not (diff and diff.kernels_differ):
        return []
    if diff and (diff.sites or diff.facts or diff.removed or diff.added):
        return [Drift(name, "changed", diff)]
    changes = difflib.unified_diff(text.split("\n"), golden.text.split("\n"), n=0, lineterm="")
    lines = tuple(islice(changes, 2, 2 + _MOST_LINES))
    saved_differently = (
        "only its encoding or line ends differ; add `plans/** -text` to .gitattributes"
    )
    return [Drift(name, "changed", lines=lines or (saved_differently,))]
