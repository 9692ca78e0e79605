"""What must hold on any checkpoint and device, whatever the calibration says.

Each law is a function that lists its breaches, and each has a control that breaks it on purpose.
"""

from functools import cache
from itertools import pairwise, permutations
from random import Random

import pytest
from msgspec.structs import replace

import met
from met.errors import MetError
from met.serving.estimator import Estimator
from met.serving.load import Load
from met.serving.step_timer import StepTimer
from tests.serving.servers import WORKSPACE, plan_time, serve

SEEDS = range(8)
# Another mix of requests in a step, or the edge of a kernel's tile, moves a time this much.
NOISE = 0.05
CHECKPOINTS = (
    *("Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B", "Qwen/Qwen3-32B-FP8", "Qwen/Qwen3-32B-AWQ"),
    *("Qwen/Qwen3-30B-A3B", "Qwen/Qwen3.5-9B", "nvidia/Qwen3.6-35B-A3B-NVFP4"),
    *("openai/gpt-oss-20b", "google/gemma-4-E4B-it", "deepseek-ai/DeepSeek-V2-Lite"),
    *("meta-llama/Llama-3.2-3B-Instruct", "nvidia/Llama-3.1-70B-Instruct-FP8"),
)
GPUS = [device for device in WORKSPACE.registry.devices.values() if device.mma_family != "mxu"]
# These are fixed, as an engine's defaults grow with the GPU, and a larger batch is slower.
LIMITS = {"max_model_len": 4096, "max_num_seqs": 64, "max_num_batched_tokens": 4096}


def specification(device):
    sizes = device.memory_mib, device.dram_gb_per_s, device.sms
    links = device.link_gb_per_s, device.pcie_gb_per_s or 0
    return *sizes, *links, *(device.peak_tflops.get(name, 0) for name in ("bf16", "fp16", "fp8"))


# The second of a pair is of the first's class, and no worse in any figure of its datasheet.
UPGRADES = [
    (worse.id, better.id)
    for worse, better in permutations(GPUS, 2)
    if worse.class_id == better.class_id
    and all(low <= high for low, high in zip(*map(specification, (worse, better)), strict=True))
]


@cache
def drawn(seed):
    """A checkpoint, its flags, a load and two GPUs, that both serve it. The second is better."""
    draw = Random(seed).choice
    while True:
        checkpoint, devices = draw(CHECKPOINTS), draw(UPGRADES)
        flags = {"engine": draw(("vllm", "vllm", "sglang")), "tp": draw((1, 1, 2)), **LIMITS}
        load = Load(draw((128, 512, 2048)), draw((32, 128)), 4)
        try:
            servers = [serve(checkpoint, device, load, **flags) for device in devices]
        except MetError:
            continue
        if all(server.deployment.runs and server.deployment.memory.fits for server in servers):
            return checkpoint, flags, load, servers


def means_ms(server, load):
    latency = Estimator(server).outcome(load).metrics.latency
    return {"TTFT": latency.ttft_ms.mean, "TPOT": latency.tpot_ms.mean, "e2e": latency.e2e_ms.mean}


def falls(before, after):
    return [
        f"{name} falls from {time} to {after[name]}"
        for name, time in before.items()
        if after[name] < (1 - NOISE) * time
    ]


def faster_under_more_load(server, load):
    """Only clients must raise TPOT: prompts that queue share a step, and stall replies less."""
    alone_s = means_ms(server, replace(load, concurrency=1))["e2e"] / 1e3
    ladders = {
        "concurrency": [replace(load, concurrency=clients) for clients in (1, 2, 8, 24, 80)],
        "input_tokens": [replace(load, input_tokens=tokens) for tokens in (64, 600, 3000)],
        # Each run lasts as long as ten lone requests or more, so that none is a single burst.
        "rate": [
            replace(load, concurrency=0, rate=busy / alone_s, num_requests=max(10 * busy, 60))
            for busy in (0.2, 1, 8, 40)
        ],
    }
    return [
        f"{fall}, as {field} rises to {getattr(heavier, field)}"
        for field, loads in ladders.items()
        for heavier, means in zip(
            loads[1:], pairwise(means_ms(server, each) for each in loads), strict=True
        )
        for fall in falls(*means)
        if field == "concurrency" or not fall.startswith("TPOT")
    ]


def slower_on_the_better_gpu(worse, better, load):
    def times(server):
        steps = ("multi_seq", 1, 1024), ("multi_seq", 64, 1024), ("prefill", 2048, 2048)
        planned = {step: plan_time(server.deployment, *step).estimate_ns for step in steps}
        return planned | {"e2e": means_ms(server, load)["e2e"]}

    names = f"{better.deployment.device.id} to {worse.deployment.device.id}"
    return [f"{fall}, from {names}" for fall in falls(times(better), times(worse))]


