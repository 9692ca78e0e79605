"""Ops that treat each token on its own."""

import numpy as np

from met.circuit import ops
from met.executor.kernels import functions
from met.executor.kernels.context import OpContext, Results, operand
from met.executor.protocol import LastRow
from met.executor.quantise import Array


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
    x = functions.over_root(x, op.group, op.epsilon)
    x = _weigh(x, weight + 1 if op.norm == "rms_offset" else weight)
    return (x + np.resize(bias[0], x.shape[1]) if bias else x,)


def gated_norm(op: ops.GatedNorm, ctx: OpContext) -> Results:
    x, gate = ctx.inputs[0], functions.ACTIVATIONS[op.activation](ctx.inputs[1])
    grouped = (x * gate if op.gate_first else x).reshape(ctx.rows, -1, op.group)
    x = _weigh(functions.over_root(grouped, op.group, op.epsilon), ctx.weights[0])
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
    return (functions.activate(op.function, op.limit, *ctx.inputs),)


def add(op: ops.Add, ctx: OpContext) -> Results:
    x, y = ctx.inputs
    return (x + (y if op.scale == 1 else op.scale * y),)


def gate(op: ops.Gate, ctx: OpContext) -> Results:
    return (ctx.inputs[0] * functions.sigmoid(ctx.inputs[1]),)


def scale(op: ops.Scale, ctx: OpContext) -> Results:
    return (functions.softcap(op.factor * ctx.inputs[0], op.softcap),)
