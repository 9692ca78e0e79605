"""What each reference kernel must compute, in NumPy, from the formats' definitions."""

from collections.abc import Callable
from ctypes import c_uint64
from dataclasses import dataclass
from functools import partial

import numpy as np

Run = Callable[..., None]  # (grid, *arguments); arrays are updated in place

# (m, n, k): one row, whole tiles, and ragged edges with a k that four warps share unevenly.
SHAPES = ((1, 1, 128), (32, 64, 256), (37, 150, 640))

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# The 127 finite magnitudes, in the order of their codes.
E4M3 = np.array(
    [
        m / 8 * 2.0**-6 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7)
        for e in range(16)
        for m in range(8)
    ]
)[:127]


@dataclass(frozen=True)
class Case:
    kernel: str
    source: str
    instruction: str  # what the GPU must have
    error: Callable[[Run], float]  # the worst error, as a share of the tolerance


def to_bf16(values):
    """Truncates: any bf16 value will do as an input."""
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def nearest_code(values, table):
    """Round magnitudes to a table, a tie to the even code, saturating at its end."""
    middles = (table[1:] + table[:-1]) / 2
    down, up = (np.searchsorted(middles, values, side) for side in ("left", "right"))
    return np.where(down % 2 == 0, down, up).astype(np.uint8)


def pack_nibbles(codes):
    return (codes[:, 0::2] | codes[:, 1::2] << 4).astype(np.uint8)


def worst(found, expected, floor):
    """bf16 rounds by up to 2^-8 of a value; `floor` allows for the order of an FP32 sum."""
    share = np.abs(found - expected) / (np.abs(expected) * 2.0**-8 + floor)
    return float(np.nan_to_num(share, nan=np.inf).max())


def bf16_operands(rng, m, n, k):
    x, w = (to_bf16(rng.normal(size=(rows, k))) for rows in (m, n))
    return (x, w), (), from_bf16(x), from_bf16(w)


def _fp8_matrix(rng, rows, k):
    codes, signs = rng.integers(0, 0x48, (rows, k)), rng.integers(0, 2, (rows, k))
    return (codes | signs << 7).astype(np.uint8), E4M3[codes] * (1 - 2 * signs)


def fp8_operands(rng, m, n, k):
    stride = int(m != 32)  # one shape takes scales per tensor
    (x, x_values), (w, w_values) = _fp8_matrix(rng, m, k), _fp8_matrix(rng, n, k)
    x_scales, w_scales = (rng.uniform(0.5, 2, (rows, 1)).astype(np.float32) for rows in (m, n))
    x_used, w_used = (each if stride else each[0] for each in (x_scales, w_scales))
    return (x, x_scales, w, w_scales), (stride, stride), x_values * x_used, w_values * w_used


