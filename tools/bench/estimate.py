"""A cold estimate beside aiconfigurator's, and an hour of traffic beside AISimulate's."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from met.serving.traces import read_trace
from tools.bench.harness import MET, SHARED, Result, Timing, environment, peer_estimate, timed

SETUP = ("Qwen/Qwen3-32B-FP8", "--device", "h100-sxm", "--tp", "2")
HOUR = SHARED / "traffic" / "azure-2023-conv.csv"
LLAMA = SHARED / "checkpoints" / "meta-llama--Llama-3.1-8B"
_PEER_BLOCK_TOKENS = 512


def measure() -> Iterator[Result]:
    load = ("--input-tokens", "1024", "--output-tokens", "1024", "--concurrency", "32")
    ours, plan = timed(MET, "estimate", *SETUP, *load, runs=9), timed(MET, "plan", *SETUP, runs=9)
    ratio = ours.seconds / plan.seconds
    beside = f"{ours.seconds:.2f} s against a plan's {plan.seconds:.2f} s, {ratio:.1f} times"
    yield Result("estimate at 32 clients", beside, "under 2 times", ratio < 2)
    peer = peer_estimate()
    ratio = peer.seconds / ours.seconds
    beside = f"{ours.seconds:.2f} s against {peer.seconds:.1f} s, {ratio:.0f} times faster"
    yield Result("cold estimate", beside, "20 times", ratio >= 20)
    yield from measure_traffic()


def measure_traffic() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        ours, peer = _estimate(HOUR, runs=5), _aisimulate(Path(scratch))
        longer = _estimate(_ten_hours(Path(scratch)), runs=1)
    share = ours.seconds / peer.seconds
    beside = f"{ours.seconds:.2f} s against AISimulate's {peer.seconds:.1f} s, {share:.0%}"
    yield Result("an hour of traffic", beside, "25%", share <= 0.25)
    beside = f"{ours.peak_mb:.0f} MB against AISimulate's {peer.peak_mb:.0f} MB"
    yield Result("its memory", beside, "less", ours.peak_mb < peer.peak_mb)
    ratio = longer.seconds / ours.seconds
    beside = f"{longer.seconds:.1f} s and {longer.peak_mb:.0f} MB, {ratio:.1f} times as long"
    yield Result("ten times the requests", beside, "11 times", ratio <= 11)


def _estimate(trace: Path, runs: int) -> Timing:
    return timed(MET, "estimate", LLAMA, "--device", "h100-sxm", "--traffic", trace, runs=runs)


def _requests() -> Iterator[tuple[float, int, int]]:
    hour = read_trace(HOUR)[0]
    return zip(hour.arrivals_s, hour.input_tokens, hour.output_tokens, strict=True)


def _ten_hours(folder: Path) -> Path:
    rows = (
        f"{3600 * hour + arrival_s},{inputs},{outputs}\n"
        for hour in range(10)
        for arrival_s, inputs, outputs in _requests()
    )
    (path := folder / "ten.csv").write_text(
        "arrival_s,input_tokens,output_tokens\n" + "".join(rows)
    )
    return path


def _aisimulate(folder: Path) -> Timing:
    """The same requests in Mooncake's format, with no shared prefix, on vLLM's default limits."""
    rows = (
        {
            "timestamp": round(1e3 * arrival_s),
            "input_length": inputs,
            "output_length": outputs,
            "hash_ids": [100 * index + block for block in range(-(-inputs // _PEER_BLOCK_TOKENS))],
        }
        for index, (arrival_s, inputs, outputs) in enumerate(_requests())
    )
    (folder / "trace.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))
    worker = {
        "scheduler": {"max_batched_tokens": 8192, "max_sequences": 1024},
        "kv_cache": {"block_size": 16},
    }
    source = {"type": "trace", "format": "mooncake", "block_size": _PEER_BLOCK_TOKENS}
    config = {
        "engine": {"backend": "vllm", "hardware": "h100_sxm", "mode": "aggregated"}
        | {"model": str(LLAMA), "workers": {"aggregated": worker}},
        "traffic": {
            "load": {"type": "trace_timestamps"},
            "source": source | {"paths": ["trace.jsonl"]},
        },
    }
    (folder / "config.yaml").write_bytes(msgspec.json.encode(config))  # JSON is also YAML.
    # Its releases fetch their wheel from elsewhere, so this takes the newest wheel in the index.
    program = environment("aisimulate", "--only-binary", ":all:", "aisimulate") / "aisimulate"
    arguments = ("predict", "--config", "config.yaml", "--output-dir", "out", "--overwrite")
    return timed(program, *arguments, runs=3, cwd=folder)
