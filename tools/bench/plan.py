"""Cold plans, the whole matrix and the base install, beside aiconfigurator."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from tools.bench.harness import MET, ROOT, SHARED, Result, environment, peer_estimate, timed


def measure() -> Iterator[Result]:
    peer = peer_estimate()
    ours = timed(
        MET, "circuit", "plan", "Qwen/Qwen3-32B-FP8", "--device", "h100-sxm", "--tp", "2", runs=9
    )
    ratio = peer.seconds / ours.seconds
    beside = f"{ours.seconds:.2f} s against {peer.seconds:.1f} s, {ratio:.0f} times faster"
    yield Result("cold plan", beside, "20 times", ratio >= 20)
    memory = f"{ours.peak_mb:.0f} MB against {peer.peak_mb:.0f} MB"
    yield Result("cold plan, memory", memory, "under 100 MB", ours.peak_mb < 100)

    for source, spell in (("pinned", str), ("from its config", _folder)):
        small, large = (
            timed(MET, "plan", spell(name), "--device", "h100-sxm", runs=9).seconds
            for name in ("Qwen/Qwen3-0.6B", "moonshotai/Kimi-K2.5")
        )
        name = f"Kimi-K2.5 over Qwen3-0.6B, {source}"
        yield Result(
            name,
            f"{large:.2f} s / {small:.2f} s = {large / small:.2f}",
            "under 1.5",
            large < 1.5 * small,
        )

    check = timed(MET, "circuit", "matrix", "--check", runs=3).seconds
    yield Result(
        "matrix --check", f"{check:.1f} s", f"under {peer.seconds:.1f} s", check < peer.seconds
    )

    shutil.rmtree(ROOT / ".venv-base", ignore_errors=True)
    base_mb, peer_mb = (
        _megabytes(environment("base", str(ROOT)).parent),
        _megabytes(ROOT / ".venv-aiconfigurator"),
    )
    yield Result(
        "base install", f"{base_mb:.0f} MB against {peer_mb:.0f} MB", "under 150 MB", base_mb < 150
    )


def _folder(name: str) -> str:
    return str(SHARED / "checkpoints" / name.replace("/", "--"))


def _megabytes(folder: Path) -> float:
    """A whole virtual environment, pip included."""
    return sum(path.lstat().st_size for path in (folder / "lib").rglob("*") if path.is_file()) / 1e6
