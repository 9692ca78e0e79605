"""Schedules worked by hand, on a device where a copy takes 64 ns."""

import pytest

from met.errors import MetError
from met.timeline.analysis import analyze
from met.timeline.events import FOLD, fold_runs
from met.timeline.scheduler import schedule
from met.timeline.stream import COMPUTE, DMA, Task
from tests.kernelsim.dumps import events, loop, matmul, run, start, wait, work


def test_starting_a_copy_never_blocks_compute_and_a_finished_one_costs_its_wait_1_ns():
    found = events(run(start(), work(100), wait()).tree)
    assert found == [("DMA", 0, 64), ("COMPUTE", 0, 100), ("COMPUTE", 100, 1)]


def test_a_copy_cannot_start_before_it_is_issued_and_an_unfinished_one_stalls_its_wait():
    found = events(run(work(10), start(), work(20), wait()).tree)
    assert found[1:] == [
        ("DMA", 10, 64),
        ("COMPUTE", 10, 20),
        ("DMA_STALL", 30, 44),
        ("COMPUTE", 74, 1),
    ]


def test_copies_share_the_bandwidth_and_pay_the_latency_once():
    result = run(start("%a"), start("%b"), wait("%a"), wait("%b"), dma_latency_cycles=500)
    assert result.analysis.total_ns == 2 * 64 + 500 + 1


def test_waits_pair_with_copies_by_semaphore_and_not_by_order():
    def stall_ns(sem):
        return run(start("%a"), start("%b"), wait(sem)).analysis.dma_stall_ns

    assert (stall_ns("%a"), stall_ns("%b")) == (64, 128)


def test_compute_that_waits_for_a_value_stalls_inside_its_matmul_group():
    result = run(matmul(16), work(5), start())
    assert events(result.tree) == [("COMPUTE", 0, 16), ("STALL", 16, 100), ("DMA", 116, 64)]
    assert result.tree.children[0].kind == "matmul"
    assert [(s.kind, s.line, s.total_ns) for s in result.analysis.stalls] == [("STALL", 12, 100)]


def test_a_container_ends_with_its_compute_and_leaves_its_copies_in_flight():
    found = events(run(loop(2, start(), work(5)), work(7), wait(), wait()).tree)
    assert [each for each in found if each[0] == "DMA"] == [("DMA", 0, 64), ("DMA", 64, 64)]
    assert ("COMPUTE", 10, 7) in found
    assert found[-1] == ("COMPUTE", 128, 1)


def test_a_wait_with_no_copy_is_a_deadlock():
    with pytest.raises(MetError, match="deadlock") as error:
        run(start("%a"), wait("%b"))
    assert error.value.line == 13


def test_a_copy_that_nothing_waits_for_still_takes_its_time_and_is_noted():
    result = run(start())
    assert (result.analysis.total_ns, result.notes) == (64, ("Copies that nothing waits for: 1.",))


@pytest.mark.parametrize(("width", "count", "folds"), [(1, 9, 0), (1, 10, 1), (2, 4, 0), (2, 5, 1)])
def test_ten_like_events_or_five_like_pairs_fold_and_no_total_changes(width, count, folds):
    tree = schedule([Task("a", COMPUTE, 3), Task("b", DMA, 5)][:width] * count, "k")
    folded = fold_runs(tree)
    assert [node.count for node in folded.children if node.kind == FOLD] == [count] * folds
    assert analyze(folded) == analyze(tree)
    assert events(folded) == events(tree)
