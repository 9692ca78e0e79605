"""Causal attention over a cache that holds a row for each token."""

from math import sqrt

import numpy as np

from met.circuit import ops
from met.circuit.step import Batch
from met.executor.kernels import basic
from met.executor.kernels.context import OpContext, Results
from met.executor.kernels.rope import yarn_magnitude
from met.executor.quantise import Array, dequantise
from met.formats import parse_format

_QUERY_TILE = 64  # tokens; tiling bounds memory, and skips most masked pairs


def _append_to_cache(ctx: OpContext, kv_format: str, *columns: Array) -> Array:
    """Append this step's rows to the cache, and return every row so far."""
    rows, stop = np.concatenate(columns, axis=1), ctx.call.position + ctx.rows
    if parse_format(kv_format).quantised:
        # vLLM uses a scale of one for a cache that has not been calibrated.
        rows = dequantise(ctx.quantise(rows, kv_format, 1.0, ctx.positions))
    ctx.cache[ctx.call.position : stop] = rows
    return ctx.cache[:stop]


def _by_head(x: Array, heads: int) -> Array:
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


def _by_token(x: Array) -> Array:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


def _causal(
    ctx: OpContext,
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
    result = np.empty((heads, ctx.rows, v.shape[2]), np.float32)
    for start in range(0, ctx.rows, _QUERY_TILE):
        tile = slice(start, start + _QUERY_TILE)
        at = ctx.positions[tile]
        seen = slice(max(at[0] - window + 1, 0) if window else 0, at[-1] + 1)
        age = at[:, None] - np.arange(seen.start, seen.stop)
        visible = (age >= 0) & (age < (window or seen.stop))
        scores = q[:, tile].reshape(kv_heads, -1, q.shape[2]) @ k[:, seen].swapaxes(1, 2)
        scores = basic.softcap(scores, softcap).reshape(heads, *visible.shape)
        np.copyto(scores, -np.inf, where=~visible)
        if sinks is None:
            shares = basic.softmax(scores)
        else:
            column = np.broadcast_to(sinks[:, None, None], (heads, len(at), 1))
            shares = basic.softmax(np.concatenate((scores, column), axis=2))[..., :-1]
        mixed = shares.reshape(kv_heads, -1, visible.shape[1]) @ v[:, seen]
        result[:, tile] = mixed.reshape(heads, len(at), -1)
        # A GPU kernel skips the masked pairs, so they do not count.
        ctx.multiplier.flops += 2 * heads * int(visible.sum()) * (k.shape[2] + v.shape[2])
    return result


def attend(op: ops.Attend, ctx: OpContext) -> Results:
    q, k, v = ctx.inputs
    keys, values = np.hsplit(_append_to_cache(ctx, op.kv_format, k, v), [k.shape[1]])
    mixed = _causal(
        ctx,
        _by_head(q * (op.scale or 1 / sqrt(op.head_dim)), op.heads),
        _by_head(keys, op.kv_heads),
        _by_head(values, op.kv_heads),
        window=op.window,
        softcap=op.softcap,
        sinks=ctx.weights[0] if ctx.weights else None,
    )
    return (_by_token(mixed),)


def attend_latent(op: ops.AttendLatent, ctx: OpContext) -> Results:
    matmul, cached = ctx.multiplier.matmul, _append_to_cache(ctx, op.kv_format, *ctx.inputs[1:])
    scale = 1 / sqrt(op.nope_dim + op.rope_dim)
    if op.rope and op.rope.kind != "default":
        scale *= yarn_magnitude(op.rope, op.rope.mscale_all_dim) ** 2
    q = _by_head(ctx.inputs[0] * scale, op.heads)
    expand = dequantise(ctx.weights[0]).reshape(op.heads, -1, op.kv_rank)
    to_key, to_value = np.split(expand, [op.nope_dim], axis=1)
    latents, rotated = np.hsplit(cached, [op.kv_rank])
    if op.absorbs(Batch(1, ctx.rows, len(cached))):
        q = np.concatenate((matmul(q[..., : op.nope_dim], to_key), q[..., op.nope_dim :]), axis=2)
        mixed = matmul(_causal(ctx, q, cached[None], latents[None]), to_value.swapaxes(1, 2))
    else:
        shared = np.broadcast_to(rotated, (op.heads, *rotated.shape))
        k = np.concatenate((matmul(latents, to_key.swapaxes(1, 2)), shared), axis=2)
        mixed = _causal(ctx, q, k, matmul(latents, to_value.swapaxes(1, 2)))
    return (_by_token(mixed),)
