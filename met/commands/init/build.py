"""`met init`: start a team's tree."""

from pathlib import Path

from met.files import read_text, write_text
from met.tree import STARTER


def start_tree(folder: Path) -> dict[str, bool]:
    """Each starter file by its path in `folder`, and whether it was written: none is replaced."""
    written = {}
    for source in sorted(path for path in STARTER.rglob("*") if path.is_file()):
        name = source.relative_to(STARTER).as_posix()
        target = folder / name
        written[name] = not (target.exists() or target.is_symlink())
        if written[name]:
            write_text(target, read_text(source))
    return written
