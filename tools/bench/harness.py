"""Time whole processes, and state each figure beside its target."""

import statistics
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
MET = str(Path(sys.executable).with_name("met"))
# A child's peak starts at its parent's size, so a tiny parent starts it, not the benchmark.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=to_stderr)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_mb: float


@dataclass(frozen=True)
class Result:
    name: str
    measured: str
    target: str
    met: bool


def timed(*command: str | Path, runs: int = 5, cwd: Path = ROOT) -> Timing:
    """The median wall time and largest resident size of a fresh process."""
    seconds, peaks_kib = [], []
    for _ in range(runs):
        launcher = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
        done = subprocess.run(launcher, cwd=cwd, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
        elapsed, peak_kib = done.stdout.split()
        seconds.append(float(elapsed))
        peaks_kib.append(int(peak_kib))
    return Timing(statistics.median(seconds), max(peaks_kib) * 1024 / 1e6)


def environment(name: str, *requirements: str) -> Path:
    """The `bin` folder of a peer's own environment, installed on first use."""
    folder = ROOT / f".venv-{name}"
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([folder / "bin/pip", "install", "-q", *requirements], check=True)
        (folder / "ready").touch()
    return folder / "bin"


def aiconfigurator(*arguments: str, runs: int) -> Timing:
    program = environment("aiconfigurator", "aiconfigurator==0.12.0") / "aiconfigurator"
    with tempfile.TemporaryDirectory() as scratch:
        return timed(program, "cli", *arguments, runs=runs, cwd=Path(scratch))


@cache
def peer_estimate() -> Timing:
    """One aiconfigurator estimate of Qwen3-32B-FP8 on two H100s."""
    return aiconfigurator(
        *("estimate", "--model-path", "Qwen/Qwen3-32B-FP8", "--system", "h100_sxm"),
        *("--backend", "vllm", "--tp-size", "2", "--isl", "1024", "--osl", "1024"),
        *("--batch-size", "32"),
        runs=3,
    )
