"""Random variates that a seed fixes on every platform and Python.

Python keeps only `Random.random` stable, and the C library's `log` and `exp` vary in their last
bit. So these use that one method, IEEE arithmetic and `sqrt`, which IEEE also fixes.
"""

from collections.abc import Callable
from math import frexp, ldexp, sqrt

Uniform = Callable[[], float]  # This draws from 0 up to 1, as `Random.random` does.
_LN_2 = 0.6931471805599453
_SERIES_TERMS = 12


def gamma(uniform: Uniform, shape: float) -> float:
    """A gamma variate of scale 1, by the method of Marsaglia and Tsang (2000)."""
    if shape == 1:
        return -ln(1 - uniform())
    if shape < 1:
        return gamma(uniform, shape + 1) * exp(ln(1 - uniform()) / shape)
    mode = shape - 1 / 3
    while True:
        normal = _normal(uniform)
        root = 1 + normal / sqrt(9 * mode)
        cube = root * root * root
        if cube > 0 and ln(1 - uniform()) < normal * normal / 2 + mode * (1 - cube + ln(cube)):
            return mode * cube


def _normal(uniform: Uniform) -> float:
    """Marsaglia's polar method."""
    while True:
        x, y = 2 * uniform() - 1, 2 * uniform() - 1
        if 0 < (square := x * x + y * y) < 1:
            return x * sqrt(-2 * ln(square) / square)


def ln(value: float) -> float:
    """The natural logarithm, from the series of the inverse hyperbolic tangent."""
    mantissa, exponent = frexp(value)
    if mantissa < 0.75:
        mantissa, exponent = 2 * mantissa, exponent - 1
    ratio, series = (mantissa - 1) / (mantissa + 1), 0.0
    for odd in range(_SERIES_TERMS + 1, 0, -2):
        series = series * ratio * ratio + 1 / odd
    return exponent * _LN_2 + 2 * ratio * series


def exp(power: float) -> float:
    doublings, series = round(power / _LN_2), 1.0
    for term in range(_SERIES_TERMS, 0, -1):
        series = 1 + series * (power - doublings * _LN_2) / term
    return ldexp(series, doublings)
