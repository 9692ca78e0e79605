import random

import pytest

from met.circuit.step import Batch
from met.serving.step_timer import StepShape, step_ns
from tests.serving.servers import plan_time, serve

SERVERS = [
    ("Qwen/Qwen3-8B", "h100-sxm", {}),
    ("Qwen/Qwen3-8B", "h100-sxm", {"pp": 2, "offload_gib": 2}),
    ("Qwen/Qwen3-32B-FP8", "h100-sxm", {"tp": 2, "enforce_eager": True}),
    ("nvidia/Qwen3.6-35B-A3B-NVFP4", "rtx-pro-6000", {}),
    ("deepseek-ai/DeepSeek-R1", "h200-sxm", {"tp": 8}),
]


@pytest.fixture(scope="module")
def timer():
    return serve("Qwen/Qwen3-8B").timer


def shapes(count):
    draw = random.Random(0)
    for _ in range(count):
        sequences = draw.randint(1, 64)
        lengths = [draw.randint(1, 2000) for _ in range(draw.randint(0, 3))]
        chunks = tuple(Batch(1, each, each + draw.choice((0, 777))) for each in lengths)
        yield StepShape(sequences, sequences * draw.randint(100, 8000) + 5, chunks)


def test_32_ragged_sequences_cost_what_one_batch_of_32_does(timer):
    contexts = [1024 + 16 * offset for offset in range(-31, 32, 2)]
    ragged_ns = timer.time_ns(StepShape(len(contexts), sum(contexts)))
    planned = plan_time(serve("Qwen/Qwen3-8B").deployment, "multi_seq", 32, 1024)
    assert ragged_ns == pytest.approx(planned.estimate_ns, rel=0.03)
    alone, together = (timer.parts(StepShape(each, each * 1024)).cost for each in (1, 32))
    assert together.of("kernels") == alone.of("kernels")
    # Control: each sequence has a launch of its own.
    assert together.of("attention") < 32 * alone.of("attention") / 2


def test_prompts_cost_the_same_listed_one_by_one_or_as_a_batch(timer):
    listed_ns = timer.time_ns(StepShape(chunks=(Batch(1, 100, 300),) * 32))
    assert listed_ns == timer.time_ns(StepShape(chunks=(Batch(32, 100, 300),)))
    assert listed_ns > timer.time_ns(StepShape(chunks=(Batch(16, 100, 300),)))


def test_a_long_prompt_keeps_its_attention_beside_a_short_one(timer):
    def attention_ns(*lengths):
        chunks = tuple(Batch(1, each, each) for each in lengths)
        return timer.parts(StepShape(chunks=chunks)).cost.of("attention_compute")

    assert attention_ns(8000, 8) == pytest.approx(attention_ns(8000), rel=0.2)
    assert attention_ns(4004, 4004) < 0.7 * attention_ns(8000)  # control: the same rows


@pytest.mark.parametrize(("checkpoint", "device", "flags"), SERVERS)
def test_a_step_takes_the_time_of_its_parts_and_is_near_its_exact_price(checkpoint, device, flags):
    timer = serve(checkpoint, device, **flags).timer
    for shape in shapes(20):
        time_ns = timer.time_ns(shape)
        assert time_ns == pytest.approx(step_ns(timer.parts(shape), timer.fit), abs=5)
        exact_ns = step_ns(timer.parts(shape, exact=True), timer.fit)
        assert time_ns == pytest.approx(exact_ns, rel=0.02)


def test_a_growing_context_prices_no_new_kernel_between_two_knots(timer, monkeypatch):
    first_ns = timer.time_ns(StepShape(8, 8 * 4100))
    monkeypatch.setattr("met.serving.site_groups.price_site", None)
    assert timer.time_ns(StepShape(8, 8 * 5100)) > first_ns
    with pytest.raises(TypeError):  # control: this context lies past the knot at 5,120
        timer.time_ns(StepShape(8, 8 * 70_000))


def test_an_empty_step_takes_no_time(timer):
    assert timer.time_ns(StepShape()) == step_ns(timer.parts(StepShape()), timer.fit) == 0
