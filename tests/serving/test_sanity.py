"""Off the grid: more work never makes a step much faster."""

from random import Random

import pytest

from met.errors import MetError
from met.serving.estimator import Estimator
from met.serving.load import Load
from met.serving.step_timer import StepShape
from tests.serving.servers import DENSE, LOAD, ROUTED, SETUPS, WORKSPACE, plan_time, serve

SHORT = Load(32, 2, 1)  # many prompts to a step
EDGES = (1, 31, 128, 129, 256, 257, 512, 513, 262_144)  # engines' largest graphs are among these
MODELS = (
    DENSE,
    ROUTED,
    "Qwen/Qwen3-32B-AWQ",
    "google/gemma-3-27b-it",
    "nvidia/Qwen3.6-35B-A3B-NVFP4",
    "openai/gpt-oss-20b",
    "deepseek-ai/DeepSeek-R1",
)
CHOSEN = [
    *((*each, LOAD) for each in SETUPS),
    (DENSE, "b200", {"enforce_eager": True}, LOAD),
    (ROUTED, "rtx-4090", {"engine": "trtllm", "dp": 4, "expert_parallel": True}, SHORT),
    (ROUTED, "h20", {"tp": 8, "dp": 8, "expert_parallel": True}, SHORT),
]


def drawn(seed):
    """A server that starts, and its load."""
    draw = Random(seed).choice
    gpus = [name for name, it in WORKSPACE.registry.devices.items() if it.mma_family != "mxu"]
    while True:
        load = Load(
            draw((32, 1024, 8192)), draw((2, 16, 1024)), 1, equal_lengths=draw((False, True))
        )
        flags = {
            "engine": draw(("vllm", "sglang", "trtllm")),
            "tp": draw((1, 2, 8)),
            "pp": draw((1, 1, 2)),
            "dp": draw((1, 1, 4)),
            "expert_parallel": draw((False, True)),
            "enforce_eager": draw((False, False, True)),
            "kv_dtype": draw(("auto", "fp8")),
        }
        try:
            server = serve(draw(MODELS), draw(gpus), load, **flags)
        except MetError:
            continue
        starts = server.deployment.runs and server.deployment.memory.fits
        if starts and Estimator(server).estimate(load).tpot_ms:
            return server, load


@pytest.fixture(params=[*CHOSEN, *range(12)], ids=str)
def served(request):
    if isinstance(request.param, int):
        return drawn(request.param)
    checkpoint, device, flags, load = request.param
    return serve(checkpoint, device, load, **flags), load


def largest_fall(values):
    return max(1 - value / max(values[: index + 1]) for index, value in enumerate(values))


def test_a_fall_is_measured_from_the_highest_value_before_it():
    assert largest_fall([1, 10, 9.7, 9.4, 20]) == pytest.approx(0.06)


def test_a_step_never_gets_much_faster_with_more_work_nor_beats_its_roofline(served):
    deployment = served[0].deployment
    random = Random(repr(deployment.settings))
    sizes = sorted({*EDGES, *(int(2 ** random.uniform(1, 14)) for _ in range(6))})
    graphs = deployment.memory.limits.graph_rows
    # An engine that does not pad is slower between its graphs' sizes than at the next of them.
    padded = deployment.catalog.server_for(1).pads_to_graphs or not graphs
    batches = [rows for rows in sizes if padded or rows in graphs or rows > graphs[-1]]
    for steps in (
        [("multi_seq", rows, 1024) for rows in batches],
        [("prefill", rows, rows) for rows in sizes],
        [("multi_seq", 8, tokens) for tokens in sizes],
    ):
        times = [plan_time(deployment, *each) for each in steps]
        assert largest_fall([each.estimate_ns for each in times]) < 0.05
        assert all(each.roofline_ns <= each.estimate_ns < each.upper_ns for each in times)


def test_with_no_graph_a_plan_and_a_server_both_wait_for_the_host():
    eager, replayed = (serve(DENSE, "b200", enforce_eager=each) for each in (True, False))
    eager_ms, replayed_ms = (
        plan_time(each.deployment, "multi_seq", 16, 2177).estimate_ns / 1e6
        for each in (eager, replayed)
    )
    # 64 layers of four block-FP8 GEMMs, which were each timed at over 55 us with no graph.
    assert eager_ms > 64 * 4 * 0.055 > replayed_ms
    assert eager.step_ns(StepShape(16, 16 * 2177)) / 1e6 == pytest.approx(eager_ms, rel=0.05)
