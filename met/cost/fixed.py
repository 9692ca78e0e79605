"""Unsigned 16.16 fixed point, and the logarithms that lead into it, the same on every platform."""

from math import isqrt
from typing import Any

from met.errors import MetError

FRACTION_BITS = 16
ONE = 1 << FRACTION_BITS
HALF = ONE >> 1
LARGEST = (1 << 32) - 1
LONGEST_NS = (1 << 47) - 1  # Up to these 39 hours, a time by a 16.16 factor fits 64 bits.

OCTAVE = 2048  # A base-2 logarithm has this many steps in one doubling.
_GUARD_BITS = 48


class Overflow(MetError):
    def __init__(self, what: str = "a factor on a kernel's time is past 65,536") -> None:
        super().__init__(what, fix="price a smaller shape, or fit the calibration again")


def multiply_ns(time_ns: Any, factor: Any) -> Any:
    """A time by a 16.16 factor, rounded; in two parts, so that 64-bit arrays cannot wrap."""
    whole, part = time_ns >> FRACTION_BITS, time_ns & (ONE - 1)
    return whole * factor + ((part * factor + HALF) >> FRACTION_BITS)


def scale_ns(time_ns: int, factor: int) -> int:
    scaled_ns: int = multiply_ns(time_ns, factor)
    if max(time_ns, scaled_ns) > LONGEST_NS:
        raise Overflow("a call would take more than 39 hours, the longest time that can be priced")
    return scaled_ns


def _octave_of_powers() -> list[int]:
    """2 ** (step / OCTAVE) for one octave, from square roots of integers alone."""
    root = 2 << _GUARD_BITS
    for _ in range(OCTAVE.bit_length() - 1):
        root = isqrt(root << _GUARD_BITS)
    powers = [1 << _GUARD_BITS]
    for _ in range(OCTAVE - 1):
        powers.append(powers[-1] * root >> _GUARD_BITS)
    return powers


_POWERS = _octave_of_powers()


def exp2(steps: int) -> int:
    """2 ** (steps / OCTAVE) in 16.16."""
    octaves, step = divmod(steps, OCTAVE)
    if octaves >= FRACTION_BITS:
        raise Overflow
    return ((_POWERS[step] >> (_GUARD_BITS - FRACTION_BITS - 1 - octaves)) + 1) >> 1


def exp2_table(octaves: int) -> list[int]:
    """`exp2` of every step from `-octaves` to `octaves`, both included."""
    shifts = [_GUARD_BITS - FRACTION_BITS - 1 - each for each in range(-octaves, octaves)]
    return [((power >> shift) + 1) >> 1 for shift in shifts for power in _POWERS] + [ONE << octaves]


def log2(mantissa: Any, exponent: Any) -> Any:
    """The logarithm of what `frexp` split, within 0.001. A cubic, as libm's last bit varies."""
    rest = 2.0 * mantissa - 1.0
    return exponent - 1 + rest + rest * (1.0 - rest) * (0.4229 - 0.1558 * rest)
