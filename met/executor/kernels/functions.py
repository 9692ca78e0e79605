"""Elementwise and row-wise functions that several ops share. Each returns a new array."""

from collections.abc import Callable
from math import pi, sqrt

import numpy as np

from met.executor.quantise import Array

# Abramowitz and Stegun, 7.1.26: erf to within 1.5e-7, highest power first.
_ERF_P = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def _one_plus_exp_minus(x: Array) -> Array:
    result: Array = np.negative(x)
    np.exp(result, out=result)
    result += 1
    return result


def sigmoid(x: Array) -> Array:
    return 1 / _one_plus_exp_minus(x)


def silu(x: Array) -> Array:
    result = _one_plus_exp_minus(x)
    np.divide(x, result, out=result)
    return result


def softplus(x: Array) -> Array:
    result: Array = np.logaddexp(x, np.float32(0))
    return result


def gelu(x: Array) -> Array:
    z = np.abs(x, dtype=np.float64) / sqrt(2)
    tail = np.polyval(_ERF_TERMS, 1 / (1 + _ERF_P * z)) * np.exp(-z * z) / 2
    result: Array = x * np.where(x < 0, tail, 1 - tail).astype(np.float32)
    return result


def gelu_tanh(x: Array) -> Array:
    result: Array = 0.5 * x * (1 + np.tanh(sqrt(2 / pi) * (x + 0.044715 * x * x * x)))
    return result


def softcap(x: Array, cap: float) -> Array:
    return cap * np.tanh(x / cap) if cap else x


def softmax(x: Array) -> Array:
    result: Array = np.exp(x - x.max(axis=-1, keepdims=True))
    result /= result.sum(axis=-1, keepdims=True)
    return result


def over_root(x: Array, divisor: int, epsilon: float) -> Array:
    """`x / sqrt(sum(x ** 2) / divisor + epsilon)` along the last axis."""
    result: Array = x * (1 / np.sqrt(np.vecdot(x, x) / divisor + epsilon))[..., None]
    return result


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": silu,
    "sigmoid": sigmoid,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "swiglu_oai": lambda x: x * sigmoid(1.702 * x),
}


def activate(function: str, limit: float, gate: Array, value: Array | None = None) -> Array:
    if value is None:
        return ACTIVATIONS[function](gate)
    if limit:
        gate, value = np.minimum(gate, limit), np.clip(value, -limit, limit)
    result = ACTIVATIONS[function](gate)
    result *= value + 1 if function == "swiglu_oai" else value
    return result
