"""Ops that treat each token on its own, and the elementwise functions that other ops share."""

from collections.abc import Callable
from math import pi, sqrt

import numpy as np

from met.circuit import ops
from met.executor.kernels.context import OpContext, Results, operand
from met.executor.protocol import LastRow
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


def normalise(x: Array, divisor: int, epsilon: float) -> Array:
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


def split(op: ops.Split, ctx: OpContext) -> Results:
    grouped = ctx.inputs[0].reshape(ctx.rows, op.groups, -1)
    cuts = np.cumsum(ctx.call.widths[:-1]) // op.groups
    return tuple(part.reshape(ctx.rows, -1) for part in np.split(grouped, cuts, axis=2))


def join(op: ops.Join, ctx: OpContext) -> Results:
    return (np.concatenate(ctx.inputs, axis=1),)


def last_row(op: LastRow, ctx: OpContext) -> Results:
    return (ctx.inputs[0][-1:],)


def embedding(op: ops.Embedding, ctx: OpContext) -> Results:
    return (ctx.weights[0][ctx.inputs[0].ravel()] * op.scale,)


def _weigh(x: Array, weight: Array) -> Array:
    """Multiply by a weight as wide as a group or a row, and return a row for each token."""
    return np.multiply(x.reshape(len(x), -1, len(weight)), weight).reshape(len(x), -1)


def norm(op: ops.Norm, ctx: OpContext) -> Results:
    x, (weight, *bias) = ctx.inputs[0].reshape(ctx.rows, -1, op.group), ctx.weights
    if op.norm == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    x = normalise(x, op.group, op.epsilon)
    x = _weigh(x, weight + 1 if op.norm == "rms_offset" else weight)
    return (x + np.resize(bias[0], x.shape[1]) if bias else x,)


def gated_norm(op: ops.GatedNorm, ctx: OpContext) -> Results:
    x, gate = ctx.inputs[0], ACTIVATIONS[op.activation](ctx.inputs[1])
    grouped = (x * gate if op.gate_first else x).reshape(ctx.rows, -1, op.group)
    x = _weigh(normalise(grouped, op.group, op.epsilon), ctx.weights[0])
    return (x if op.gate_first else x * gate,)


def quantise(op: ops.Quantise, ctx: OpContext) -> Results:
    return (ctx.quantise(ctx.inputs[0], ctx.call.format, ctx.call.input_scale, ctx.positions),)


def linear(op: ops.Linear, ctx: OpContext) -> Results:
    x, count = operand(ctx.inputs[0], ctx.call.execution), len(ctx.call.widths)
    results = tuple(ctx.multiplier.project(x, matrix) for matrix in ctx.weights[:count])
    for result, bias in zip(results, ctx.weights[count:], strict=False):
        result += bias
    return results


def activation(op: ops.Activation, ctx: OpContext) -> Results:
    return (activate(op.function, op.limit, *ctx.inputs),)


def add(op: ops.Add, ctx: OpContext) -> Results:
    x, y = ctx.inputs
    return (x + (y if op.scale == 1 else op.scale * y),)


def gate(op: ops.Gate, ctx: OpContext) -> Results:
    return (ctx.inputs[0] * sigmoid(ctx.inputs[1]),)


def scale(op: ops.Scale, ctx: OpContext) -> Results:
    return (softcap(op.factor * ctx.inputs[0], op.softcap),)
