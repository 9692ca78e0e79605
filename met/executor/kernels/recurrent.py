"""Ops that carry a state of fixed size from one token to the next."""

from math import sqrt

import numpy as np

from met.circuit import ops
from met.executor.kernels import basic
from met.executor.kernels.context import OpContext, Results
from met.executor.quantise import Array

_L2_EPSILON = 1e-6  # as in transformers' l2norm for the gated delta rule


def conv(op: ops.Conv, ctx: OpContext) -> Results:
    taps, *bias = ctx.weights
    recent = np.concatenate((ctx.cache, ctx.inputs[0]))
    ctx.cache[:] = recent[ctx.rows :]
    windows = np.lib.stride_tricks.sliding_window_view(recent, op.taps, axis=0)
    mixed = np.einsum("tck,ck->tc", windows, taps[:, 0])
    ctx.multiplier.flops += 2 * windows.size
    return (basic.silu(mixed + bias[0] if bias else mixed),)


def _per_head(x: Array, groups: int, heads: int) -> Array:
    """(tokens, heads, 1, width), where neighbouring heads share one group's vector."""
    return np.repeat(x.reshape(len(x), groups, 1, -1), heads // groups, axis=1)


def _add_outer(ctx: OpContext, left: Array, right: Array) -> None:
    """Add to each head's state the outer product of two row vectors."""
    product = left.swapaxes(1, 2) * right
    ctx.cache[:] += product
    ctx.multiplier.flops += 2 * product.size


def delta_rule(op: ops.DeltaRule, ctx: OpContext) -> Results:
    q, k, v, b, a = ctx.inputs
    (a_log, dt_bias), state = ctx.weights, ctx.cache
    q = basic.normalise(_per_head(q, op.k_heads, op.v_heads), 1, _L2_EPSILON) / sqrt(op.k_dim)
    k = basic.normalise(_per_head(k, op.k_heads, op.v_heads), 1, _L2_EPSILON)
    v = _per_head(v, op.v_heads, op.v_heads)
    rate = basic.sigmoid(b)[..., None, None]
    decay = np.exp(-np.exp(a_log) * basic.softplus(a + dt_bias))[..., None, None]
    result = np.empty_like(v)
    for token in range(ctx.rows):
        state *= decay[token]
        error = v[token] - ctx.multiplier.matmul(k[token], state)
        _add_outer(ctx, k[token], rate[token] * error)
        result[token] = ctx.multiplier.matmul(q[token], state)
    return (result.reshape(ctx.rows, -1),)


def scan(op: ops.Scan, ctx: OpContext) -> Results:
    x, write, read, dt = ctx.inputs
    (a_log, dt_bias, skip), state = ctx.weights, ctx.cache
    x = _per_head(x, op.heads, op.heads)
    write, read = _per_head(write, op.groups, op.heads), _per_head(read, op.groups, op.heads)
    dt = basic.softplus(dt + dt_bias)[..., None, None]
    decay = np.exp(-np.exp(a_log)[:, None, None] * dt)
    result = x * skip[:, None, None]
    for token in range(ctx.rows):
        state *= decay[token]
        _add_outer(ctx, write[token], dt[token] * x[token])
        result[token] += ctx.multiplier.matmul(read[token], state)
    return (result.reshape(ctx.rows, -1),)
