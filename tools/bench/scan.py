"""How long `met kernels scan` takes on all of vLLM's CUDA sources, and on real wheels."""

from tools.bench.harness import MET, Result, timed
from tools.guarded_sources import gpu_wheels, vllm_csrc


def measure() -> list[Result]:
    scan = (MET, "kernels", "scan")
    one = timed(*scan, vllm_csrc(), "--arch", "sm_90a", runs=3)
    five = timed(*scan, vllm_csrc(), "--arch", "sm_80,sm_89,sm_90a,sm_100a,sm_120a", runs=3)
    ratio = five.seconds / one.seconds
    results = [
        Result(
            "scan of vLLM 0.24's csrc",
            f"{one.seconds:.1f} s, {one.peak_mb:.0f} MB",
            "under 60 s",
            one.seconds < 60,
        ),
        Result("the same for five archs", f"{ratio:.2f} times as long", "under 2", ratio < 2),
    ]
    for wheel in gpu_wheels():
        timing = timed(*scan, wheel, "--device", "h100-sxm", runs=1)
        measured = f"{timing.seconds:.1f} s, {timing.peak_mb:.0f} MB"
        results.append(
            Result(f"scan of {wheel.name}", measured, "under 200 MB", timing.peak_mb < 200)
        )
    return results
