import pytest

from met.timeline.events import Event, fold, span
from met.timeline.html import Lane, timeline
from tests.kernelsim.dumps import loop, run, start, wait, work


def drawn_ns(tree, stream, window):
    lane = Lane(tree, stream, *window)
    pieces = [*lane.pooled(), *lane.events]
    return [
        sum((each.end_ns - each.start_ns) * getattr(each, share) for each in pieces)
        for share in ("busy", "stalled")
    ]


@pytest.mark.parametrize("trips", [1, 7, 39, 1000, 10**9])
def test_the_area_drawn_is_the_time_taken(trips):
    # Each trip works for 30 ns, then stalls for 70.
    trip = [Event("COMPUTE", "a", "compute", 0, 30), Event("STALL", "b", "compute", 30, 70)]
    tree = span("root", "k", [fold(trip, trips, {"compute": 100})])
    assert drawn_ns(tree, "compute", (0, 100 * trips)) == pytest.approx(
        [30 * trips, 70 * trips], rel=0.02
    )
    last = 100 * (trips - 1)
    assert drawn_ns(tree, "compute", (last + 20, last + 50)) == pytest.approx([10, 20])
    assert drawn_ns(tree, "dma", (0, 100 * trips)) == [0, 0]


def test_a_page_does_not_grow_with_the_events():
    events = [Event("COMPUTE", "a", "compute", 10 * at, 1 + at // 97 % 9) for at in range(20_000)]
    nested = run(loop(10**5, loop(10**5, start(), wait(), work(3), index="%j"))).tree
    for tree in (span("root", "k", events), nested):
        assert 0 < timeline(tree).count("style=") < 300


def test_streams_that_are_left_out_are_counted():
    events = [Event("COMPUTE", "a", f"stage {each}", each, 1) for each in range(16)]
    drawn = timeline(span("root", "k", events))
    assert ("stage 11" in drawn, "stage 12" in drawn) == (True, False)
    assert "4 more streams are not drawn" in drawn


def test_an_empty_tree_has_no_timeline():
    assert timeline(span("root", "k", [])) == ""
