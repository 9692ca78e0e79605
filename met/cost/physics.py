"""What each kind of kernel must do: its terms in nanoseconds, and the axes its curves follow.

Each function takes a call whose sizes are numbers or, in a batch, float arrays. It uses only
arithmetic that IEEE 754 fixes to the last bit, so both give the same result everywhere. The bare
factors in a term are assumed, and each series' fitted weight for that term corrects them.
"""

from typing import Any

from msgspec import Struct

from met.cost.kernel_call import KernelCall
from met.cost.table_formats import FORMATS
from met.hardware.device import Device
from met.hardware.topology import LATENCY_NS

TermsAndAxes = tuple[tuple[Any, ...], tuple[Any, ...]]

# These are all assumed.
LAUNCH_NS = 2000.0
NETWORK_NS = LATENCY_NS["network"]  # A collective that leaves its node takes this much longer.
_TILE = 128  # A tile of a product has this many elements on each side.
_ASSUMED_L2_MB = 50.0
# Kernels that unpack weights mostly issue mma.sync, which reaches only part of a newer GPU's peak.
_UNPACKED_SHARE = {"wgmma": 0.65, "tcgen05": 0.3}
_GENERIC_DRAM_SHARE, _GENERIC_FLOPS_SHARE = 0.7, 0.5

# These widths are read from DeepSeek-V3's config, whose attention the `mla` table times.
_HIDDEN, _QUERY_RANK, _LATENT, _ROPE, _HEAD = 7168, 1536, 512, 64, 128


class Rates(Struct, frozen=True):
    """A device's ceilings, for each nanosecond."""

    dram_bytes: float
    flops: dict[str, float]  # The keys are the tables' formats.
    sms: int
    l2_bytes: float
    unpacked_share: float
    device: Device


def rates_of(device: Device) -> Rates:
    # Every timed device was fitted on its datasheet, so a borrower must use its datasheet too.
    peaks = {str(name): tflops * 1000.0 for name, tflops in device.peak_tflops.items()}
    wide = peaks.get("bf16") or peaks["fp16"]
    peaks.setdefault("fp32", wide / 2)
    return Rates(
        float(device.dram_gb_per_s),
        {name: peaks.get(each.peak, wide) for name, each in FORMATS.items()},
        device.sms,
        (device.l2_mb or _ASSUMED_L2_MB) * 1e6,
        _UNPACKED_SHARE.get(device.mma_family, 0.9),
        device,
    )


def least(first: Any, second: Any) -> Any:
    return first * (first < second) + second * (first >= second)


def most(first: Any, second: Any) -> Any:
    return first * (first > second) + second * (first <= second)


