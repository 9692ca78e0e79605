import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from met.timeline.analysis import analyze
from met.timeline.events import unrolled
from met.timeline.scheduler import step_tree, time_step
from met.timeline.stream import COMPUTE, HOST, LAUNCH, LINK, Repeat, Task

NAMES = "abcdef"
tasks = st.builds(
    Task,
    st.sampled_from(NAMES),
    st.sampled_from([LAUNCH, COMPUTE, LINK, HOST, "stage 1"]),
    st.integers(0, 12) | st.integers(0, 2000),
    st.lists(st.sampled_from(NAMES), max_size=3).map(tuple),
    st.sampled_from([0, 0, 7, 300]),
)


def with_repeats(inner):
    return st.lists(tasks | st.builds(Repeat, st.integers(0, 40), inner), min_size=1, max_size=5)


steps = with_repeats(with_repeats(st.lists(tasks, min_size=1, max_size=6))).map(
    lambda items: [*(Task(name, COMPUTE, 0) for name in NAMES), *items]
)


def one_by_one(items, clocks, ready):
    """The rule in its plainest form, with every trip run."""
    for item in items:
        if isinstance(item, Repeat):
            for _ in range(item.count):
                one_by_one(item.body, clocks, ready)
        else:
            start = max([clocks.get(item.stream, 0), *(ready.get(n, 0) for n in item.after)])
            clocks[item.stream] = start + item.duration_ns
            ready[item.name] = clocks[item.stream] + item.latency_ns
    return max(clocks.values())


@settings(max_examples=60)
@given(steps)
def test_the_fast_time_the_tree_and_a_plain_run_agree_and_no_stream_overlaps_itself(items):
    tree = step_tree(items)
    assert time_step(items) == tree.end_ns == one_by_one(items, {}, {})
    runs = list(unrolled(tree))
    for stream in tree.extent_ns:
        times = [(at, at + event.duration_ns) for event, at in runs if event.stream == stream]
        assert all(end <= start for (_, end), (start, _) in pairwise(times))


def test_a_step_with_nothing_to_overlap_takes_the_sum_of_its_kernels():
    layer = [
        Task("attention", COMPUTE, 300, ("all_reduce",)),
        Task("mlp", COMPUTE, 500),
        Task("all_reduce", LINK, 80, ("mlp",)),
    ]
    step = [Task("embed", COMPUTE, 7), Repeat(61, layer), Task("head", COMPUTE, 9, ("all_reduce",))]
    assert time_step(step) == 7 + 61 * 880 + 9
    link = analyze(step_tree(step)).stream(LINK)
    assert (link.exposed_ns, link.hidden_ns) == (61 * 80, 0)


@pytest.mark.parametrize(
    ("copy_ns", "total_ns", "exposed_ns", "bottleneck"),
    [(900, 64 * 900 + 500, 900 + 63 * 400, HOST), (200, 200 + 64 * 500, 200, COMPUTE)],
)
def test_host_copies_bind_a_step_only_if_they_outlast_compute(
    copy_ns, total_ns, exposed_ns, bottleneck
):
    step = [Repeat(64, [Task("fetch", HOST, copy_ns), Task("layer", COMPUTE, 500, ("fetch",))])]
    found = analyze(step_tree(step))
    assert time_step(step) == found.total_ns == total_ns
    assert (found.stream(HOST).exposed_ns, found.bottleneck) == (exposed_ns, bottleneck)
    assert found.dma_stall_ns == exposed_ns


def test_a_pipeline_idles_each_stage_while_it_fills_and_drains():
    batch = [Task(f"s{n}", f"stage {n}", 100, (f"s{n - 1}",) if n else ()) for n in range(4)]
    found = analyze(step_tree([Repeat(8, batch)]))
    assert found.total_ns == (8 + 4 - 1) * 100
    assert [each.idle_ns for each in found.streams] == [300] * 4


def test_slow_launches_take_over_once_they_have_used_up_a_head_start():
    layer = [Task("launch", LAUNCH, 11), Task("kernel", COMPUTE, 10, ("launch",))]

    def total(trips):
        return time_step([Task("long", COMPUTE, 10**6), Repeat(trips, layer)])

    assert total(1000) == 10**6 + 1000 * 10
    assert total(10**9) == 10**9 * 11 + 10


@pytest.mark.parametrize("task", [Task("a", COMPUTE, 1, ("typo",)), Task("a", COMPUTE, 1.5)])
def test_the_tree_refuses_a_malformed_step(task):
    with pytest.raises(ValueError, match="'a'"):
        step_tree([task])


def test_timing_a_step_imports_no_numpy():
    code = "import sys, met.timeline.scheduler; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
