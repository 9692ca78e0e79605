from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from met.checkpoint.pins import pinned
from met.circuit import ops
from met.circuit.build import build_circuit, has_experts
from met.circuit.graph import distinct_weights
from met.circuit.layout import LayoutRefused, make_layout, stage_layers
from met.circuit.step import Batch, Step
from met.engines.settings import Settings
from met.tree import Tree
from tests.plans import LLAMA_8B, QWEN_27B, workspace

PINS = sorted(pinned(Tree()))
SIZES = st.sampled_from([1, 2, 4, 8])


def model(name):
    return workspace().model(name, Settings())


@given(st.integers(1, 40), st.integers(0, 40), st.integers(1, 12))
def test_pairs_and_keys_equal_a_count_of_the_mask(new, cached, reach):
    batch, queries = Batch(2, new, cached + new), range(cached, cached + new)
    masks = {
        (0, 0): lambda q, k: True,
        (reach, 0): lambda q, k: q - k < reach,
        (0, reach): lambda q, k: q // reach == k // reach,
    }
    for arguments, sees in masks.items():
        seen = [(q, k) for q in queries for k in range(q + 1) if sees(q, k)]
        assert batch.pairs(*arguments) == 2 * len(seen)
        assert batch.keys(*arguments) == len({k for _, k in seen})


def test_llama_flops_equal_arithmetic_by_hand():
    layer = 4096 * (4096 + 2 * 1024) + 4096 * 4096 + 3 * 4096 * 14336
    attention = 32 * 2 * 128 * 1000
    expected = 2 * (32 * (layer + attention) + 4096 * 128256)
    assert build_circuit(model(LLAMA_8B)).flops(Step((Batch(1, 1, 1000),))) == expected


def test_repeated_layers_are_stored_once():
    blocks = build_circuit(model("moonshotai/Kimi-K2.5")).of("layers")
    assert [block.count for block in blocks] == [1, 60]


def test_activation_quantisation_is_a_step_whose_edge_has_the_format():
    block = build_circuit(model(QWEN_27B)).of("layers")[0]
    product = next(node for node in block.nodes if node.site == "mlp.down_proj")
    rounding = next(node for node in block.nodes if product.inputs[0] in node.outputs)
    assert isinstance(rounding.op, ops.Quantise)
    assert (rounding.inputs[0].format, rounding.outputs[0].format) == ("bf16", "nvfp4/g16")


def test_spare_layers_go_to_the_stages_before_the_last():
    assert [len(stage) for stage in stage_layers(22, 4)] == [5, 6, 6, 5]


def test_too_few_kv_heads_are_replicated():
    layout = make_layout(16, 1, 1, has_experts=False, expert_parallel=False)
    nodes = build_circuit(model(LLAMA_8B), layout).of("layers")[0].nodes
    key = next(each for node in nodes for each in node.weights if "k_proj" in each.name)
    assert (key.shape, key.copies) == ((128, 4096), 2)


@given(st.sampled_from(PINS), SIZES, SIZES, st.sampled_from([1, 2]), st.booleans())
def test_shards_sum_to_the_whole_plus_stated_replication(name, tp, pp, dp, spread):
    whole = model(name)
    layout = make_layout(tp, pp, dp, has_experts=has_experts(whole), expert_parallel=spread)
    try:
        stages = build_circuit(whole, layout).stages()
    except LayoutRefused:
        return
    distinct = 0
    for stage in stages:
        text = tuple(block for block in stage if block.part not in ("tower", "draft"))
        for _, weight, count in distinct_weights(text):
            # Data-parallel ranks each hold everything but the experts, which they share.
            ranks = tp * dp if "{expert}" in weight.name else tp
            held = Fraction(weight.elements * ranks, weight.copies)
            distinct += weight.parameter * count * (held - weight.padding_rows * weight.shape[-1])
    twice = whole.vocab * whole.hidden * (whole.tied and pp > 1)
    assert distinct == build_circuit(whole).parameters() + twice
