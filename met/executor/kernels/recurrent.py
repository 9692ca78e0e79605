"""Ops that carry a state of fixed size from one token to the next."""

from math import sqrt

import numpy as np

from met.circuit import ops
from met.executor.kernels import functions
from met.executor.kernels.context import Context, Results
from met.executor.quantise import Array

_L2_EPSILON = 1e-6


def conv(op: ops.Conv, c: Context) -> Results:
    taps, *bias = c.weights
    recent = np.concatenate((c.cache, c.inputs[0]))
    c.cache[:] = recent[c.rows :]
    windows = np.lib.stride_tricks.sliding_window_view(recent, op.taps, axis=0)
    mixed = np.einsum("tck,ck->tc", windows, taps[:, 0])
    c.multiplier.flops += 2 * windows.size
    return (functions.silu(mixed + bias[0] if bias else mixed),)


def _share(x: Array, groups: int, heads: int) -> Array:
    """(tokens, heads, 1, width), where neighbouring heads share one group's vector."""
    return np.repeat(x.reshape(len(x), groups, 1, -1), heads // groups, axis=1)


def _add_outer(c: Context, left: Array, right: Array) -> None:
    """Add to each head's state the outer product of two row vectors."""
    product = left.swapaxes(1, 2) * right
    c.cache[:] += product
    c.multiplier.flops += 2 * product.size


def delta_rule(op: ops.DeltaRule, c: Context) -> Results:
    q, k, v, b, a = c.inputs
    (a_log, dt_bias), state = c.weights, c.cache
    q = functions.over_root(_share(q, op.k_heads, op.v_heads), 1, _L2_EPSILON) / sqrt(op.k_dim)
    k = functions.over_root(_share(k, op.k_heads, op.v_heads), 1, _L2_EPSILON)
    v = _share(v, op.v_heads, op.v_heads)
    rate = functions.sigmoid(b)[..., None, None]
    decay = np.exp(-np.exp(a_log) * functions.softplus(a + dt_bias))[..., None, None]
    result = np.empty_like(v)
    for token in range(c.rows):
        state *= decay[token]
        error = v[token] - c.multiplier.matmul(k[token], state)
        _add_outer(c, k[token], rate[token] * error)
        result[token] = c.multiplier.matmul(q[token], state)
    return (result.reshape(c.rows, -1),)


def scan(op: ops.Scan, c: Context) -> Results:
    x, write, read, dt = c.inputs
    (a_log, dt_bias, skip), state = c.weights, c.cache
    x = _share(x, op.heads, op.heads)
    write, read = _share(write, op.groups, op.heads), _share(read, op.groups, op.heads)
    dt = functions.softplus(dt + dt_bias)[..., None, None]
    decay = np.exp(-np.exp(a_log)[:, None, None] * dt)
    result = x * skip[:, None, None]
    for token in range(c.rows):
        state *= decay[token]
        _add_outer(c, write[token], dt[token] * x[token])
        result[token] += c.multiplier.matmul(read[token], state)
    return (result.reshape(c.rows, -1),)
