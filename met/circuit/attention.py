"""Attention blocks. Each returns this GPU's partial sum of the layer's output."""

from met.checkpoint.parts import Attention, CompressedAttention, Indexer, LatentAttention
from met.circuit import ops
from met.circuit.builder import Builder
from met.circuit.graph import Edge
from met.formats import ceil_div

_FP8_TILE_ELEMENTS = 128  # read from vLLM: a sparse cache keeps one FP32 scale for each tile


def attention(b: Builder, part: Attention, x: Edge) -> Edge:
    name, dim, v_dim = part.name, part.head_dim, part.v_head_dim or part.head_dim
    heads = b.share(part.heads, "attention heads")
    kv_heads, kv_copies = b.share_or_copy(part.kv_heads, "KV heads")
    widths = {"q_proj": heads * dim * (2 if part.output_gate else 1)}
    if not part.shares_kv:
        widths["k_proj"] = kv_heads * dim
    if not (part.shares_kv or part.key_is_value):
        widths["v_proj"] = kv_heads * v_dim
    site = f"{name}.qkv_proj"
    if part.fused:
        packed = b.linear(site, x, sum(widths.values()), bias=part.qkv_bias)
        q, *kv = b.split(packed, *widths.values())
    else:
        copies = {"k_proj": kv_copies, "v_proj": kv_copies}
        q, *kv = b.project(site, x, widths, copies=copies, bias=part.qkv_bias)
    if part.output_gate:
        q, gate = b.split(q, heads * dim, heads * dim, groups=heads)
    rotated, values = [q, *kv[:1]], kv[-1:]
    if part.qk_norm:
        rotated = [
            b.norm(f"{name}.{letter}_norm", edge, dim)
            if part.qk_norm == "head"
            else b.norm(f"{name}.{letter}_norm", edge, copies=ranks)
            for letter, edge, ranks in zip("qk", rotated, (1, kv_copies), strict=False)
        ]
    if part.value_scale != 1:
        values = [b.apply(f"{name}.value_scale", ops.Scale(part.value_scale), *values)]
    inputs = (*b.rotate(name, part.rope, dict.fromkeys(rotated, dim)), *values)
    if part.indexer:
        inputs += (_block_indexer(b, name, part.indexer, x),)
    op = ops.Attend(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        v_head_dim=v_dim,
        scale=part.scale,
        kv_format=b.kv_format,
        token_bytes=kv_heads * (b.cached_bytes(dim) + b.cached_bytes(v_dim)),
        softcap=part.softcap,
        window=part.window,
        chunk=part.chunk,
        topk=part.topk,
        shares_kv=part.shares_kv,
    )
    sinks = (b.weight(f"{name}.{part.sinks_tensor}", heads),) if part.sinks else ()
    local = ".window" if part.window else ".chunk" if part.chunk else ""
    y = b.apply(f"{name}.attn{local}", op, *inputs, width=heads * v_dim, weights=sinks)
    if part.output_gate:
        y = b.apply(f"{name}.gate", ops.Gate(), y, gate)
    return b.output(f"{name}.o_proj", y, bias=part.out_bias)


def _block_indexer(b: Builder, name: str, indexer: Indexer, x: Edge) -> Edge:
    dim = indexer.head_dim
    heads, copies = b.share_or_copy(indexer.heads, "index heads")
    q, k = b.project(
        f"{name}.index_qk_proj",
        x,
        {"index_q_proj": heads * dim, "index_k_proj": dim},
        copies={"index_q_proj": copies, "index_k_proj": b.layout.tp},
    )
    q, k = b.norm(f"{name}.index_q_norm", q, dim), b.norm(f"{name}.index_k_norm", k)
    op = ops.Index(heads, dim, b.model.dtype, dim * b.element_bytes())
    return b.apply(f"{name}.indexer", op, q, k, width=1)


def latent_attention(b: Builder, part: LatentAttention, x: Edge) -> Edge:
    name, heads = part.name, b.share(part.heads, "attention heads")
    query_dim, cached = part.nope_dim + part.rope_dim, part.kv_rank + part.rope_dim
    if part.q_rank:
        widths = {"q_a_proj": part.q_rank, "kv_a_proj_with_mqa": cached}
        low_q, packed = b.project(f"{name}.fused_qkv_a_proj", x, widths, copies=b.layout.tp)
        low_q = b.norm(f"{name}.q_a_layernorm", low_q)
        q = b.linear(f"{name}.q_b_proj", low_q, heads * query_dim)
    else:
        low_q, q = x, b.linear(f"{name}.q_proj", x, heads * query_dim)
        packed = b.linear(f"{name}.kv_a_proj_with_mqa", x, cached, whole=True)
    latent, key = b.split(packed, part.kv_rank, part.rope_dim)
    latent = b.norm(f"{name}.kv_a_layernorm", latent)
    q, key = b.rotate(name, part.rope, {q: query_dim, key: part.rope_dim}, trailing=True)
    picks = (_latent_indexer(b, f"{name}.indexer", part.indexer, x, low_q),) if part.indexer else ()
    token_bytes = b.cached_bytes(cached)
    if part.topk and b.kv_format == "fp8":
        # Sparse kernels keep an FP8 latent with its scales, and the rotated key in 16 bits.
        token_bytes = _tiled_bytes(part.kv_rank) + 2 * part.rope_dim
    op = ops.AttendLatent(
        heads=heads,
        kv_rank=part.kv_rank,
        nope_dim=part.nope_dim,
        rope_dim=part.rope_dim,
        v_head_dim=part.v_head_dim,
        rope=part.rope,
        kv_format=b.kv_format,
        token_bytes=token_bytes,
        topk=part.topk,
    )
    expand = b.weight(f"{name}.kv_b_proj.weight", op.expanded_width, part.kv_rank)
    inputs, width = (q, latent, key, *picks), heads * part.v_head_dim
    (y,) = b.multiply(f"{name}.attn", op, inputs, [width], [expand], module=f"{name}.kv_b_proj")
    if part.output_gate:
        y = b.apply(f"{name}.gate", ops.Gate(), y, b.linear(f"{name}.g_proj", x, width))
    return b.output(f"{name}.o_proj", y)


