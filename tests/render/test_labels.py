from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from met.render.labels import MARK_PX, Box, place_labels

FRAME = Box((150, 150), 300, 300)
CROWDED = st.integers(130, 170)


@given(st.lists(st.tuples(CROWDED, CROWDED), min_size=1, max_size=12))
def test_every_mark_of_a_crowd_is_named_clear_of_the_rest(points):
    names = [str(each) for each in range(len(points))]
    labels = place_labels(list(zip(points, names, strict=True)), [], FRAME)
    assert sorted(name for each in labels for name in each.text.split(",")) == sorted(names)
    boxes = [each.box for each in labels]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert not any(box.overlaps(Box(at, MARK_PX, MARK_PX)) for box in boxes for at in points)


def test_a_label_keeps_off_a_line_and_inside_the_frame():
    def centre(at, lines):
        return place_labels([(at, "1")], lines, FRAME)[0].box.centre

    assert centre((150, 150), [])[1] == 150  # control: unhindered, it sits level with its mark
    assert centre((150, 150), [[(0, 150), (300, 150)]])[1] < 145
    assert centre((298, 150), [])[0] < 295


def test_a_label_does_not_stand_behind_another_mark():
    walled = [[(135, 140), (135, 160)], [(135, 138), (165, 138)], [(135, 162), (165, 162)]]
    label, _ = place_labels([((150, 150), "1"), ((162, 150), "2")], walled, FRAME)
    x, y = label.box.centre
    assert x < 162 or abs(y - 150) > 12
