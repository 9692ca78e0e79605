"""Searches, beside `aiconfigurator cli default` on one system."""

from collections.abc import Iterator

from tools.bench.harness import MET, SHARED, Result, Timing, aiconfigurator, timed

_QWEN, _DEEPSEEK = "Qwen/Qwen3-32B-FP8", "deepseek-ai/DeepSeek-R1"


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
    yield from _rack()
    trace = ("--traffic", SHARED / "traffic/azure-2023-conv.csv", "--percentile", "95")
    targets = ("--ttft-ms", "800", "--tpot-ms", "40")
    hour = timed(MET, "search", "meta-llama/Llama-3.1-8B", *trace, *targets, runs=1)
    name = "search of all devices on an hour's trace"
    yield Result(name, f"{hour.seconds:.1f} s", "under 60 s", hour.seconds < 60)


def _rack() -> Iterator[Result]:
    """Both tools weigh separate pools against plain replicas."""
    peer = aiconfigurator(
        *("default", "--model-path", _DEEPSEEK, "--system", "gb200", "--backend", "vllm"),
        *("--total-gpus", "72", "--isl", "1024", "--osl", "1024", "--tpot", "30"),
        runs=1,
    )
    ours = _search(_DEEPSEEK, "--device", "gb200", "--max-gpus", "72")
    name = "search for DeepSeek-R1 on 72 GB200s, with pools"
    beside = f"{ours.seconds:.2f} s against {peer.seconds:.1f} s"
    yield Result(name, beside, "no slower", ours.seconds <= peer.seconds)
    yield Result(f"{name}, memory", f"{ours.peak_mb:.0f} MB", "under 500 MB", ours.peak_mb < 500)


def _search(checkpoint: str, *flags: str) -> Timing:
    load = ("--input-tokens", "1024", "--output-tokens", "1024", "--tpot-ms", "30")
    return timed(MET, "circuit", "search", checkpoint, *load, *flags, runs=3)
