"""What `met init` adds to a repository that holds CUDA sources."""

import os
import shlex
from pathlib import Path

from met.commands.kernels.scan import scan
from met.commands.output import say
from met.cuda.archs import in_order
from met.errors import MetError
from met.hardware.registry import load_registry
from met.tree import Tree

TABLE = "ci/kernel-scan.txt"
_NOT_OURS = (
    "build",
    "dist",
    "third_party",
    "3rdparty",
    "external",
    "node_modules",
    "site-packages",
)


def wire_scan(folder: Path) -> str:
    """Write the table of today's answers, and return the CI script's line that checks it."""
    if not (paths := _cuda_paths(folder)):
        return ""
    classes = load_registry(Tree()).classes.values()
    archs = ",".join(in_order(each.arch for each in classes if each.arch and each.nvcc_builds))
    table = folder / TABLE
    command = shlex.join(
        ["met", "kernels", "scan", *(f"./{path}" for path in paths), "--arch", archs]
    )
    if table.exists() or table.is_symlink():
        say(f"kept  {table}, which exists")
    else:
        try:
            scan([folder / path for path in paths], arch=[archs], out=table)
            say(f"wrote {table}")
        except MetError as error:
            say(f"{error}\nThen run: {command} --out {TABLE}")
    return f"{command} --check {TABLE}\n"


def _cuda_paths(folder: Path) -> list[str]:
    """The files and folders at the top that are or hold the team's own CUDA sources."""
    found: set[str] = set()
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in _NOT_OURS and name[0] != "."]
        sources = (Path(parent, name) for name in files if name.lower().endswith((".cu", ".cuh")))
        found.update(source.relative_to(folder).parts[0] for source in sources)
    return sorted(found)