def _ceil(amount: Any, unit: float) -> Any:
    return -(-amount // unit)


def _within(tokens: Any, window: Any) -> Any:
    return least(tokens, window + tokens * (window == 0))


def attended_pairs(tokens: Any, window: Any) -> Any:
    """Query and key pairs in causal attention over one whole sequence."""
    span = _within(tokens, window)
    return 1.0 * span * tokens - 0.5 * span * (span - 1)


def gemm(call: KernelCall, rates: Rates) -> TermsAndAxes:
    m, n, k, kind = 1.0 * call.m, 1.0 * call.n, 1.0 * call.k, FORMATS[call.format]
    flops = rates.flops[call.format] * (rates.unpacked_share if kind.unpacked else 1.0)
    weight_bytes = n * k * kind.weight_bytes
    tiles = _ceil(m, _TILE) * _ceil(n, _TILE)
    weights = weight_bytes / rates.dram_bytes
    inputs, outputs = 2.0 * m * k / rates.dram_bytes, 2.0 * m * n / rates.dram_bytes
    padded_m = least(_ceil(m, 64) * 64, _ceil(m, 8) * 16)
    compute = 2.0 * padded_m * n * k / flops
    # A part-filled last wave of tiles takes as long as a full one.
    waves = _ceil(tiles, 2.0 * rates.sms) * rates.sms * _TILE * _TILE * k / flops
    intensity = compute / (weights + inputs + outputs)
    rows = _ceil(m, 8) * 8 - 4 * (m < 2)  # Kernels take rows in eights, and treat one row apart.
    return (
        (LAUNCH_NS, weights, inputs, outputs, compute, 0.25 * waves),
        (rows, n, k, tiles / rates.sms, weight_bytes / rates.l2_bytes, intensity),
    )


def attention_prefill(call: KernelCall, rates: Rates) -> TermsAndAxes:
    tokens, width = 1.0 * call.query_tokens, 1.0 * call.head_dim
    flops, streams = rates.flops[call.format], 1.0 * call.batch * call.heads
    span = _within(tokens, call.window)
    blocks = streams * _ceil(tokens, _TILE)
    queries = 4.0 * streams * tokens * width / rates.dram_bytes
    cache = 8.0 * call.batch * call.kv_heads * tokens * width / rates.dram_bytes
    compute = 4.0 * streams * attended_pairs(tokens, call.window) * width / flops
    # Each block of queries computes a whole diagonal tile, and the longest block runs alone.
    diagonal = 2.0 * blocks * _TILE * _TILE * width / flops
    longest = 4.0 * _TILE * span * width * rates.sms / flops
    group = 1.0 * call.heads / call.kv_heads
    windowed = _within(16384.0, call.window)
    return (
        (3 * LAUNCH_NS, queries, cache, compute, diagonal, 0.5 * longest),
        (tokens, call.batch, call.heads, group, width, windowed, blocks / rates.sms),
    )


def attention_decode(call: KernelCall, rates: Rates) -> TermsAndAxes:
    span, width = _within(1.0 * call.kv_tokens, call.window), 1.0 * call.head_dim
    streams, group = 1.0 * call.batch * call.kv_heads, 1.0 * call.heads / call.kv_heads
    stream_bytes = 2.0 * span * width * FORMATS[call.kv_format].weight_bytes
    cache = streams * stream_bytes / rates.dram_bytes
    compute = 4.0 * streams * most(group, 16.0) * span * width / rates.flops["bf16"]
    blocks = streams * width * 128.0 / (rates.sms * 16.0)
    longest = least(span, 1024.0) * width / 64.0
    footprint = streams * stream_bytes / rates.l2_bytes
    windowed = _within(16384.0, call.window)
    return (
        (3 * LAUNCH_NS, cache, compute, blocks, longest),
        (span, call.batch, streams / rates.sms, group, width, windowed, footprint),
    )


def mla(call: KernelCall, rates: Rates) -> TermsAndAxes:
    heads, batch = 1.0 * call.heads, 1.0 * call.batch
    tokens, flops = batch * call.query_tokens, rates.flops[call.format]
    span = most(1.0 * call.kv_tokens, call.query_tokens)
    if call.phase == "decode":
        token_bytes = (_LATENT + _ROPE) * FORMATS[call.kv_format].weight_bytes
        cache = batch * span * token_bytes / rates.dram_bytes
        compute = 2.0 * tokens * most(heads, 16.0) * span * (2 * _LATENT + _ROPE) / flops
        longest = 2.0 * least(span, 1024.0)
        blocks = batch
    else:
        cache = 2.0 * tokens * (_LATENT + _ROPE) * 2 / rates.dram_bytes
        compute = 2.0 * batch * heads * attended_pairs(span, 0) * (2 * _HEAD + _ROPE) / flops
        longest = _TILE * span * (2 * _HEAD + _ROPE) * rates.sms / flops
        blocks = batch * heads * _ceil(span, _TILE)
    activations = 4.0 * tokens * heads * (2 * _HEAD + _ROPE) / rates.dram_bytes
    weights = projections = 0.0 * heads
    if call.scope == "module":
        stored = "bf16" if call.weight_format == "none" else call.weight_format
        per_head = _QUERY_RANK * (_HEAD + _ROPE) + _LATENT * 2 * _HEAD + _HEAD * _HIDDEN
        elements = _HIDDEN * (_QUERY_RANK + _LATENT + _ROPE) + heads * per_head
        weights = elements * FORMATS[stored].weight_bytes / rates.dram_bytes
        projections = 2.0 * tokens * elements / rates.flops[stored]
    return (
        (5 * LAUNCH_NS, cache, compute, longest, activations, weights, projections),
        (span, batch, heads, tokens, blocks / rates.sms, batch * span),
    )


def moe(call: KernelCall, rates: Rates) -> TermsAndAxes:
    tokens, hidden = 1.0 * call.tokens, 1.0 * call.hidden
    width, local = 1.0 * call.intermediate / call.moe_tp, 1.0 * call.experts / call.moe_ep
    load = tokens * call.topk / call.experts  # An expert gets this many tokens on average.
    routed = most(load * local, 1.0)
    if call.routing == "balanced":
        touched = least(routed, most(local, 1.0))
    else:
        touched = most(local * load / (1.0 + load), 1.0)
    matrices, flops = 3.0 if call.gated else 2.0, rates.flops[call.format]
    elements = matrices * hidden * width
    expert_bytes = elements * FORMATS[call.format].weight_bytes
    weights = touched * expert_bytes / rates.dram_bytes
    compute = 2.0 * routed * elements / flops
    padding = 2.0 * touched * 16.0 * elements / flops
    activations = 4.0 * routed * (hidden + width) / rates.dram_bytes
    # Routing and the final sum pass over every token, wherever its experts live.
    scatter = 2.0 * tokens * call.topk * hidden / rates.dram_bytes
    longest = (hidden + width) * 0.5
    return (
        (8 * LAUNCH_NS, weights, compute + padding, activations, scatter, longest),
        (tokens, load, width, call.moe_ep, local, hidden, weights, call.topk),
    )


def linear_attention(call: KernelCall, rates: Rates) -> TermsAndAxes:
    batch, length = 1.0 * call.batch, 1.0 * call.query_tokens
    channels = 2.0 * call.k_heads * call.k_dim + 1.0 * call.v_heads * call.v_dim
    streams = batch * call.v_heads
    if call.stage == "conv":
        state_bytes, compute, longest = 4.0 * batch * channels * call.conv_width, 0.0, 0.0
    else:
        state_bytes = 8.0 * streams * call.k_dim * call.v_dim
        padded = length if call.phase == "decode" else _ceil(length, 64) * 64
        compute = 16.0 * streams * padded * call.k_dim * call.v_dim / rates.flops["bf16"]
        longest = 10.0 * length  # The chunks of one sequence run in turn.
    activation_bytes = 4.0 * batch * length * channels
    footprint = (state_bytes + activation_bytes) / rates.l2_bytes
    state, activations = state_bytes / rates.dram_bytes, activation_bytes / rates.dram_bytes
    return (
        (LAUNCH_NS, state, activations, compute, longest),
        (length, batch, call.v_heads, streams / rates.sms, footprint),
    )


def collective(call: KernelCall, rates: Rates) -> TermsAndAxes:
    passes = 2.0 if call.collective == "all_reduce" else 1.0
    wire_bytes = passes * call.message_bytes * (call.gpus - 1) / call.gpus
    link = call.link_gb_per_s or rates.device.peer_gb_per_s(call.gpus)
    return (4 * LAUNCH_NS, wire_bytes / link), (call.message_bytes,)


def generic_ns(call: KernelCall, rates: Rates) -> Any:
    """An op that no table times: its launches, and its roofline at a usual share of the peaks."""
    memory = call.moved_bytes / (_GENERIC_DRAM_SHARE * rates.dram_bytes)
    compute = call.flops / (_GENERIC_FLOPS_SHARE * rates.flops[call.format])
    return call.launches * LAUNCH_NS + most(memory, compute)
