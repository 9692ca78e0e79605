"""Real CUDA sources and wheels, downloaded once into .cache/ for tests and benchmarks."""

import os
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
    folders = ("flashinfer/data/csrc/", "flashinfer/data/include/")
    return _unpacked("flashinfer-python==0.6.12", "--only-binary", folders) / "flashinfer/data"


def tvm_ffi_include() -> Path:
    """The headers that FlashInfer's .cu files include."""
    return (
        _unpacked("apache-tvm-ffi==0.1.9", "--only-binary", ("tvm_ffi/include/",))
        / "tvm_ffi/include"
    )


def cuobjdump() -> Path:
    folder = _unpacked("nvidia-cuda-cuobjdump==13.5.76", "--only-binary", ("nvidia/cu13/bin/",))
    (program := folder / "nvidia/cu13/bin/cuobjdump").chmod(0o755)
    return program


def gpu_wheels() -> list[Path]:
    """vLLM's wheel and a CUDA build of torch, or the wheels in MET_WHEELS, separated as in PATH."""
    if given := os.environ.get("MET_WHEELS"):
        return [Path(name) for name in given.split(os.pathsep)]
    folder = CACHE / "wheels"
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*command, "-d", folder, "vllm==0.24.0", "torch==2.14.1"], check=True)
    return sorted(folder.glob("*.whl"))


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