def outside_roofline_and_bound(server, load):
    alone = replace(load, concurrency=1, equal_lengths=True)
    estimate, tokens = Estimator(server).estimate(alone), load.input_tokens
    decode = plan_time(server.deployment, "decode", 1, tokens)
    prefill = plan_time(server.deployment, "prefill", tokens, tokens)
    triples = {
        "decode": (decode.roofline_ns, decode.estimate_ns, decode.upper_ns),
        "prefill": (prefill.roofline_ns, prefill.estimate_ns, prefill.upper_ns),
        "TPOT": (decode.roofline_ns / 1e6, estimate.tpot_ms, estimate.tpot_upper_ms),
        "TTFT": (prefill.roofline_ns / 1e6, estimate.ttft_ms, estimate.ttft_upper_ms),
    }
    return {name: times for name, times in triples.items() if not times[0] <= times[1] < times[2]}


def disagreements(seed, **changes):
    """Ask every command about the search's winner. `changes` reach `plan` and `estimate` alone."""
    checkpoint, flags, load, (_, server) = drawn(seed)
    asked = {"input_tokens": load.input_tokens, "output_tokens": load.output_tokens}
    scope = {"devices": [server.deployment.device.id], "engine": flags["engine"], "max_gpus": 2}
    winner = met.search(checkpoint, **asked, **scope, tpot_ms=200, top=1).candidates[0]
    # A launch line names no release, so `check` would assume the newest.
    engine = server.deployment.catalog.engine
    (checked,) = met.check(command=winner.command, device=winner.device, engine=engine).servers
    settings = checked.settings | {"engine": flags["engine"]} | changes
    plan = met.plan(checkpoint, winner.device, **settings)
    estimate = met.estimate(
        checkpoint, winner.device, **asked, concurrency=winner.concurrency, **settings
    )
    answers = {
        "starts": (True, *(each.verdict != "no" for each in (checked, plan, estimate))),
        "verdict": (checked.verdict, plan.verdict, estimate.verdict),
        "GPUs": (winner.gpus, plan.layout.gpus, estimate.setup.gpus),
        "memory": (checked.memory, plan.memory),
        "TPOT": (winner.tpot_ms, estimate.tpot_ms),
        "TTFT": (winner.ttft_ms, estimate.ttft_ms),
        "bound": (winner.tpot_upper_ms, estimate.tpot_upper_ms),
        "basis": (winner.basis, estimate.basis),
    }
    return {name: given for name, given in answers.items() if len(set(given)) > 1}


@pytest.mark.parametrize("seed", SEEDS)
def test_more_load_is_never_faster(seed):
    _, _, load, (server, _) = drawn(seed)
    assert faster_under_more_load(server, load) == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_better_gpu_of_a_family_is_never_slower(seed):
    _, _, load, servers = drawn(seed)
    assert slower_on_the_better_gpu(*servers, load) == []


@pytest.mark.xfail(reason="GB200's fit has slower NVFP4 experts and a slower host than B200's")
def test_a_gb200_is_never_slower_than_a_b200():
    servers = (serve("nvidia/Qwen3.6-35B-A3B-NVFP4", name, **LIMITS) for name in ("b200", "gb200"))
    assert slower_on_the_better_gpu(*servers, Load(512, 32, 4)) == []


@pytest.mark.parametrize("seed", SEEDS)
def test_an_estimate_lies_between_its_roofline_and_its_bound(seed):
    _, _, load, servers = drawn(seed)
    assert [outside_roofline_and_bound(server, load) for server in servers] == [{}, {}]


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_search_estimate_plan_and_check_agree_on_one_deployment(seed):
    assert disagreements(seed) == {}


def test_control_steps_that_shrink_as_the_batch_grows(monkeypatch):
    monkeypatch.setattr(StepTimer, "time_ns", lambda _, step: 10**7 // (1 + step.decode_sequences))
    load = Load(128, 32, 4)
    assert faster_under_more_load(serve(load=load, **LIMITS), load)


def test_control_a_slower_gpu_in_the_better_ones_place():
    load = Load(128, 32, 4)
    assert ("h100-pcie", "h200-sxm") in UPGRADES and ("h200-sxm", "h100-pcie") not in UPGRADES
    assert slower_on_the_better_gpu(serve(device="h200-sxm"), serve(device="h100-pcie"), load)


def test_control_steps_that_beat_the_hardware(monkeypatch):
    monkeypatch.setattr(StepTimer, "time_ns", lambda *_: 10_000)
    assert "TPOT" in outside_roofline_and_bound(serve(), Load(128, 32, 4))


def test_control_a_flag_that_only_some_commands_are_given():
    assert {"memory", "TPOT"} <= disagreements(0, enforce_eager=True).keys()
