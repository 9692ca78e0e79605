import random

import pytest

from met.cost.conformal import Bound, conformal_bound, residuals_by_group
from met.cost.fixed import ONE
from met.errors import MetError


@pytest.mark.parametrize(
    ("count", "alpha", "bound"),
    [
        (10, 0.1, Bound(10, 0.9)),
        (19, 0.1, Bound(18, 0.9)),
        (9, 0.7, Bound(3, 0.3)),  # floats would give rank 4
        (4, 0.1, Bound(4, 0.8)),  # too few: the largest, at the level really reached
    ],
)
def test_the_bound_is_the_residual_at_the_conformal_rank(count, alpha, bound):
    assert conformal_bound(range(1, count + 1), alpha) == bound


@pytest.mark.parametrize(
    ("residuals", "alpha", "words"),
    [
        ([1, 3, 2], 0.1, "not sorted"),
        ([], 0.1, "no residuals"),
        *(([1, 2], alpha, "outside") for alpha in (0, 1, -0.1, float("nan"))),
    ],
)
def test_bad_residuals_or_alpha_are_refused(residuals, alpha, words):
    with pytest.raises(MetError, match=f"{words}.*\nFix: "):
        conformal_bound(residuals, alpha)


def test_a_large_group_counts_no_more_than_a_small_one():
    residuals = residuals_by_group([[1.0] * 1000, [2.0], [3.0], []])
    assert [round(each / ONE, 2) for each in residuals] == [1, 2, 3]


def test_the_bound_covers_new_groups():
    draw = random.Random(0)

    def group():
        shift = draw.gauss(0, 0.2)
        return [2 ** draw.gauss(shift, 0.02) for _ in range(draw.randint(1, 30))]

    bound = conformal_bound(residuals_by_group(group() for _ in range(400)), 0.1)
    fresh = [group()[0] * ONE <= bound.residual for _ in range(2000)]
    assert 0.87 < sum(fresh) / len(fresh) < 0.93
