"""Integer arithmetic that also says for how many more trips each answer will hold.

While the resolver tries a stretch of a loop as a period, a value is a `Drift`: what it is now,
plus a slope for each later period. Every comparison, and every division, leaves a guard: a `Drift`
that must stay at or above zero for the answer to stay the same. The guards bound the skip.
"""

from collections.abc import Callable
from typing import TypeAlias

from msgspec import Struct

Slopes: TypeAlias = tuple[tuple[int, int], ...]  # (probe level, nonzero slope), by level


class Drifting(Struct, frozen=True):
    now: int
    slopes: Slopes


Number: TypeAlias = int | Drifting
# What a register holds. Text names the `--arg` for a value that is known only at run time.
Contents: TypeAlias = int | Drifting | str

_WORD = 1 << 64


def now(number: Number) -> int:
    return number if isinstance(number, int) else number.now


def add(left: Number, right: Number, times: int = 1) -> Number:
    """`left + times * right`."""
    if isinstance(right, int):
        if isinstance(left, int):
            return left + times * right
        return Drifting(left.now + times * right, left.slopes)
    slopes = {} if isinstance(left, int) else dict(left.slopes)
    for level, slope in right.slopes:
        slopes[level] = slopes.get(level, 0) + times * slope
    kept = tuple(sorted(pair for pair in slopes.items() if pair[1]))
    return _number(now(left) + times * right.now, kept)


def drifting(number: Number, level: int, slope: int) -> Number:
    return add(number, Drifting(0, ((level, 1),)), slope)


def later(number: Number, level: int, periods: int) -> Number:
    """The number that many periods on, once the innermost probe, `level`, is over."""
    if isinstance(number, int) or number.slopes[-1][0] != level:
        return number
    return _number(number.now + periods * number.slopes[-1][1], number.slopes[:-1])


def _number(value: int, slopes: Slopes) -> Number:
    return Drifting(value, slopes) if slopes else value


class Guards:
    """Arithmetic that collects guards: for each set of slopes, the one nearest to failing."""

    def __init__(self) -> None:
        self.margins: dict[Slopes, int] = {}

    def require(self, number: Number) -> None:
        if isinstance(number, Drifting):
            tightest = self.margins.get(number.slopes, number.now)
            self.margins[number.slopes] = min(number.now, tightest)

    def horizon(self, level: int) -> int | None:
        """For how many more periods every guard holds, or None if there is no limit."""
        falling = [(margin, slopes[-1]) for slopes, margin in self.margins.items()]
        return min((m // -s for m, (at, s) in falling if at == level and s < 0), default=None)

    def absorb(self, inner: "Guards", level: int, periods: int) -> None:
        """Take over an inner probe's guards, each at its tightest over the skipped periods."""
        for slopes, margin in inner.margins.items():
            self.require(
                later(Drifting(margin, slopes), level, periods if slopes[-1][1] < 0 else 0)
            )

    def pin(self, number: Number) -> int:
        """The plain value, for a use that cannot drift."""
        if isinstance(number, int):
            return number
        self.require(add(number, number.now, -1))
        self.require(add(number.now, number, -1))
        return number.now

    def less(self, left: Number, right: Number) -> int:
        if isinstance(left, int) and isinstance(right, int):
            return int(left < right)
        answer = now(left) < now(right)
        self.require(add(add(right, left, -1), -1) if answer else add(left, right, -1))
        return int(answer)

    def differ(self, left: Number, right: Number) -> int:
        if now(left) > now(right):
            return self.less(right, left)
        return self.less(left, right) or self.less(right, left)

    def multiply(self, left: Number, right: Number) -> Number:
        if isinstance(left, int):
            left, right = right, left
        product = add(0, left, self.pin(right))
        # Overflow is not modelled, but repeated squaring must not build numbers without end.
        return product if abs(now(product)) < _WORD else self.pin(product) % _WORD

    def floor_divide(self, left: Number, right: Number) -> Number:
        divisor = self.pin(right)
        if divisor == 0:
            return 0  # undefined; compilers leave such a division on the unused arm of a select
        if divisor < 0:
            left, divisor = add(0, left, -1), -divisor
        if isinstance(left, int):
            return left // divisor
        whole = tuple((at, slope // divisor) for at, slope in left.slopes if slope % divisor == 0)
        quotient = _number(left.now // divisor, whole)
        remainder = add(left, quotient, -divisor)
        self.require(remainder)
        self.require(add(divisor - 1, remainder, -1))
        return quotient

    def divide(self, left: Number, right: Number) -> Number:
        """Round towards zero."""
        if self.less(left, 0) == self.less(right, 0):
            return self.floor_divide(left, right)
        return self.ceil_divide(left, right)

    def ceil_divide(self, left: Number, right: Number) -> Number:
        return add(0, self.floor_divide(add(0, left, -1), right), -1)

    def floor_remainder(self, left: Number, right: Number) -> Number:
        return add(left, self.floor_divide(left, right), -self.pin(right))

    def bit_and(self, left: Number, right: Number) -> Number:
        if isinstance(left, int):
            left, right = right, left
        mask = self.pin(right)
        if mask >= 0 and mask & (mask + 1) == 0:
            return self.floor_remainder(left, mask + 1)
        return self.pin(left) & mask

    def unsigned(self, number: Number) -> Number:
        return add(number, _WORD * self.less(number, 0))

    def power_of_two(self, shift: Number) -> int:
        return 1 << (self.pin(shift) % 64)


Operation: TypeAlias = Callable[[Guards, Number, Number], Number]

OPERATIONS: dict[str, Operation] = {
    "add": lambda g, a, b: add(a, b),
    "sub": lambda g, a, b: add(a, b, -1),
    "mul": Guards.multiply,
    "div": Guards.divide,
    "floordiv": Guards.floor_divide,
    "ceildiv": Guards.ceil_divide,
    "rem": lambda g, a, b: add(a, g.divide(a, b), -g.pin(b)),
    "floorrem": Guards.floor_remainder,
    "min": lambda g, a, b: a if g.less(a, b) else b,
    "max": lambda g, a, b: b if g.less(a, b) else a,
    "and": Guards.bit_and,
    "or": lambda g, a, b: add(add(a, b), g.bit_and(a, b), -1),
    "xor": lambda g, a, b: add(add(a, b), g.bit_and(a, b), -2),
    "shl": lambda g, a, b: g.multiply(a, g.power_of_two(b)),
    "shr": lambda g, a, b: g.floor_divide(a, g.power_of_two(b)),
    "eq": lambda g, a, b: 1 - g.differ(a, b),
    "ne": Guards.differ,
    "lt": Guards.less,
    "gt": lambda g, a, b: g.less(b, a),
    "le": lambda g, a, b: 1 - g.less(b, a),
    "ge": lambda g, a, b: 1 - g.less(a, b),
    "ult": lambda g, a, b: g.less(g.unsigned(a), g.unsigned(b)),
    "ugt": lambda g, a, b: g.less(g.unsigned(b), g.unsigned(a)),
    "ule": lambda g, a, b: 1 - g.less(g.unsigned(b), g.unsigned(a)),
    "uge": lambda g, a, b: 1 - g.less(g.unsigned(a), g.unsigned(b)),
}
