import numpy as np
import pytest
from msgspec.structs import replace

from met.circuit import ops
from met.errors import MetError
from met.executor.modelled import ModelledExecutor
from met.executor.protocol import (
    Call,
    DeviceError,
    Fault,
    Profile,
    Segment,
    Unsupported,
    device_profile,
    find_executor,
)

ROOMY = Profile(64, 1 << 20, 64, 1 << 20, 1 << 10, 1 << 20)


def device(**changes):
    return ModelledExecutor(replace(ROOMY, **changes))


def add(executor, x, y):
    inputs = tuple(np.array(each, np.int64) if isinstance(each, list) else each for each in (x, y))
    (result,) = executor.submit(Call("sum", ops.Add(), inputs))
    return result


def test_a_result_stays_resident_and_is_read_back_once():
    executor = device()
    result = add(executor, [1, 2], [3, 4])
    seen = executor.snapshot()
    assert (seen.accepted, seen.queued, seen.queued_bytes, seen.segments) == (1, 1, 48, 1)
    assert (seen.readbacks, seen.live_allocations) == (0, 1)
    assert executor.read(result).tolist() == executor.read(result).tolist() == [4, 6]
    assert executor.snapshot().readbacks == 1


def test_chained_ops_read_nothing_back():
    executor = device()
    first = add(executor, [1, 2], [3, 4])
    second = add(executor, first, first)
    assert second.allocation != first.allocation
    assert executor.snapshot().readbacks == 0
    assert executor.read(second).tolist() == [8, 12]


@pytest.mark.parametrize(("length", "last_bytes"), [(4, 16), (3, 8)])
def test_a_result_is_cut_into_tiles(length, last_bytes):
    result = add(device(tile_bytes=16), [1] * length, [2] * length)
    assert result.segments == (Segment(0, 16), Segment(16, last_bytes))


def test_a_flush_reports_what_it_accepted_and_makes_room():
    executor = device(queue_depth=1)
    add(executor, [1], [2])
    with pytest.raises(DeviceError, match="queue is full"):
        add(executor, [1], [2])
    assert executor.flush() == 1
    seen = executor.snapshot()
    assert (seen.accepted, seen.queued, seen.queued_bytes) == (1, 0, 0)
    add(executor, [1], [2])


@pytest.mark.parametrize(
    ("limit", "short", "enough", "words"),
    [
        ("queue_bytes", 16, 24, "byte budget"),
        ("deadline_ticks", 0, 1, "deadline"),
        ("binding_bytes", 7, 8, "largest binding"),
        ("resident_bytes", 7, 8, "out of memory"),
    ],
)
def test_each_limit_refuses_a_request_past_it(limit, short, enough, words):
    executor = device(**{limit: short})
    with pytest.raises(DeviceError, match=words):
        add(executor, [1], [2])
    assert (executor.snapshot().accepted, executor.snapshot().live_allocations) == (0, 0)
    add(device(**{limit: enough}), [1], [2])


def test_a_fault_before_submission_accepts_nothing():
    executor = device(fault=Fault("submission"))
    with pytest.raises(DeviceError, match="sum: out of memory"):
        add(executor, [1], [2])
    assert executor.snapshot().accepted == 0


def test_a_lost_device_drops_its_queue():
    executor = device(fault=Fault("execution", after=1))
    add(executor, [1], [2])
    assert executor.snapshot().queued == 1
    with pytest.raises(DeviceError, match="device lost"):
        add(executor, [1], [2])
    assert (executor.snapshot().queued, executor.snapshot().queued_bytes) == (0, 0)


def test_a_failed_readback_is_not_tried_again():
    executor = device(fault=Fault("readback"))
    result = add(executor, [1], [2])
    for _ in range(2):
        with pytest.raises(DeviceError, match="readback failed"):
            executor.read(result)
    assert (executor.snapshot().readbacks, executor.snapshot().failed_reads) == (1, 1)


def test_a_full_pool_evicts_the_oldest_result():
    executor = device(resident_bytes=8)
    first, second = add(executor, [1], [2]), add(executor, [3], [4])
    with pytest.raises(DeviceError, match="evicted"):
        executor.read(first)
    assert executor.read(second).tolist() == [7]
    seen = executor.snapshot()
    assert (seen.evictions, seen.live_allocations, seen.failed_reads) == (1, 1, 1)


def test_a_result_read_before_its_eviction_stays_readable():
    executor = device(resident_bytes=8)
    first = add(executor, [1], [2])
    executor.read(first)
    add(executor, [3], [4])
    assert (executor.snapshot().evictions, executor.read(first).tolist()) == (1, [3])


def test_a_pinned_value_outlives_newer_ones():
    executor = device(resident_bytes=16)
    pinned = executor.upload("weight", np.array([10], np.int64), 8)
    add(executor, pinned, [1])
    assert executor.read(add(executor, pinned, [2])).tolist() == [12]
    assert executor.read(pinned).tolist() == [10]
    assert executor.snapshot().evictions == 1


def test_an_op_it_cannot_run_is_an_answer_with_a_reason():
    executor = device()
    answer = executor.submit(Call("act", ops.Activation("situ"), (np.ones((1, 2), np.float32),)))
    assert answer == Unsupported("activation 'situ'")
    assert executor.snapshot().accepted == 0


@pytest.mark.parametrize(
    ("format", "counts"),
    [
        ("fp16", {"nan": 1, "infinity": 1, "saturation": 2, "underflow": 1}),
        ("bf16", {"nan": 1, "infinity": 1}),
    ],
)
def test_each_op_checks_its_result_against_its_format(format, counts):
    executor = device()
    x = np.array([[0, 65519, 4e-8], [np.nan, -np.inf, 1], [65520, -1e5, 2e-8]], np.float32)
    executor.submit(Call("scale", ops.Scale(), (x,), position=10, format=format))
    findings = executor.diagnose().findings
    assert {each.kind: each.count for each in findings} == counts
    assert (findings[0].first_token, findings[0].checked) == (11, 9)


def test_a_stored_scale_that_is_too_small_saturates():
    def findings(scale):
        executor, x = device(), np.array([[500, -900, 450, 1e-4, 0]], np.float32)
        executor.submit(Call("in", ops.Quantise(), (x,), format="fp8/tensor", input_scale=scale))
        return {each.kind: each.count for each in executor.diagnose().findings}

    assert findings(1.0) == {"saturation": 2, "underflow": 1}
    assert findings(0.0) == {"underflow": 1}


def test_an_executor_is_found_by_name_and_sized_by_its_device(registry):
    h100 = registry.device("h100-sxm")
    executor = find_executor("modelled")(device_profile(h100))
    assert isinstance(executor, ModelledExecutor)
    assert executor.profile.resident_bytes == h100.memory_bytes
    with pytest.raises(MetError, match="did you mean modelled"):
        find_executor("modeled")
