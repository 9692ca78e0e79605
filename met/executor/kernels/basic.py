"""Ops that treat each token on its own."""

import numpy as np

from met.circuit import ops
from met.executor.kernels import functions
from met.executor.kernels.context import Context, Results
from met.executor.products import operand
from met.executor.protocol import LastRow
from met.executor.quantise import Array


def split(op: ops.Split, c: Context) -> Results:
    grouped = c.inputs[0].reshape(c.rows, op.groups, -1)
    cuts = np.cumsum(c.call.widths[:-1]) // op.groups
    return tuple(part.reshape(c.rows, -1) for part in np.split(grouped, cuts, axis=2))


def join(op: ops.Join, c: Context) -> Results:
    return (np.concatenate(c.inputs, axis=1),)


def last_row(op: LastRow, c: Context) -> Results:
    return (c.inputs[0][-1:],)


def embedding(op: ops.Embedding, c: Context) -> Results:
    return (c.weights[0][c.inputs[0].ravel()] * op.scale,)


def _weigh(x: Array, weight: Array) -> Array:
    """Times a weight as wide as a group or as the row, and back to a row for each token."""
    return np.multiply(x.reshape(len(x), -1, len(weight)), weight).reshape(len(x), -1)


def norm(op: ops.Norm, c: Context) -> Results:
    x, (weight, *bias) = c.inputs[0].reshape(c.rows, -1, op.group), c.weights
    if op.norm == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    x = functions.over_root(x, op.group, op.epsilon)
    x = _weigh(x, weight + 1 if op.norm == "rms_offset" else weight)
    return (x + np.resize(bias[0], x.shape[1]) if bias else x,)


def gated_norm(op: ops.GatedNorm, c: Context) -> Results:
    x, gate = c.inputs[0], functions.ACTIVATIONS[op.activation](c.inputs[1])
    grouped = (x * gate if op.gate_first else x).reshape(c.rows, -1, op.group)
    x = _weigh(functions.over_root(grouped, op.group, op.epsilon), c.weights[0])
    return (x if op.gate_first else x * gate,)


def quantise(op: ops.Quantise, c: Context) -> Results:
    return (c.quantise(c.inputs[0], c.call.format, c.call.input_scale, c.positions),)


def linear(op: ops.Linear, c: Context) -> Results:
    x, count = operand(c.inputs[0], c.call.execution), len(c.call.widths)
    results = tuple(c.multiplier.project(x, matrix) for matrix in c.weights[:count])
    for result, bias in zip(results, c.weights[count:], strict=False):
        result += bias
    return results


def activation(op: ops.Activation, c: Context) -> Results:
    return (functions.activate(op.function, op.limit, *c.inputs),)


def add(op: ops.Add, c: Context) -> Results:
    x, y = c.inputs
    return (x + (y if op.scale == 1 else op.scale * y),)


def gate(op: ops.Gate, c: Context) -> Results:
    return (c.inputs[0] * functions.sigmoid(c.inputs[1]),)


def scale(op: ops.Scale, c: Context) -> Results:
    return (functions.softcap(op.factor * c.inputs[0], op.softcap),)
