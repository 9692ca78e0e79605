"""Layouts that vLLM 0.24's loaders take and refuse."""

import pytest

from met.circuit.layout import LayoutRefused
from tests.checkpoint.files import LLAMA, write
from tests.plans import plan

EXPERTS = LLAMA | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 768,
}
GROUPS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
PACKED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"all": {"targets": ["Linear"], "weights": GROUPS}},
}


@pytest.mark.parametrize(
    ("quantisation", "most_tp", "words"),
    [
        (PACKED, 2, "768 / 4 = 192, is not a multiple of the INT4 group, 128"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 8, "= 48, .* group, 32"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 8, "= 48, .* group, 32"),
    ],
)
def test_experts_split_only_as_finely_as_their_groups(tmp_path, quantisation, most_tp, words):
    folder = write(tmp_path / "m", EXPERTS | {"quantization_config": quantisation})
    assert plan(folder, "h100-sxm", tp=most_tp).runs
    with pytest.raises(LayoutRefused, match=words):
        plan(folder, "h100-sxm", tp=2 * most_tp)
    assert plan(folder, "h100-sxm", tp=2 * most_tp, expert_parallel=True).runs


def test_bitsandbytes_weights_take_stages_but_no_tensor_parallelism(tmp_path):
    quantisation = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    folder = write(tmp_path / "m", LLAMA | {"quantization_config": quantisation})
    assert plan(folder, "h100-sxm", pp=2).runs
    with pytest.raises(LayoutRefused, match="bitsandbytes"):
        plan(folder, "h100-sxm", tp=2)


def test_a_head_of_one_and_a_half_blocks_splits_where_scales_are_stored_by_head(shared, tmp_path):
    assert plan(shared / "checkpoints/XiaomiMiMo--MiMo-V2-Flash", "h200", tp=4).runs
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    usual = EXPERTS | {"head_dim": 192, "num_key_value_heads": 2, "quantization_config": blocks}
    with pytest.raises(LayoutRefused, match="qkv_proj per GPU, 384 / 2 = 192"):
        plan(write(tmp_path / "m", usual), "h200", tp=2)
