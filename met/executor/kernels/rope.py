"""Rotary position embeddings, and the ways of stretching them to longer contexts."""

from functools import lru_cache
from math import ceil, floor, log, pi, sqrt

import numpy as np

from met.checkpoint.parts import Rope
from met.circuit import ops
from met.executor.kernels.context import OpContext, Results
from met.executor.quantise import Array

KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
Stretched = tuple[Array, float]  # radians per token for each pair, and the output's scale


def _frequencies(dim: int, theta: float) -> Array:
    return theta ** (-np.arange(0, dim, 2) / dim)


def _blend(rope: Rope, slowed_share: Array) -> Array:
    share = np.clip(slowed_share, 0, 1)
    blended: Array = _frequencies(rope.dim, rope.theta) * (1 - share + share / rope.factor)
    return blended


def yarn_magnitude(rope: Rope, weight: float) -> float:
    return 1 + 0.1 * weight * log(max(rope.factor, 1))


def _yarn(rope: Rope) -> Stretched:
    def pair_that_makes(turns: float) -> float:
        return rope.dim * log(rope.original_tokens / (2 * pi * turns)) / (2 * log(rope.theta))

    low, high = pair_that_makes(rope.beta_fast or 32), pair_that_makes(rope.beta_slow or 1)
    if rope.truncate:
        low, high = floor(low), ceil(high)
    low, high = max(low, 0), min(high, rope.dim - 1)
    ramp = (np.arange(rope.dim // 2) - low) / (high - low or 0.001)
    own, shared = (rope.mscale, rope.mscale_all_dim)
    if not (own and shared):
        own, shared = 1.0, 0.0
    magnitude = yarn_magnitude(rope, own) / yarn_magnitude(rope, shared)
    return _blend(rope, ramp), rope.attention_factor or magnitude


def _stretched(rope: Rope, tokens: int) -> Stretched:
    frequencies = _frequencies(rope.dim, rope.theta)
    match rope.kind:
        case "linear":
            return frequencies / rope.factor, 1.0
        case "dynamic":
            growth = rope.factor * max(tokens / rope.original_tokens - 1, 0) + 1
            return _frequencies(rope.dim, rope.theta * growth ** (rope.dim / (rope.dim - 2))), 1.0
        case "llama3":
            turns = rope.original_tokens * frequencies / (2 * pi)
            band = rope.high_freq_factor - rope.low_freq_factor
            return _blend(rope, (rope.high_freq_factor - turns) / band), 1.0
        case "yarn":
            return _yarn(rope)
        case "longrope":
            factors = rope.long_factors if tokens > rope.original_tokens else rope.short_factors
            magnitude = sqrt(1 + log(max(rope.factor, 1)) / log(rope.original_tokens))
            return frequencies / factors, rope.attention_factor or magnitude
    return frequencies, 1.0


def refusal(op: ops.Rotate) -> str:
    rope = op.rope
    if rope.kind not in KINDS:
        return f"RoPE of kind {rope.kind!r}"
    if rope.dim % 2 or not 2 < rope.dim <= min(op.head_dims):
        return f"RoPE on {rope.dim} elements of a head of {min(op.head_dims)}"
    if rope.theta <= 1 or not rope.factor:
        return f"RoPE with theta {rope.theta:g} and factor {rope.factor:g}"
    if rope.kind not in ("default", "linear") and rope.original_tokens < 2:
        return f"{rope.kind} RoPE without original_max_position_embeddings"
    counts = {len(rope.short_factors), len(rope.long_factors)}
    if rope.kind == "longrope" and counts != {rope.dim // 2}:
        return f"longrope RoPE without {rope.dim // 2} short and long factors"
    return ""


@lru_cache(maxsize=4)  # every layer of a step asks for the same one or two
def _cos_sin(rope: Rope, start: int, stop: int) -> tuple[Array, Array]:
    frequencies, magnitude = _stretched(rope, stop)
    angles = np.arange(start, stop)[:, None, None] * frequencies
    cos, sin = magnitude * np.cos(angles), magnitude * np.sin(angles)
    return cos.astype(np.float32), sin.astype(np.float32)


def rotate(op: ops.Rotate, ctx: OpContext) -> Results:
    dim = op.rope.dim
    cos, sin = _cos_sin(op.rope, ctx.call.position, ctx.call.position + ctx.rows)
    halves = (slice(dim // 2), slice(dim // 2, dim))
    first, second = (slice(0, dim, 2), slice(1, dim, 2)) if op.rope.interleaved else halves
    results = []
    for x, head_dim in zip(ctx.inputs, op.head_dims, strict=True):
        heads = x.reshape(ctx.rows, -1, head_dim).copy()
        turning = heads[..., -dim:] if op.trailing else heads
        a, b = turning[..., first], turning[..., second]
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos
        results.append(heads.reshape(ctx.rows, -1))
    return tuple(results)
