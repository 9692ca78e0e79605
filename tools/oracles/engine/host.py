"""Run a module in a Python that has CPU torch and one release of vLLM. This side needs neither.

    python -m tools.oracles.engine.host 0.35.0 tools.oracles.engine.start h100-sxm MODEL FLAGS...

Both are set up under .cache/ on first use. To use existing ones, set MET_ORACLE_PYTHON to the
interpreter, and MET_ORACLE_SOURCES to a folder of unpacked wheels named like `vllm-0.35.0`.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
_REQUIREMENTS = Path(__file__).with_name("requirements.txt")
_QUIET_AND_OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_PLUGINS": "",
    "VLLM_LOGGING_LEVEL": "CRITICAL",
    "TRANSFORMERS_VERBOSITY": "critical",
    "PYTHONWARNINGS": "ignore",
    "OMP_NUM_THREADS": "1",
}


def start(version: str, module: str, *arguments: str, **options) -> subprocess.Popen:
    """`options` are those of `Popen`."""
    paths = os.pathsep.join((str(_source(version)), str(ROOT)))
    cache = ROOT / ".cache" / f"vllm-{version}-state"
    variables = os.environ | _QUIET_AND_OFFLINE
    variables |= {"PYTHONPATH": paths, "VLLM_CACHE_ROOT": str(cache)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Compiling torch anew takes most of a minute.
    return subprocess.Popen([_python(), "-m", module, *arguments], env=variables, **options)


def _python() -> str:
    if given := os.environ.get("MET_ORACLE_PYTHON"):
        return given
    folder = ROOT / ".cache" / "oracle-venv"
    python, ready = str(folder / "bin" / "python"), folder / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", _REQUIREMENTS], check=True)
        ready.touch()
    return python


def _source(version: str) -> Path:
    """The wheel, less its compiled libraries."""
    folder = Path(os.environ.get("MET_ORACLE_SOURCES") or ROOT / ".cache") / f"vllm-{version}"
    if not folder.is_dir():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            download = ["download", "-q", "--no-deps", "--only-binary=:all:", "-d", scratch]
            subprocess.run([sys.executable, "-m", "pip", *download, f"vllm=={version}"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                names = [one for one in wheel.namelist() if one.endswith((".py", "/METADATA"))]
                wheel.extractall(Path(scratch) / "python", names)
            (Path(scratch) / "python").rename(folder)
    return folder


if __name__ == "__main__":
    sys.exit(start(*sys.argv[1:]).wait())
