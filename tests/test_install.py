"""The package as users get it: from a wheel, and from a Git URL."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.plans import QWEN_27B

ROOT = Path(__file__).resolve().parents[1]
# Any use of a socket ends the process.
NO_NETWORK = (
    "import os, sys; "
    "sys.addaudithook(lambda event, _: event.startswith('socket.') and os._exit(99))\n"
)


def call(*command, **options):
    return subprocess.run(
        [str(each) for each in command], capture_output=True, text=True, **options
    )


def wheel(folder):
    built = call(
        sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", folder, ROOT
    )
    assert built.returncode == 0, built.stderr
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a Git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_met_plans_from_another_folder_with_no_network(tmp_path, source):
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env/bin"
    installed = call(programs / "pip", "install", "--quiet", "--no-compile", source(tmp_path))
    if "No matching distribution" in installed.stderr:
        pytest.skip("needs a package index")
    assert installed.returncode == 0, installed.stderr
    (next((tmp_path / "env/lib").glob("*/site-packages")) / "offline.pth").write_text(NO_NETWORK)
    here = {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"]}}
    assert (
        call(programs / "python", "-c", "import socket; socket.socket()", **here).returncode == 99
    )

    done = call(
        programs / "met",
        "circuit",
        "plan",
        QWEN_27B,
        "--device",
        "gb10",
        "--engine",
        "reference",
        **here,
    )
    assert (done.returncode, done.stderr) == (0, "") and "nvfp4/g16" in done.stdout
    for words in ("--help", "init", "circuit matrix", "circuit matrix --check", "kernels check"):
        assert call(programs / "met", *words.split(), **here).returncode == 0, words
