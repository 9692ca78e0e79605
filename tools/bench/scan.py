"""How long `met kernels scan` takes on all of vLLM's CUDA sources."""

from tools.bench.harness import MET, Result, timed
from tools.guarded_sources import vllm_csrc


def measure() -> list[Result]:
    timing = timed(MET, "kernels", "scan", vllm_csrc(), "--device", "h100-sxm", runs=1)
    measured = f"{timing.seconds:.1f} s, {timing.peak_mb:.0f} MB"
    return [Result("scan of vLLM 0.24's csrc", measured, "under 60 s", timing.seconds < 60)]
