"""Blocks that keep a state of fixed size. Each returns this GPU's partial sum."""

from met.checkpoint.parts import GatedDelta, Kda, Mamba2
from met.circuit import ops
from met.circuit.builder import Builder
from met.circuit.graph import Edge
from met.circuit.layout import LayoutRefused


def _convolve(b: Builder, name: str, x: Edge, taps: int, *, bias: bool = False) -> Edge:
    weights = [b.weight(f"{name}.weight", x.width, 1, taps)]
    if bias:
        weights.append(b.weight(f"{name}.bias", x.width))
    return b.apply(name, ops.Conv(x.width, taps, b.element_bytes()), x, weights=weights)


def gated_delta(b: Builder, part: GatedDelta, x: Edge) -> Edge:
    name = part.name
    k_heads = b.share(part.k_heads, "linear-attention key heads")
    v_heads = b.share(part.v_heads, "linear-attention value heads")
    keys, values = k_heads * part.k_dim, v_heads * part.v_dim
    wide, narrow = f"{name}.in_proj_qkvz", f"{name}.in_proj_ba"
    if part.interleaved:
        packed = b.linear(wide, x, 2 * keys + 2 * values)
        q, k, v, z = b.split(packed, keys, keys, values, values, groups=k_heads)
        qkv = b.join(q, k, v)
        gates = b.linear(narrow, x, 2 * v_heads, role="gates")
        beta, decay = b.split(gates, v_heads, v_heads, groups=k_heads)
    else:
        qkv, z = b.project(wide, x, {"in_proj_qkv": 2 * keys + values, "in_proj_z": values})
        widths = {"in_proj_b": v_heads, "in_proj_a": v_heads}
        beta, decay = b.project(narrow, x, widths, role="gates")
    q, k, v = b.split(_convolve(b, f"{name}.conv1d", qkv, part.taps), keys, keys, values)
    op = ops.DeltaRule(k_heads, v_heads, part.k_dim, part.v_dim, b.element_bytes(part.state_format))
    rates = (b.weight(f"{name}.A_log", v_heads), b.weight(f"{name}.dt_bias", v_heads))
    y = b.apply(f"{name}.core", op, q, k, v, beta, decay, width=values, weights=rates)
    norm = ops.GatedNorm(b.model.epsilon, part.v_dim, gate_first=False)
    y = b.apply(f"{name}.norm", norm, y, z, weights=[b.whole(f"{name}.norm.weight", part.v_dim)])
    return b.output(f"{name}.out_proj", y)


def kda(b: Builder, part: Kda, x: Edge) -> Edge:
    name, dim, heads = part.name, part.head_dim, b.share(part.heads, "linear-attention heads")
    width = heads * dim

    def low_rank(letter: str) -> Edge:
        narrow = b.linear(f"{name}.{letter}_a_proj", x, dim, whole=True, role="gates")
        return b.linear(f"{name}.{letter}_b_proj", narrow, width, role="gates")

    projected = b.project(f"{name}.qkv_proj", x, {f"{letter}_proj": width for letter in "qkv"})
    qkv = [
        _convolve(b, f"{name}.{letter}_conv1d", edge, part.taps)
        for letter, edge in zip("qkv", projected, strict=True)
    ]
    beta, decay = b.linear(f"{name}.b_proj", x, heads, role="gates"), low_rank("f")
    op = ops.DeltaRule(heads, heads, dim, dim, b.element_bytes("fp32"), decay_per_channel=True)
    rates = (b.weight(f"{name}.A_log", heads), b.weight(f"{name}.dt_bias", width))
    y = b.apply(f"{name}.core", op, *qkv, beta, decay, width=width, weights=rates)
    gate = b.linear(f"{name}.g_proj", x, width) if part.full_rank_gate else low_rank("g")
    norm = ops.GatedNorm(b.model.epsilon, dim, gate_first=False, activation="sigmoid")
    y = b.apply(f"{name}.o_norm", norm, y, gate, weights=[b.whole(f"{name}.o_norm.weight", dim)])
    return b.output(f"{name}.o_proj", y)


def mamba2(b: Builder, part: Mamba2, x: Edge) -> Edge:
    name, heads = part.name, b.share(part.heads, "Mamba heads")
    if part.groups > 1 and part.groups % b.layout.tp:
        raise LayoutRefused(f"{part.groups} Mamba groups do not split over {b.layout.tp} GPUs")
    groups = max(part.groups // b.layout.tp, 1)
    inner, state = heads * part.head_dim, groups * part.state_dim
    packed = b.linear(f"{name}.in_proj", x, 2 * inner + 2 * state + heads, bias=part.bias)
    gate, mixed, dt = b.split(packed, inner, inner + 2 * state, heads)
    mixed = _convolve(b, f"{name}.conv1d", mixed, part.taps, bias=part.conv_bias)
    op = ops.Scan(heads, part.head_dim, groups, part.state_dim, b.element_bytes(part.state_format))
    rates = tuple(b.weight(f"{name}.{tensor}", heads) for tensor in ("A_log", "dt_bias", "D"))
    y = b.apply(f"{name}.core", op, *b.split(mixed, inner, state, state), dt, weights=rates)
    norm = ops.GatedNorm(b.model.epsilon, inner // groups, gate_first=True)
    y = b.apply(f"{name}.norm", norm, y, gate, weights=[b.weight(f"{name}.norm.weight", inner)])
    return b.output(f"{name}.out_proj", y, bias=part.bias)
