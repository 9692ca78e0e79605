"""Run the probes of the reference engine, and turn their times into rates."""

from array import array
from collections.abc import Callable
from ctypes import c_uint64, c_void_p
from dataclasses import dataclass

from met.cuda.driver import BLOCK_THREADS, Gpu
from met.errors import MetError

# These settings are assumed: they are meant to fill the GPU and to steady the timing.
_BLOCKS_PER_SM = 8
_REPEATS = 5
_LEAST_SECONDS = 0.02  # long enough to hide a launch
_MOST_ROUNDS = 1 << 22
_L2_MULTIPLE = 32  # so that a cache serves almost none of the reads


@dataclass(frozen=True)
class PeakProbe:
    kernel: str
    instruction: str
    peak: str
    ones: int  # a word of the format's 1.0
    block_multiplies: int  # by one block, in one round


_WARP_CHAINS = 4 * 8  # the warps of a block, times the independent sums of each
PEAK_PROBES = (
    PeakProbe("peak_mma_fp16", "mma_sync_f16", "fp16", 0x3C003C00, _WARP_CHAINS * 16 * 8 * 8),
    PeakProbe("peak_mma_bf16", "mma_sync_bf16", "bf16", 0x3F803F80, _WARP_CHAINS * 16 * 8 * 16),
    PeakProbe("peak_mma_fp8", "mma_sync_e4m3", "fp8", 0x38383838, _WARP_CHAINS * 16 * 8 * 32),
    PeakProbe("peak_mma_nvfp4", "mma_sync_nvf4", "nvfp4", 0x22222222, _WARP_CHAINS * 16 * 8 * 64),
    PeakProbe("peak_wgmma_bf16", "wgmma", "bf16", 0x3F803F80, 16 * 64 * 128 * 16),
    PeakProbe("peak_wgmma_fp8", "wgmma", "fp8", 0x38383838, 16 * 64 * 128 * 32),
)


def read_gb_per_s(gpu: Gpu, module: c_void_p) -> float:
    size_bytes = min(gpu.l2_bytes * _L2_MULTIPLE, gpu.memory_bytes // 8) // 16 * 16
    blocks = gpu.sms * _BLOCKS_PER_SM * 4
    sums_bytes = blocks * BLOCK_THREADS * 4
    with gpu.memory(size_bytes, fill=1) as data, gpu.memory(sums_bytes) as sums:
        arguments = (sums, data, c_uint64(size_bytes // 16))
        seconds = _fastest(lambda: gpu.launch(module, "read_bandwidth", (blocks, 1), arguments))
        total = sum(array("I", gpu.read(sums, sums_bytes)))
    _verify("read_bandwidth", total % 2**32, size_bytes // 4 * 0x01010101 % 2**32)
    return size_bytes / seconds / 1e9


def peak_tflops(gpu: Gpu, module: c_void_p, probe: PeakProbe) -> float:
    blocks = gpu.sms * _BLOCKS_PER_SM
    results_bytes = blocks * BLOCK_THREADS * 4
    with gpu.memory(results_bytes) as results:

        def run(rounds: int) -> float:
            return gpu.launch(module, probe.kernel, (blocks, 1), (results, probe.ones, rounds))

        # Two rounds keep every sum exact, so they prove how much work one round is.
        rounds, seconds = 2, run(2)
        total = sum(array("f", gpu.read(results, results_bytes)))
        _verify(probe.kernel, total, blocks * rounds * probe.block_multiplies)
        while seconds < _LEAST_SECONDS and rounds < _MOST_ROUNDS:
            rounds *= 4
            seconds = run(rounds)
        seconds = _fastest(lambda: run(rounds))
    return 2 * blocks * rounds * probe.block_multiplies / seconds / 1e12


def _fastest(run: Callable[[], float]) -> float:
    return min(run() for _ in range(_REPEATS))


def _verify(kernel: str, found: float, expected: int) -> None:
    if found != expected:
        raise MetError(
            f"the probe {kernel} summed to {found:.0f}, not {expected}, so its rate would be wrong",
            fix="report this, with the GPU's name and `nvcc --version`",
        )
