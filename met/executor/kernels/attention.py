"""Causal attention over a cache that holds a row for each token."""

from math import sqrt

import numpy as np

from met.circuit import ops
from met.circuit.step import Batch
from met.executor.kernels import functions
from met.executor.kernels.context import Context, Results
from met.executor.kernels.rope import yarn_magnitude
from met.executor.quantise import Array, dequantise
from met.formats import parse_format

_QUERY_TILE = 64  # bounds the scores held at once, and skips most masked pairs


def _remember(c: Context, kv_format: str, *columns: Array) -> Array:
    """Append this step's rows to the cache, and return every row so far."""
    rows, stop = np.concatenate(columns, axis=1), c.call.position + c.rows
    if parse_format(kv_format).quantised:
        # A scale of one, which is vLLM's for a cache that nobody has calibrated.
        rows = dequantise(c.quantise(rows, kv_format, 1.0, c.positions))
    c.cache[c.call.position : stop] = rows
    return c.cache[:stop]


def _by_head(x: Array, heads: int) -> Array:
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


def _by_token(x: Array) -> Array:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


def _causal(
    c: Context,
    q: Array,
    k: Array,
    v: Array,
    *,
    window: int = 0,
    softcap: float = 0.0,
    sinks: Array | None = None,
) -> Array:
    """Each operand is (heads, tokens, width); `q` is scaled, and may have more heads."""
    heads, kv_heads = len(q), len(k)
    result = np.empty((heads, c.rows, v.shape[2]), np.float32)
    for start in range(0, c.rows, _QUERY_TILE):
        tile = slice(start, start + _QUERY_TILE)
        at = c.positions[tile]
        seen = slice(max(at[0] - window + 1, 0) if window else 0, at[-1] + 1)
        age = at[:, None] - np.arange(seen.start, seen.stop)
        visible = (age >= 0) & (age < (window or seen.stop))
        scores = q[:, tile].reshape(kv_heads, -1, q.shape[2]) @ k[:, seen].swapaxes(1, 2)
        scores = functions.softcap(scores, softcap).reshape(heads, *visible.shape)
        np.copyto(scores, -np.inf, where=~visible)
        if sinks is None:
            shares = functions.softmax(scores)
        else:
            column = np.broadcast_to(sinks[:, None, None], (heads, len(at), 1))
            shares = functions.softmax(np.concatenate((scores, column), axis=2))[..., :-1]
        mixed = shares.reshape(kv_heads, -1, visible.shape[1]) @ v[:, seen]
        result[:, tile] = mixed.reshape(heads, len(at), -1)
        # A GPU kernel skips the masked pairs, so they do not count.
        c.multiplier.flops += 2 * heads * int(visible.sum()) * (k.shape[2] + v.shape[2])
    return result


def attend(op: ops.Attend, c: Context) -> Results:
    q, k, v = c.inputs
    keys, values = np.hsplit(_remember(c, op.kv_format, k, v), [k.shape[1]])
    mixed = _causal(
        c,
        _by_head(q * (op.scale or 1 / sqrt(op.head_dim)), op.heads),
        _by_head(keys, op.kv_heads),
        _by_head(values, op.kv_heads),
        window=op.window,
        softcap=op.softcap,
        sinks=c.weights[0] if c.weights else None,
    )
    return (_by_token(mixed),)


def attend_latent(op: ops.AttendLatent, c: Context) -> Results:
    matmul, cached = c.multiplier.matmul, _remember(c, op.kv_format, *c.inputs[1:])
    scale = 1 / sqrt(op.nope_dim + op.rope_dim)
    if op.rope and op.rope.kind != "default":
        scale *= yarn_magnitude(op.rope, op.rope.mscale_all_dim) ** 2
    q = _by_head(c.inputs[0] * scale, op.heads)
    expand = dequantise(c.weights[0]).reshape(op.heads, -1, op.kv_rank)
    to_key, to_value = np.split(expand, [op.nope_dim], axis=1)
    latents, rotated = np.hsplit(cached, [op.kv_rank])
    if op.absorbs(Batch(1, c.rows, len(cached))):
        q = np.concatenate((matmul(q[..., : op.nope_dim], to_key), q[..., op.nope_dim :]), axis=2)
        mixed = matmul(_causal(c, q, cached[None], latents[None]), to_value.swapaxes(1, 2))
    else:
        shared = np.broadcast_to(rotated, (op.heads, *rotated.shape))
        k = np.concatenate((matmul(latents, to_key.swapaxes(1, 2)), shared), axis=2)
        mixed = _causal(c, q, k, matmul(latents, to_value.swapaxes(1, 2)))
    return (_by_token(mixed),)
