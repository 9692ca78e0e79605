"""`met init`."""

from pathlib import Path
from typing import Annotated

import typer

from met.commands.kernels.wiring import wire_scan
from met.commands.output import say
from met.files import read_text, write_text
from met.tree import STARTER


def init(folder: Annotated[Path, typer.Argument(help="Your repository's root.")] = Path()) -> None:
    """Write a small kernel tree, and a CI script that checks it and your deployments.

    Existing files are never overwritten.

    Where there are CUDA sources, the script also checks them against a table of today's answers.

    Example: met init
    """
    scan_line = wire_scan(folder)
    for source in sorted(path for path in STARTER.rglob("*") if path.is_file()):
        target = folder / source.relative_to(STARTER)
        if target.exists() or target.is_symlink():
            say(f"kept  {target}, which exists")
            if scan_line and source.suffix == ".sh":
                say(f"      It should run: {scan_line.strip()}")
        else:
            write_text(target, read_text(source).replace("set -eu\n", f"set -eu\n{scan_line}"))
            say(f"wrote {target}")
    say("Next: run `met circuit matrix`, commit plans/, and have CI run `sh ci/met-check.sh`.")
