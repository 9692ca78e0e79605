"""Every cell of the CUDA tables in sections 1-3 of ../shared/reference/vllm.md."""

import pytest
from msgspec.structs import replace

from tests.engines import queries as q

DEVICES = {
    75: "t4",
    80: "a100-sxm-80",
    86: "a10g",
    89: "l40s",
    90: "h100-sxm",
    100: "b200",
    103: "b300",
    120: "rtx-5090",
    121: "gb10",
}
MATMUL_COLUMNS = [(75, 80, 86), (89,), (90,), (100, 103), (120, 121)]
ATTENTION_COLUMNS = [(75,), (80, 86, 89), (90,), (100, 103), (120, 121)]
GPT_OSS = {"activation": "swiglu_oai", "bias": True}

# A cell is the start of the kernel's name, or "-" where the engine fails or refuses.
LINEAR = {
    "fp8 static": (q.FP8_STATIC, "marlin cutlass cutlass flashinfer flashinfer"),
    "fp8 channel": (q.FP8_CHANNEL, "marlin cutlass cutlass cutlass cutlass"),
    "fp8 block": (q.FP8_BLOCK, "marlin triton flashinfer_deepgemm deepgemm deepgemm"),
    "nvfp4": (q.NVFP4, "marlin marlin marlin flashinfer_cutedsl flashinfer_cutlass"),
    "nvfp4 ct": (q.NVFP4_CT, "marlin marlin marlin flashinfer_cutedsl flashinfer_cutlass"),
    "nvfp4 a16": (q.NVFP4_A16, "marlin marlin marlin marlin marlin"),
    "mxfp4": (q.MXFP4_CT, "marlin marlin marlin flashinfer flashinfer"),
    "int8": (q.INT8, "cutlass cutlass cutlass - -"),
    "awq": (q.AWQ, "marlin marlin machete marlin marlin"),
    "gptq": (q.GPTQ, "marlin marlin machete marlin marlin"),
    "w4a8": (q.W4A8, "- - cutlass - -"),
    "bf16": (q.BF16, "torch torch torch torch torch"),
}
TRT, FIC = "flashinfer_trtllm", "flashinfer_cutlass"
MOE = {
    "bf16": (q.moe(q.BF16), f"triton triton triton {TRT} {FIC}"),
    "fp8 static": (q.moe(q.FP8_STATIC), f"marlin triton {FIC} {TRT} {FIC}"),
    "fp8 channel": (q.moe(q.FP8_CHANNEL), "marlin triton cutlass cutlass triton"),
    "fp8 block": (q.moe(q.FP8_BLOCK), f"marlin triton triton {TRT} deepgemm"),
    "fp8 block ep": (q.moe(q.FP8_BLOCK, moe_ep=8), f"marlin triton {FIC} {TRT} deepgemm"),
    "nvfp4": (q.moe(q.NVFP4), f"marlin marlin marlin {TRT} {FIC}"),
    "nvfp4 a16": (q.moe(q.NVFP4_A16), "marlin marlin marlin marlin marlin"),
    "mxfp4": (q.moe(q.MXFP4_GPT_OSS, **GPT_OSS), f"marlin marlin triton {TRT} marlin"),
    "int8": (q.moe(q.INT8), "triton triton triton triton triton"),
    "w4a16": (q.moe(q.GPTQ), "marlin marlin marlin marlin marlin"),
    "w4a8": (q.moe(q.W4A8), "- - cutlass - -"),
}
FA2, FA3, FA4, FI = "flash_attn_2", "flash_attn_3", "flash_attn_4", "flashinfer"
ATTENTION = {
    "128": (q.attention(128), f"triton {FA2} {FA3} {FI} {FA2}"),
    "256": (q.attention(256), f"triton {FA2} {FA3} {FI} {FA2}"),
    "128 fp8": (q.attention(128, kv_format="fp8"), f"- {FI} {FA3} {FI} {FI}"),
    "96": (q.attention(96), f"triton {FA2} {FA3} {FA4} {FA2}"),
    "96 fp8": (q.attention(96, kv_format="fp8"), f"- triton {FA3} triton triton"),
    "512": (q.attention(512), f"triton {FI} {FA4} {FI} {FI}"),
    "sinks": (q.attention(64, sinks=True), f"triton triton {FA3} {FI} triton"),
    "mla": (q.mla(), "triton triton flash_attn_mla flashinfer_mla triton"),
    "mla fp8": (q.mla(kv_format="fp8"), "triton triton flashmla flashinfer_mla triton"),
}
# What the notes under the tables take back: a load gate, and "89 only".
REFUSED = {("linear mxfp4", 75), ("moe mxfp4", 75), ("attention 96 fp8", 80)}
REFUSED.add(("attention 96 fp8", 86))


def cells(table, rows, columns):
    for name, (query, row) in rows.items():
        for capabilities, kernel in zip(columns, row.split(), strict=True):
            for capability in capabilities:
                label = f"{table} {name}"
                expected = "-" if (label, capability) in REFUSED else kernel
                yield pytest.param(query, capability, expected, id=f"{label} sm_{capability}")


LINEAR_ROWS = {name: (q.linear(scheme), row) for name, (scheme, row) in LINEAR.items()}


