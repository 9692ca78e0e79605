"""Traces, against the Trace Event Format's rules for metadata and complete events."""

import json
from collections import defaultdict

import pytest

from met.timeline.scheduler import step_tree
from met.timeline.stream import COMPUTE, HOST, LAUNCH, Repeat, Task
from met.timeline.trace import MAX_SLICES, trace_text
from tests.kernelsim.dumps import loop, matmul, run, start, wait


def checked(text):
    """The slices, in ns. Those of one thread must nest, or a viewer drops them."""
    events = json.loads(text)["traceEvents"]
    named = {e["tid"] for e in events if (e["ph"], e["name"]) == ("M", "thread_name")}
    open_until = defaultdict(list)
    slices = []
    for event in events:
        assert event["ph"] in "MX"
        assert [type(event[k]) for k in ("name", "pid", "tid", "args")] == [str, int, int, dict]
        if event["ph"] == "X":
            assert event["tid"] in named
            assert min(event["ts"], event["dur"]) >= 0
            begin = round(event["ts"] * 1000)
            slices.append((begin, begin + round(event["dur"] * 1000), event["tid"]))
    for begin, end, thread in sorted(slices, key=lambda each: each[0]):
        stack = open_until[thread]
        while stack and stack[-1] <= begin:
            stack.pop()
        assert not stack or end <= stack[-1], "slices overlap without nesting"
        stack.append(end)
    return slices


@pytest.mark.parametrize("trips", [3, 50, 10**9])
def test_a_kernels_trace_is_valid_bounded_and_as_long_as_the_run(trips):
    tree = run(start(), loop(trips, start(), wait(), matmul(16)), wait()).tree
    slices = checked(trace_text(tree))
    assert min(trips, 1000) < len(slices) <= MAX_SLICES
    assert max(end for _, end, _ in slices) == tree.end_ns


def test_a_steps_trace_is_valid_though_its_streams_drift_apart():
    layer = [Task("go", LAUNCH, 3), Task("get", HOST, 7), Task("k", COMPUTE, 20, ("go", "get"))]
    slices = checked(trace_text(step_tree([Repeat(100, layer)])))
    assert {(297, 300), (693, 700), (1987, 2007)} <= {each[:2] for each in slices}


def test_the_check_refuses_slices_that_overlap():
    document = json.loads(trace_text(step_tree([Task("a", HOST, 5), Task("b", HOST, 5)])))
    document["traceEvents"][-1]["ts"] = 0.002
    with pytest.raises(AssertionError, match="overlap"):
        checked(json.dumps(document))
