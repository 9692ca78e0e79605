"""The `vllm bench serve` command that sends a simulated load, and the files that go with a run."""

import shlex
from collections.abc import Iterator

import msgspec

from met.engines.settings import format_setting
from met.planner.deployment import Deployment
from met.serving.load import Images, Load
from met.serving.metrics import to_ms
from met.serving.run import Run

TRACE_FILE = "requests.jsonl"
_COLUMNS = (
    "arrival_s,input_tokens,output_tokens,ttft_ms,tpot_ms,e2e_ms,queue_ms,"
    "cached_tokens,preemptions,worker,rejected\n"
)


def check_command(deployment: Deployment, load: Load, trace_file: str = TRACE_FILE) -> str:
    """The benchmark that the estimate predicts. `met cost` reads the file that it saves."""
    circuit, settings = deployment.circuit, deployment.settings
    described = {
        "device": deployment.device.id,
        "engine": settings.engine,
        "tp": settings.tp,
        # The context is left out, since a run's own lengths imply it.
        **{name: value for name, value in settings.changed().items() if name != "max_model_len"},
        "moe_ep": circuit.layout.moe_ep if circuit.layout.moe_ep > 1 else None,
        "kv_format": circuit.kv_format,
        "prefix_tokens": load.prefix_tokens or None,
        "prefix_groups": load.prefix_groups if load.prefix_groups > 1 else None,
        "acceptance": load.acceptance or None,
        "equal_lengths": int(not load.spread and not load.traffic),
        "flag": "images" if load.images else None,  # A fit would take the encoder for prefill.
        "replicas": load.replicas if load.replicas > 1 else None,
    }
    metadata = (
        f"{name}={format_setting(value)}" for name, value in described.items() if value is not None
    )
    words = [
        *("vllm", "bench", "serve", "--model", circuit.model.checkpoint),
        *_dataset(load, trace_file),
        *_pace(load),
        *("--num-prompts", load.requests, "--ignore-eos"),
        *("--percentile-metrics", "ttft,tpot,itl,e2el", "--metric-percentiles", "50,90,95,99"),
        *("--save-result", "--metadata", *metadata),
    ]
    return shlex.join(map(str, words))


def _dataset(load: Load, trace_file: str) -> Iterator[object]:
    own_tokens = load.input_tokens - load.prefix_tokens
    if load.traffic:
        yield from ("--dataset-name", "timed_trace", "--dataset-path", trace_file)
        chunk_tokens = load.traffic.block_tokens or max(load.traffic.input_tokens)
        yield from ("--timed-trace-chunk-hash-size", chunk_tokens)
    elif load.prefix_groups > 1:
        yield from ("--dataset-name", "prefix_repetition")
        sizes = {
            "prefix-len": load.prefix_tokens,
            "suffix-len": own_tokens,
            "num-prefixes": load.prefix_groups,
            "output-len": load.output_tokens,
        }
        for name, size in sizes.items():
            yield from (f"--prefix-repetition-{name}", size)
    else:
        yield from _images(load.images) if load.images else ("--dataset-name", "random")
        yield from ("--random-input-len", max(load.input_tokens - load.fixed_tokens, 1))
        yield from ("--random-output-len", load.output_tokens)
        if load.prefix_tokens:  # The request that warms up leaves the prefix in the cache.
            yield from ("--random-prefix-len", load.prefix_tokens, "--num-warmups", 1)
        if load.spread:
            yield from ("--random-range-ratio", load.spread)


def _images(images: Images) -> Iterator[object]:
    yield from ("--dataset-name", "random-mm", "--backend", "openai-chat")
    yield from ("--endpoint", "/v1/chat/completions")
    yield from ("--random-mm-base-items-per-request", images.count)
    yield from ("--random-mm-limit-mm-per-prompt", f'{{"image": {images.count}, "video": 0}}')
    yield from ("--random-mm-bucket-config", f"{{({images.height_px}, {images.width_px}, 1): 1}}")


def _pace(load: Load) -> Iterator[object]:
    if load.concurrency:
        yield from ("--max-concurrency", load.concurrency)
        yield from ("--no-self-timed",) if load.traffic else ()
    elif load.rate and not load.traffic:
        yield from ("--request-rate", format_setting(load.rate))
        yield from ("--burstiness", format_setting(load.burstiness)) if load.burstiness != 1 else ()


def trace_lines(run: Run, load: Load) -> Iterator[str]:
    """The requests as they were sent, as the benchmark's `timed_trace` data set reads them."""
    for index, sent_ns in enumerate(run.sent_ns):
        # The benchmark builds a prompt from its ids, so one that shares nothing needs an id too.
        ids = load.traffic.blocks_of(index) if load.traffic else ()
        row = {
            "timestamp": round(sent_ns / 1e9, 6),
            "arrival_s": round(sent_ns / 1e9, 6),  # This tells `--traffic` the unit.
            "input_length": run.input_tokens[index],
            "output_length": run.output_tokens[index],
            "hash_ids": list(ids) or [index],
        }
        yield msgspec.json.encode(row).decode() + "\n"


def request_lines(run: Run) -> Iterator[str]:
    """A CSV row for each request. It is also a trace, which `--traffic` reads."""
    yield _COLUMNS
    for index, sent_ns in enumerate(run.sent_ns):
        outputs, first_ns, end_ns = run.output_tokens[index], run.first_ns[index], run.end_ns[index]
        sent = f"{sent_ns / 1e9:.6f},{run.input_tokens[index]},{outputs}"
        if not end_ns:
            yield f"{sent},,,,,,,,true\n"
            continue
        tpot_ms = to_ms((end_ns - first_ns) / (outputs - 1)) if outputs > 1 else ""
        queue_ms = to_ms(run.start_ns[index] - run.ready_ns[index])
        times = f"{to_ms(first_ns - sent_ns)},{tpot_ms},{to_ms(end_ns - sent_ns)},{queue_ms}"
        counts = f"{run.cached_tokens[index]},{run.preemptions[index]},{run.worker[index]}"
        yield f"{sent},{times},{counts},false\n"