@pytest.mark.parametrize(
    ("query", "capability", "expected"),
    [
        *cells("linear", LINEAR_ROWS, MATMUL_COLUMNS),
        *cells("moe", MOE, MATMUL_COLUMNS),
        *cells("attention", ATTENTION, ATTENTION_COLUMNS),
    ],
)
def test_each_cell_picks_its_kernel(catalog, query, capability, expected):
    query = replace(query, dtype="fp16") if capability == 75 else query
    choice = catalog(DEVICES[capability]).choose(query)
    assert (choice.kernel or "-").startswith(expected)
    assert (choice.execution == "none") == (expected == "-")
    if expected in ("marlin", "machete"):
        assert choice.execution == "weight_only"
        assert choice.activation_format in ("bf16", "fp16")


def test_an_a100_refuses_modelopt_fp8_but_not_the_same_weights_in_another_dialect(catalog):
    refused = catalog("a100-sxm-80").choose(q.linear(q.FP8_MODELOPT))
    assert (refused.kernel, refused.rule) == (None, "gate.modelopt_fp8")
    assert "8.9" in refused.why
    mixed = replace(q.FP8_MODELOPT, dialect="modelopt_mixed")
    assert catalog("a100-sxm-80").choose(q.linear(mixed)).kernel == "marlin"
    assert catalog("l4").choose(q.linear(q.FP8_MODELOPT)).execution == "native"


@pytest.mark.parametrize(
    ("device", "query", "kernel"),
    [
        ("t4", q.linear(q.BF16), None),
        ("h100-sxm", q.linear(q.FP8_BLOCK, rows=31), "flashinfer_deepgemm"),
        ("h100-sxm", q.linear(q.FP8_BLOCK, rows=32), "deepgemm"),
        ("h100-sxm", q.linear(q.FP8_BLOCK, n=96), "cutlass_fp8_block"),
        ("h100-sxm", q.linear(q.FP8_BLOCK, dtype="fp16"), "cutlass_fp8_block"),
        ("h100-sxm", q.linear(q.FP8_BLOCK, rows=64, model_type="qwen3_5_moe_text"), "deepgemm"),
        ("b200", q.linear(q.FP8_BLOCK, model_type="qwen3_5_moe_text"), "cutlass_fp8_block"),
        ("h100-sxm", q.linear(q.GPTQ, n=4160), "marlin"),
        ("h100-sxm", q.linear(replace(q.GPTQ, weight="int4/g32")), "marlin"),
        ("h100-sxm", q.linear(replace(q.GPTQ, act_order=True), site="mlp.down_proj"), "machete"),
        ("h100-sxm", q.linear(replace(q.GPTQ, act_order=True), site="a.o_proj", tp=2), "marlin"),
        ("l4", q.linear(q.NF4), "bitsandbytes"),
        ("l4", q.moe(q.GPTQ, n=192), "triton_wna16"),
        ("l4", q.moe(q.GPTQ, k=2880), "triton_wna16"),
        ("h100-sxm", q.moe(replace(q.FP8_CHANNEL, dialect="modelopt")), "triton"),
        ("h100-sxm", q.moe(replace(q.W4A8, activation="int8/token")), None),
        ("b200", q.moe(q.BF16, activation="gelu_tanh"), "flashinfer_cutlass"),
        ("b200", q.moe(q.MXFP4_CT), "cutlass"),
        ("h100-sxm", q.moe(q.MXFP4_CT), "marlin"),
        ("b200", q.attention(kv_format="nvfp4"), "flashinfer_trtllm"),
        ("gb10", q.attention(kv_format="nvfp4"), None),
        ("l4", q.attention(256, model_type="gemma4_text"), "triton_attn"),
        ("h100-sxm", q.attention(256, model_type="gemma4_text"), "flash_attn_4"),
        ("l40s", q.mla(op="sparse_mla", index_topk=2048), None),
        ("h100-sxm", q.mla(op="sparse_mla", index_topk=2048), "flashmla_sparse"),
        ("gb10", q.mla(op="sparse_mla", index_topk=2048), "flashinfer_mla_sparse"),
        ("gb10", q.mla(op="sparse_mla", index_topk=1024), None),
        ("l4", q.mla(op="indexer"), None),
        ("l4", q.mla(op="indexer", model_type="minimax_m3"), "triton_block_indexer"),
        ("l4", q.attention(model_type="minimax_m3", index_topk=2048), "triton_block_sparse"),
        ("b200", q.mla(op="compressed_attention"), "flashmla_sparse"),
        ("gb10", q.mla(op="compressed_attention"), "flashinfer_mla_sparse"),
    ],
)
def test_the_notes_under_the_tables_hold(catalog, device, query, kernel):
    assert catalog(device).choose(query).kernel == kernel


@pytest.mark.parametrize(
    ("device", "hidden_and_intermediate"),
    [("a100-sxm-80", (256, 128)), ("h100-sxm", (1, 64)), ("b200", (256, 256))],
)
def test_gpt_oss_keeps_bf16_activations_and_is_padded(catalog, device, hidden_and_intermediate):
    choice = catalog(device).choose(q.moe(q.MXFP4_GPT_OSS, **GPT_OSS))
    assert (choice.execution, choice.activation_format) == ("weight_only", "bf16")
    assert (choice.k_multiple, choice.n_multiple) == hidden_and_intermediate


def test_latent_kernels_set_the_cache_block_in_every_mode(catalog):
    for mode in ("decode", "prefill"):
        fp8 = q.mla(kv_format="fp8", mode=mode, rows=4096)
        assert catalog("h100-sxm").choose(fp8).block_tokens == 64
        assert catalog("b200").choose(fp8).block_tokens == 32
    assert catalog("h100-sxm").choose(q.mla()).block_tokens == 0