def _latent_indexer(b: Builder, name: str, indexer: Indexer, x: Edge, low_q: Edge) -> Edge:
    dim = indexer.head_dim
    widths = {"wk": dim, "weights_proj": indexer.heads}
    k, weights = b.project(f"{name}.wk_weights_proj", x, widths, copies=b.layout.tp, role=None)
    norm = tuple(b.whole(f"{name}.k_norm.{suffix}", dim) for suffix in ("weight", "bias"))
    k = b.apply(f"{name}.k_norm", ops.Norm("layer", 1e-6, dim), k, weights=norm)
    return _pick(b, name, indexer, low_q, k, weights)


def _pick(
    b: Builder, name: str, indexer: Indexer, low_q: Edge, k: Edge, weights: Edge, ratio: int = 1
) -> Edge:
    q = b.linear(f"{name}.wq_b", low_q, indexer.heads * indexer.head_dim, whole=True)
    op = ops.Index(indexer.heads, indexer.head_dim, "fp8", _tiled_bytes(indexer.head_dim), ratio)
    return b.apply(name, op, q, k, weights, width=1)


def compressed_attention(b: Builder, part: CompressedAttention, x: Edge) -> Edge:
    name, dim, heads = part.name, part.head_dim, b.share(part.heads, "attention heads")
    groups = b.share(part.out_groups, "attention output groups")
    widths = {"wq_a": part.q_rank, "wkv": dim}
    low_q, kv = b.project(f"{name}.fused_wqa_wkv", x, widths, copies=b.layout.tp)
    low_q, kv = b.norm(f"{name}.q_norm", low_q), b.norm(f"{name}.kv_norm", kv)
    q = b.linear(f"{name}.wq_b", low_q, heads * dim)
    inputs = b.rotate(name, part.rope, {q: dim, kv: dim}, trailing=True)
    if part.ratio:
        inputs += (_compress(b, f"{name}.compressor", part, dim, x),)
    if indexer := part.indexer:
        where = f"{name}.indexer"
        k = _compress(b, f"{where}.compressor", part, indexer.head_dim, x)
        weights = b.linear(f"{where}.weights_proj", x, indexer.heads, whole=True, role=None)
        inputs += (_pick(b, where, indexer, low_q, k, weights, part.ratio),)
    # The rotated part stays in 16 bits, and scales take 8 bytes. DeepSeek-V4's total is 584.
    token_bytes = dim + part.rope.dim + 8 if b.kv_format == "fp8" else b.cached_bytes(dim)
    op = ops.AttendCompressed(
        heads=heads,
        head_dim=dim,
        window=part.window,
        ratio=part.ratio,
        topk=part.topk,
        kv_format=b.kv_format,
        token_bytes=token_bytes,
    )
    y = b.apply(f"{name}.attn", op, *inputs, weights=[b.weight(f"{name}.attn_sink", heads)])
    # Each group of heads has its own slice of wo_a, so a row of it reads one group.
    n, k_width = groups * part.out_rank, y.width // groups
    grouped = (b.weight(f"{name}.wo_a.weight", n, k_width),)
    (y,) = b.multiply(f"{name}.wo_a", ops.Linear(n, k_width), (y,), [n], grouped)
    return b.output(f"{name}.wo_b", y)


def _compress(b: Builder, name: str, part: CompressedAttention, dim: int, x: Edge) -> Edge:
    overlap = 2 if part.indexer else 1  # the finely pooled layers also read the span before
    widths = dict.fromkeys(("wkv", "wgate"), overlap * dim)
    pair = b.project(f"{name}.fused_wkv_wgate", x, widths, copies=b.layout.tp, role=None)
    positions = (b.whole(f"{name}.ape", part.ratio, overlap * dim),)
    op = ops.Compress(overlap * part.ratio, overlap * dim)
    return b.norm(f"{name}.norm", b.apply(name, op, *pair, width=dim, weights=positions))


def _tiled_bytes(elements: int) -> int:
    return elements + 4 * ceil_div(elements, _FP8_TILE_ELEMENTS)
