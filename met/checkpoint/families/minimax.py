"""MiniMax M2, and M3 with its block-sparse attention."""

from msgspec.structs import replace

from met.checkpoint import common, towers
from met.checkpoint.families.mixtral import numbered_experts
from met.checkpoint.family import Family, Wrapper
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Attention, Indexer

_NORMS = {"per_layer": "layer", "per_head": "head"}


def _attentions(c: Fields) -> list[Attention]:
    c.per_layer("attn_type_list", c.depth(), (1,))
    normed = _NORMS[c.text("qk_norm_type", among=_NORMS)]
    full = common.attention(c, qk_norm=normed if c.flag("use_qk_norm", True) else "")
    sparse = c.child("sparse_attention_config")
    if not sparse.flag("use_sparse_attention"):
        return [full] * c.depth()
    picking = replace(
        full,
        topk=sparse.size("sparse_topk_blocks") * sparse.size("sparse_block_size"),
        indexer=Indexer(sparse.size("sparse_num_index_heads"), sparse.size("sparse_index_dim")),
    )
    flags = sparse.per_layer("sparse_attention_freq", c.depth(), (0, 1)) or [1] * c.depth()
    return [picking if flag else full for flag in flags]


def _minimax(c: Fields) -> Model:
    bias = "block_sparse_moe.e_score_correction_bias" if c.flag("use_routing_bias", True) else ""
    experts = numbered_experts(c, score_bias=bias)
    if width := c.count("shared_intermediate_size"):
        shared = common.mlp(c, width, name="block_sparse_moe.shared_experts")
        experts = replace(experts, shared=shared)
    feed_forwards = common.feed_forwards(c, experts, "dense_intermediate_size")
    layers = [common.layer(*pair) for pair in zip(_attentions(c), feed_forwards, strict=False)]
    norm = "rms_offset" if c.flag("use_gemma_norm") else "rms"
    return common.model(c, layers, norm=norm, draft=common.appended_draft(c, layers[-1]))


_SIGMOID = {"scoring_func": "sigmoid", "head_dim": 128}

FAMILIES = (
    Family(
        _minimax,
        "minimax_m2",
        "MiniMaxM2ForCausalLM",
        "use_mtp mtp_transformer_layers",
        _SIGMOID | {"qk_norm_type": "per_layer"},
    ),
    Family(
        _minimax,
        "minimax_m3 minimax_m3_vl minimax_m3_vl_text",
        "MiniMaxM3ForCausalLM MiniMaxM3SparseForCausalLM",
        "moe_intermediate_size swiglu_alpha swiglu_limit",
        _SIGMOID | {"qk_norm_type": "per_head"},
        wrapper=Wrapper("minimax_m3_vl", "minimax_m3_vl", towers.minimax, towers.AROUND),
    ),
)
