"""Seeded loads, and what the simulator makes of them when a step's time is a simple formula."""

from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from met.engines.settings import Settings
from met.serving.load import Load
from met.serving.metrics import Metrics
from met.serving.service import Service
from met.serving.simulator import simulate
from met.serving.traffic import TrafficBuilder
from met.tree import Tree
from met.workspace import Workspace

ANSWERS = Path(__file__).resolve().parents[3] / "tests" / "serving" / "vllm_scheduler.csv"
VERSIONS = ("0.24.0", "0.35.0")
DEVICE = "h100-sxm"
STEP_NS, ROW_NS = 6_000_000, 20_000
# Each kind has a model, flags of its own, a range of cache sizes in MiB, and a number of seeds.
KINDS = {
    "plain": ("Qwen/Qwen3-0.6B", {}, (500, 4000), 50),
    "pipeline": ("Qwen/Qwen3-0.6B", {"pp": 2}, (300, 2000), 6),
    "windows": ("openai/gpt-oss-20b", {}, (400, 1000), 6),
    "recurrent": ("Qwen/Qwen3.6-35B-A3B-FP8", {"language_model_only": True}, (2500, 5000), 6),
}
_CONTEXT_TOKENS = 4096


class Case(NamedTuple):
    checkpoint: str
    flags: dict
    load: Load


def case_of(kind, seed):
    random = Random(f"{kind} {seed}").random

    def pick(*choices):
        return choices[int(random() * len(choices))]

    checkpoint, own, (least_mib, most_mib), _ = KINDS[kind]
    flags = own | {
        "max_model_len": _CONTEXT_TOKENS,
        "max_num_seqs": pick(16, 32, 32) if kind == "recurrent" else pick(16, 64, 256),
        "max_num_batched_tokens": pick(2048, 8192)
        if kind == "recurrent"
        else pick(256, 2048, 8192),
        "kv_cache_memory_bytes": int(least_mib + random() * random() * (most_mib - least_mib))
        << 20,
    }
    flags |= pick({}, {}, {}, {"enable_prefix_caching": False}, {"async_scheduling": False})
    arrivals = pick(
        {"concurrency": pick(12, 32, 64)},
        {"concurrency": pick(12, 32, 64)},
        {"rate": pick(12, 30, 80), "burstiness": pick(0.3, 1)},
        {"rate": pick(12, 30, 80)},
        {},
    )
    if seed % 5 == 4:
        return Case(checkpoint, flags, Load.of_traffic(_conversations(random), **arrivals))
    inputs = pick(100, 500, 1000, 1000)
    sharing = pick(
        {},
        {"prefix_tokens": inputs * 3 // 5, "prefix_groups": pick(2, 6, 20)},
        {"prefix_tokens": inputs // 4, "prefix_groups": 3, "distinct_prompts": pick(10, 40)},
    )
    lengths = {"length_spread": pick(0, 0.1, 0.9), "num_requests": 100, "seed": seed}
    return Case(
        checkpoint, flags, Load(inputs, pick(30, 120, 300), **arrivals, **sharing, **lengths)
    )


def _conversations(random):
    """Twenty chats whose prompts grow turn by turn, named in blocks of 128 tokens."""
    traffic, lengths = TrafficBuilder(), [200] * 20
    for index in range(100):
        chat = int(random() * len(lengths))
        tokens = lengths[chat] = min(lengths[chat] + int(random() * 400), 3500)
        ids = [0, *(chat * 100 + block for block in range(1, tokens // 128)), 10_000 + index]
        traffic.add(None, tokens, 1 + int(random() * 160), ids)
    return traffic.build(block_tokens=128)


@cache
def _workspace():
    return Workspace(Tree())


def service_of(case, version):
    workspace, settings = _workspace(), Settings(engine=f"vllm@{version}", **case.flags)
    model, device = workspace.model(case.checkpoint, settings), workspace.registry.device(DEVICE)
    pool = workspace.server(workspace.deploy(model, device, settings)).pool(case.load)

    def step_ns(shape):
        rows = shape.decode_sequences + sum(chunk.new_tokens for chunk in shape.chunks)
        return STEP_NS + ROW_NS * rows

    return Service(replace(pool, step_ns=step_ns))


def simulated(service, load):
    run = simulate(service, load)
    return {
        "steps": run.steps,
        "computed_tokens": run.computed_tokens,
        "preemptions": sum(run.preemptions),
        "most_running": run.most_running,
        "ttft_ms": Metrics(run, load).at_ms(None)[1],
    }
