"""`met init`."""

from pathlib import Path
from typing import Annotated

import typer

from met.commands.shared import say


def init(
    folder: Annotated[Path, typer.Argument(help="Your repository's root.")] = Path(),
) -> None:
    """Write a small kernel tree and a CI script. Existing files are never overwritten.

    Example: met init
    """
    from met.commands.init.build import start_tree

    for name, written in start_tree(folder).items():
        say(f"wrote {folder / name}" if written else f"kept  {folder / name}, which exists")
    say("Next: run `met circuit matrix`, commit plans/, and have CI run `sh ci/met-check.sh`.")
