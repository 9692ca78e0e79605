import pytest

from met.executor import diagnostics
from met.executor.diagnostics import CudaDiagnostics, Range, Scratch, Shard, plan_readback


def shard(id, candidates, emitted, mask, sizes=(32, 24, 16)):
    return Shard(id, candidates, emitted, *sizes, mask)


THREE = [shard(2, 2000, 4, 2), shard(1, 1000, 2, 1), shard(3, 4000, 0, 0)]
CAPPED = [shard(7, 1000, 10, 7, (32, 16, 8))]


def test_ranges_are_ordered_by_shard_and_packed():
    plan = plan_readback(THREE, 64, 1024)
    assert plan.ranges == (Range(1, 0, 2, 48), Range(2, 48, 4, 96))
    assert (plan.counter_bytes, plan.compact_bytes, plan.host_bytes) == (48, 144, 192)
    assert (plan.raw_bytes, plan.avoided_bytes) == (224_000, 223_808)
    assert plan.host_to_raw_basis_points == 8
    assert (plan.needs_prefix_scan, plan.overflowed, plan.final_readback_only) == (
        True,
        False,
        True,
    )


def test_records_past_the_cap_are_counted_as_overflow():
    plan = plan_readback(CAPPED, 3, 128)
    assert plan.ranges == (Range(7, 0, 3, 48),)
    assert (plan.overflow_records, plan.overflowed) == (7, True)
    assert (plan.host_bytes, plan.needs_prefix_scan) == (56, False)


@pytest.mark.parametrize(
    ("shards", "cap", "budget", "error"),
    [
        ([*THREE, shard(1, 5, 0, 0)], 64, 1024, diagnostics.DuplicateShard),
        ([shard(1, 1, 2, 1)], 64, 1024, diagnostics.TooManyEmitted),
        ([shard(1, 9, 2, 0)], 64, 1024, diagnostics.MissingSeverity),
        (THREE, 64, 191, diagnostics.OverBudget),
        (THREE, 0, 1024, diagnostics.InvalidSize),
        ([shard(1, 9, -1, 1)], 64, 1024, diagnostics.InvalidSize),
    ],
)
def test_each_bad_input_has_its_own_error_and_spoils_no_scratch(shards, cap, budget, error):
    scratch = Scratch()
    with pytest.raises(error):
        plan_readback(shards, cap, budget, scratch)
    assert plan_readback(THREE, 64, 192, scratch) == plan_readback(THREE, 64, 192)


def test_the_ratio_saturates():
    plan = plan_readback([shard(1, 1, 1, 1, (1, 1 << 30, 8))], 1, 1 << 40)
    assert (plan.host_to_raw_basis_points, plan.avoided_bytes) == (2**32 - 1, 0)


def test_the_sums_hold_on_one_scratch():
    scratch = Scratch()
    for count in range(1, 65):
        shards = [shard(count - at, 100 + at, at * 5 % 23, 1) for at in range(count)]
        for cap in range(1, 17):
            plan = plan_readback(shards, cap, 1 << 20, scratch)
            kept = sum(min(each.emitted, cap) for each in shards)
            assert (plan.counter_bytes, plan.compact_bytes) == (16 * count, 24 * kept)
            assert plan.host_bytes == 16 * count + 24 * kept
            assert plan.host_bytes + plan.avoided_bytes == 32 * sum(range(100, 100 + count))
            assert kept + plan.overflow_records == sum(each.emitted for each in shards)
            ends = [0, *(each.offset_bytes + each.bytes for each in plan.ranges)]
            assert [*(each.offset_bytes for each in plan.ranges), plan.compact_bytes] == ends


def test_the_cuda_adapter_has_no_policy_of_its_own():
    cuda = CudaDiagnostics()
    assert cuda.plan(THREE, 64, 1024) == plan_readback(THREE, 64, 1024)
    assert len(cuda.calls(cuda.plan(THREE, 64, 1024))) == 2
    (copy,) = cuda.calls(cuda.plan(CAPPED, 3, 128))
    assert "56 bytes" in copy
    with pytest.raises(diagnostics.OverBudget):
        cuda.plan(THREE, 64, 191)
