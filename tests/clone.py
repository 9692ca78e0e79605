"""The repository as someone who has just cloned it sees it."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@cache
def tracked_files():
    """Their paths from the root. One that was deleted, and is not yet committed, is left out."""
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a Git checkout")
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    return [name for name in listed.split("\0") if (ROOT / name).is_file()]


def clone_into(folder):
    for name in tracked_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder
