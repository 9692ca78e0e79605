"""Real CUDA sources with real guards, downloaded once into .cache/ for tests and benchmarks."""

import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

CACHE = Path(__file__).resolve().parents[1] / ".cache" / "sources"


class DownloadError(Exception):
    pass


def vllm_csrc() -> Path:
    return _unpacked("vllm==0.24.0", "--no-binary", ("vllm-0.24.0/csrc/",)) / "vllm-0.24.0/csrc"


def flashinfer_data() -> Path:
    folders = ("flashinfer/data/csrc/nv_internal/", "flashinfer/data/include/")
    return _unpacked("flashinfer-python==0.6.12", "--only-binary", folders) / "flashinfer/data"


def _unpacked(requirement: str, kind: str, folders: tuple[str, ...]) -> Path:
    target = CACHE / requirement.replace("==", "-")
    if target.is_dir():
        return target
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        # `pip download` would run an sdist's setup.py, which for vLLM needs torch.
        command = [sys.executable, "-m", "unearth", kind, requirement, "--download", scratch]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise DownloadError(f"cannot download {requirement}: {done.stderr.strip()[-200:]}")
        (archive,) = Path(scratch).iterdir()
        draft = Path(scratch, "unpacked")
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as wheel:
                wheel.extractall(draft, [it for it in wheel.namelist() if it.startswith(folders)])
        else:
            with tarfile.open(archive) as sdist:
                members = [each for each in sdist if each.name.startswith(folders)]
                sdist.extractall(draft, members, filter="data")
        if not target.is_dir():  # another process may have finished first
            draft.rename(target)
    return target
