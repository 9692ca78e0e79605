"""Split conformal bounds: which of the sorted residuals to use, and the level that it reaches."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec import Struct

from met.cost.fixed import LARGEST, ONE
from met.errors import MetError
from met.formats import ceil_div

DEFAULT_ALPHA = 0.1
MOST_RESIDUALS = 999  # More groups than this change no rank that a user asks for.
_ALPHA_UNITS = 10**12  # Alpha is read as a decimal, since in floats 10 x (1 - 0.7) is above 3.


class Bound(Struct, frozen=True):
    residual: int
    level: float  # This is 1 - alpha, or less where the residuals were too few.


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise MetError(
            f"is {alpha}, outside (0, 1)", field="alpha", fix="use 0.1 for a bound that holds 90%"
        )


def check_residuals(residuals: Sequence[int]) -> None:
    if not residuals:
        raise MetError("there are no residuals to bound with", fix="fit on more timings")
    for index, (before, after) in enumerate(pairwise(residuals), start=1):
        if after < before:
            raise MetError(
                f"the residuals are not sorted: {after} follows {before}, at index {index}",
                fix="sort them from least to greatest",
            )


def conformal_bound(residuals: Sequence[int], alpha: float) -> Bound:
    """The residual at rank ceil((n + 1)(1 - alpha)), or the largest where there are too few."""
    check_alpha(alpha)
    check_residuals(residuals)
    count = len(residuals)
    kept = min(max(_ALPHA_UNITS - round(alpha * _ALPHA_UNITS), 1), _ALPHA_UNITS - 1)
    rank = ceil_div((count + 1) * kept, _ALPHA_UNITS)
    level = kept / _ALPHA_UNITS if rank <= count else 10_000 * count // (count + 1) / 10_000
    return Bound(residuals[min(rank, count) - 1], level)


def residuals_by_group(groups: Iterable[Sequence[float]], count: int = 0) -> tuple[int, ...]:
    """Sorted 16.16 residuals, one a group, from each group's ratios of measured to estimated.

    Rows of a group are not independent. So every group weighs the same in one pooled
    distribution, and that is cut into only as many quantiles as there are groups,
    or into `count` where these groups stand in for that many.
    """
    filled = [group for group in groups if len(group)]
    weighted = sorted((ratio, 1 / len(group)) for group in filled for ratio in group)
    count = min(count or len(filled), MOST_RESIDUALS)
    residuals: list[int] = []
    seen = 0.0
    for ratio, weight in weighted:
        seen += weight
        while len(residuals) < count and seen > (len(residuals) + 0.5) * len(filled) / count:
            # Round up to 1/1024, so that a refit's last bits do not reach the file.
            residuals.append(min((int(ratio * ONE) | 63) + 1, LARGEST))
    return tuple(residuals)
