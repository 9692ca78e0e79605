"""Run a case's command lines on one copy of the source, and record all that they leave."""

import hashlib
import multiprocessing
import os
import runpy
import shlex
import shutil
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path

from tools.replay.compare import Outputs

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
CRASHED = 70  # Python's own code for a traceback is 1, which met uses for a failed check.
TIMEOUT_S = 300
_ENVIRONMENT = {
    "COLUMNS": "100",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_LIBRARIES = ("typer", "msgspec", "numpy", "rich.console", "matplotlib.figure")


def preload(bytecode: Path) -> None:
    """Import the libraries once. Each command then runs in a fork, which imports only `met`."""
    os.environ.update(_ENVIRONMENT)
    for name in _LIBRARIES:
        import_module(name)
    # Compiling `met` takes longer than most commands, so keep its bytecode in any environment.
    sys.dont_write_bytecode, sys.pycache_prefix = False, str(bytecode)


def run_case(lines: list[str], source: Path, inputs: Path) -> Outputs:
    """Run the lines in order, in a fresh copy of `inputs`, with `met` imported from `source`."""
    outputs: Outputs = {}
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        work = shutil.copytree(inputs, scratch / "work")
        given = read_files(work)
        for number, line in enumerate(lines, 1):
            step = f" {number}" if len(lines) > 1 else ""
            words = [word.replace("$SHARED", str(SHARED)) for word in shlex.split(line)]
            outputs[f"exit{step}"] = str(_run_in_fork(words, source, scratch))
            for stream in ("stdout", "stderr"):
                outputs[f"{stream}{step}"] = (scratch / stream).read_bytes().decode()
        left = read_files(work)
    outputs |= {f"file {name}": "(deleted)" for name in given if name not in left}
    for name, data in left.items():
        if data == given.get(name):
            continue
        if b"\0" in data:
            outputs[f"binary {name}"] = hashlib.sha256(data).hexdigest()[:16]
        else:
            outputs[f"file {name}"] = data.decode()
    for path, label in ((work, "$WORK"), (source, "$SOURCE"), (SHARED, "$SHARED")):
        outputs = {name: text.replace(str(path), label) for name, text in outputs.items()}
    return outputs


def read_files(folder: Path) -> dict[str, bytes]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _run_in_fork(words: list[str], source: Path, scratch: Path) -> int | None:
    child = multiprocessing.get_context("fork").Process(target=_met, args=(words, source, scratch))
    child.start()
    child.join(TIMEOUT_S)
    child.kill()
    child.join()
    return child.exitcode


def _met(words: list[str], source: Path, scratch: Path) -> None:
    for descriptor, stream in enumerate(("stdout", "stderr"), 1):
        file = (scratch / stream).open("w", encoding="utf-8")
        os.dup2(file.fileno(), descriptor)
        setattr(sys, stream, file)
    os.chdir(scratch / "work")
    # A test's process has the working tree's `met` loaded already.
    for name in [name for name in sys.modules if name.partition(".")[0] == "met"]:
        del sys.modules[name]
    sys.path.insert(0, str(source))
    sys.argv = ["met", *words]
    try:
        runpy.run_module("met", run_name="__main__")
    except Exception:
        traceback.print_exc()
        sys.exit(CRASHED)
