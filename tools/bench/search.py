"""Searches, beside `aiconfigurator cli default` on one system."""

from collections.abc import Iterator

from tools.bench.harness import MET, Result, Timing, aiconfigurator, timed

_QWEN = "Qwen/Qwen3-32B-FP8"


def measure() -> Iterator[Result]:
    peer = aiconfigurator(
        *("default", "--model-path", _QWEN, "--system", "h100_sxm", "--backend", "vllm"),
        *("--total-gpus", "8", "--isl", "1024", "--osl", "1024", "--tpot", "30"),
        runs=1,
    )
    everywhere, one = _search(_QWEN), _search(_QWEN, "--device", "h100-sxm")
    for name, ours, times in (("all devices", everywhere, 5), ("one device", one, 15)):
        ratio = peer.seconds / ours.seconds
        beside = f"{ours.seconds:.2f} s against {peer.seconds:.1f} s, {ratio:.1f} times faster"
        yield Result(f"search of {name}", beside, f"{times} times", ratio >= times)
    large = _search("deepseek-ai/DeepSeek-R1", "--max-gpus", "64")
    ratio = large.seconds / everywhere.seconds
    name = "search for DeepSeek-R1 on up to 64 GPUs"
    yield Result(name, f"{large.seconds:.2f} s, {ratio:.1f} times the first", "under 3", ratio < 3)
    yield Result(f"{name}, memory", f"{large.peak_mb:.0f} MB", "under 500 MB", large.peak_mb < 500)


def _search(checkpoint: str, *flags: str) -> Timing:
    load = ("--input-tokens", "1024", "--output-tokens", "1024", "--tpot-ms", "30")
    return timed(MET, "circuit", "search", checkpoint, *load, *flags, runs=3)