def fp8_block_operands(rng, m, n, k):
    (x, x_values), (w, w_values) = _fp8_matrix(rng, m, k), _fp8_matrix(rng, n, k)
    x_scales = rng.uniform(0.5, 2, (m, k // 128)).astype(np.float32)
    w_scales = rng.uniform(0.5, 2, (-(-n // 128), k // 128)).astype(np.float32)
    w_spread = w_scales.repeat(128, 0)[:n].repeat(128, 1)
    return (x, x_scales, w, w_scales), (), x_values * x_scales.repeat(128, 1), w_values * w_spread


def nvfp4_operands(rng, m, n, k):
    arrays, values = [], []
    for rows in (m, n):
        codes = rng.integers(0, 16, (rows, k))
        scales = rng.integers(0x28, 0x48, (rows, k // 16)).astype(np.uint8)
        arrays += [pack_nibbles(codes), scales]
        values.append(E2M1[codes & 7] * np.where(codes & 8, -1, 1) * E4M3[scales].repeat(16, 1))
    alpha = 0.375
    return arrays, (alpha,), values[0] * alpha, values[1]


def gemm(operands, run: Run, *, outputs_per_block: int = 64, sum_bits: int = 20) -> float:
    rng, errors = np.random.default_rng(0), []
    for m, n, k in SHAPES:
        arrays, extra, x, w = operands(rng, m, n, k)
        bias = to_bf16(rng.normal(size=n)) if m > 1 else None
        y = np.full((m, n), 0x7FC0, np.uint16)  # NaN, so that a missed output shows
        grid = (-(-m // 32), -(-n // outputs_per_block))
        run(grid, y, *arrays, c_uint64(0) if bias is None else bias, m, n, k, *extra)
        expected = x @ w.T + (0 if bias is None else from_bf16(bias))
        errors.append(worst(from_bf16(y), expected, np.abs(x) @ np.abs(w).T * 2.0**-sum_bits))
    return max(errors)


def quantise(run: Run) -> float:
    """Bit for bit, on ties, a zero group, subnormal and saturated scales, and padding."""
    m, k, padded_k, global_scale = 9, 208, 256, np.float32(2)
    values = np.random.default_rng(0).normal(size=(m, k)) * np.logspace(-3, 4, m)[:, None]
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]
    values[0, :32] = [*ties, *np.negative(ties), *[0] * 16]
    x = to_bf16(values)
    packed = np.full((m, padded_k // 2), 0xFF, np.uint8)
    scales = np.full((m, padded_k // 16), 0xFF, np.uint8)
    run((-(-scales.size // 128), 1), packed, scales, x, m, k, padded_k, float(global_scale))

    groups = np.pad(from_bf16(x), ((0, 0), (0, padded_k - k))).astype(np.float32).reshape(m, -1, 16)
    want_scales = nearest_code(np.abs(groups).max(2) / np.float32(6) * global_scale, E4M3)
    decoded = E4M3[want_scales].astype(np.float32)
    inverse = np.divide(global_scale, decoded, out=np.zeros_like(decoded), where=decoded > 0)
    scaled = (groups * inverse[..., None]).reshape(m, -1)
    want = pack_nibbles(nearest_code(np.abs(scaled), E2M1) | np.signbit(scaled) << 3)
    return 0.0 if (scales == want_scales).all() and (packed == want).all() else np.inf


def gated_delta(run: Run, *, gather: bool) -> float:
    rng, sequences, key_heads, heads = np.random.default_rng(0), 3, 2, 4
    q, k, v = (to_bf16(rng.normal(size=(sequences, n, 128))) for n in (key_heads, key_heads, heads))
    gates = (rng.uniform(0, 1, (sequences, heads, 2)) * [-1, 1]).astype(np.float32)
    states = rng.normal(size=(6, heads, 128, 128)).astype(np.float32)
    slots = np.array([5, 0, 3] if gather else [2, 3, 4], np.int32)
    want_states, out = states.astype(np.float64), np.zeros_like(v)
    run((sequences, heads), out, states, q, k, v, gates, key_heads, slots if gather else 2)

    def unit(bits):
        each = from_bf16(bits).repeat(heads // key_heads, 1)
        return each / np.sqrt((each**2).sum(2, keepdims=True) + 1e-6)

    state = want_states[slots] * np.exp(gates[..., 0, None, None])
    delta = (from_bf16(v) - np.einsum("shkv,shk->shv", state, unit(k))) * gates[..., 1:]
    want_states[slots] = state + unit(k)[..., None] * delta[:, :, None]
    want = np.einsum("shkv,shk->shv", want_states[slots], unit(q)) / np.sqrt(128)
    return max(worst(from_bf16(out), want, 1e-5), float(np.abs(states - want_states).max() / 1e-4))


_BF16 = partial(gemm, bf16_operands)
# Ada's FP8 MMA keeps about 13 bits of a sum.
_FP8, _FP8_BLOCK = (partial(gemm, each, sum_bits=11) for each in (fp8_operands, fp8_block_operands))
_NVFP4 = partial(gemm, nvfp4_operands)
_ENGINE = "engines/reference/"


def _split(check):
    return partial(check, outputs_per_block=16)


CASES = (
    Case("bf16_gemm", _ENGINE + "bf16_gemm.cu", "mma_sync_bf16", _BF16),
    Case("fp8_gemm", _ENGINE + "fp8_gemm.cu", "mma_sync_e4m3", _FP8),
    Case("fp8_block_gemm", _ENGINE + "fp8_gemm.cu", "mma_sync_e4m3", _FP8_BLOCK),
    Case("nvfp4_quantise_rows", _ENGINE + "nvfp4_gemm.cu", "mma_sync_nvf4", quantise),
    Case("nvfp4_mma_gemm", _ENGINE + "nvfp4_gemm.cu", "mma_sync_nvf4", _NVFP4),
    Case("nvfp4_quantise_rows_by_comparison", _ENGINE + "nvfp4_emulation.cu", "wgmma", quantise),
    Case("nvfp4_via_fp8_gemm", _ENGINE + "nvfp4_emulation.cu", "wgmma", _NVFP4),
    Case("gated_delta_step", _ENGINE + "gated_delta.cu", "", partial(gated_delta, gather=False)),
    Case(
        "gated_delta_step_gather", _ENGINE + "gated_delta.cu", "", partial(gated_delta, gather=True)
    ),
    Case(
        "bf16_gemm_split_k", "gb10/qwen3.5-35b-a3b/narrow_bf16.cu", "mma_sync_bf16", _split(_BF16)
    ),
    Case(
        "fp8_block_gemm_split_k",
        "gb10/qwen3.6-35b-a3b/narrow_fp8.cu",
        "mma_sync_e4m3",
        _split(_FP8_BLOCK),
    ),
    Case(
        "nvfp4_mma_gemm_split_k", "gb10/qwen3.8-27b/down_nvfp4.cu", "mma_sync_nvf4", _split(_NVFP4)
    ),
)
