"""Kernel choices whose expected values were read from each engine's own source."""

import pytest

from met.engines.query import Query
from met.formats import Scheme
from tests.plans import QWEN_35B_FP8, plan

FP8_BLOCK = Scheme("fp8/block128", "fp8/g128", "fp8")
MXFP4 = Scheme("mxfp4", "mxfp4")
LINEAR = {"op": "linear", "n": 4096, "k": 4096}
MOE = {"op": "moe", "n": 2048, "k": 7168, "experts": 256, "topk": 8}
ATTENTION = {"op": "attention", "heads": 32, "kv_heads": 8, "head_dim": 128}
MLA = {"op": "mla", "heads": 16, "head_dim": 576, "nope_dim": 128}
SPARSE = MLA | {"op": "sparse_mla", "index_topk": 2048}
ON, OFF = {"aiter": "on"}, {"aiter": "off"}


@pytest.mark.parametrize(
    ("engine", "device", "fields", "kernel"),
    [
        # vLLM: platforms/rocm.py, kernels/linear/__init__.py and fused_moe/oracle/.
        ("vllm", "mi300x", LINEAR | {"scheme": FP8_BLOCK}, "triton_fp8_block"),
        ("vllm", "mi300x", LINEAR | ON | {"scheme": FP8_BLOCK}, "aiter_fp8_block"),
        ("vllm", "mi300x", MOE | ON | {"scheme": FP8_BLOCK}, "aiter_moe"),
        ("vllm", "mi300x", MOE | ON | {"gated": False, "activation": "relu2"}, "triton"),
        ("vllm", "mi355x", MOE | ON | {"scheme": MXFP4}, "aiter_moe_mxfp4"),
        ("vllm", "mi300x", MOE | ON | {"scheme": MXFP4}, "emulation"),
        ("vllm", "mi300x", MLA, "triton_mla"),
        ("vllm", "mi300x", MLA | ON, "aiter_mla"),
        ("vllm", "mi300x", MLA | ON | {"heads": 12}, None),
        ("vllm@0.35", "mi300x", MLA | ON | {"heads": 12}, "aiter_mla"),
        ("vllm", "mi300x", ATTENTION | ON, "rocm_attn"),
        ("vllm", "mi300x", ATTENTION | ON | {"sinks": True}, "aiter_flash_attn"),
        ("vllm", "mi300x", ATTENTION | {"image_prefix": True}, "rocm_attn"),
        ("vllm@0.35", "mi300x", ATTENTION | {"image_prefix": True}, "triton_attn"),
        ("vllm", "mi355x", SPARSE, None),
        ("vllm", "mi355x", SPARSE | ON, "aiter_mla_sparse"),
        ("vllm@0.35", "mi355x", SPARSE, "aiter_mla_sparse"),
        ("vllm@0.35", "mi300x", SPARSE, None),
        ("vllm", "h100-sxm", MLA | ON, "flash_attn_mla"),
        # SGLang: `_get_default_attn_backend`, and `_dispatch_auto_backend` in fp8_utils.py.
        ("sglang", "mi300x", LINEAR | {"scheme": FP8_BLOCK}, "aiter_fp8_block"),
        ("sglang", "mi300x", LINEAR | OFF | {"scheme": FP8_BLOCK}, "triton_fp8_block"),
        ("sglang", "mi300x", ATTENTION | OFF, "aiter_attn"),
        ("sglang", "mi300x", ATTENTION | {"model_type": "gemma4_text"}, "triton_attn"),
        ("sglang", "mi300x", MLA, "aiter_mla"),
        ("sglang", "mi300x", MLA | {"heads": 8}, "triton_mla"),
        ("sglang", "mi355x", MOE | {"scheme": MXFP4}, "aiter_moe_mxfp4"),
        ("sglang", "mi300x", MOE | {"scheme": MXFP4}, None),
        ("sglang", "h100-sxm", MOE | {"scheme": Scheme("mxfp4", "bf16")}, "triton_mxfp4"),
        ("sglang@1.0", "h100-sxm", MOE | {"scheme": Scheme("mxfp4", "bf16")}, "marlin"),
        ("sglang", "l40s", LINEAR | {"scheme": Scheme("nvfp4", "bf16", "modelopt")}, None),
        ("sglang@1.0", "l40s", LINEAR | {"scheme": Scheme("nvfp4", "bf16", "modelopt")}, "marlin"),
        ("sglang", "v100-sxm-32", LINEAR | {"dtype": "fp16"}, None),
    ],
)
def test_each_engine_picks_what_its_source_does(catalog, engine, device, fields, kernel):
    assert catalog(device, engine).choose(Query(**fields)).kernel == kernel


@pytest.mark.parametrize(
    ("engine", "device", "fields", "kv_dtype", "kernel"),
    [
        # Each backend's `supported_kv_cache_dtypes`.
        ("vllm", "h100-sxm", ATTENTION, "fp8_e4m3", "flash_attn_3"),
        ("vllm", "h100-sxm", ATTENTION, "fp8_e5m2", "flashinfer"),
        ("vllm@0.35", "h100-sxm", ATTENTION, "fp8_e5m2", "flashinfer"),
        ("sglang", "h100-sxm", ATTENTION, "fp8_e5m2", "triton_attn"),
        ("vllm", "h100-sxm", MLA, "fp8_e5m2", None),
        ("vllm", "b200", ATTENTION, "int8_per_token_head", "triton_attn"),
        ("vllm", "a100-sxm-80", ATTENTION, "fp8_per_token_head", None),
        ("vllm", "h100-sxm", ATTENTION, "int4_per_token_head", None),
        ("vllm@0.35", "h100-sxm", ATTENTION, "int4_per_token_head", "triton_attn"),
        ("vllm", "h100-sxm", ATTENTION, "turboquant_k8v4", "turboquant"),
        ("vllm", "h100-sxm", SPARSE, "fp8_ds_mla", "flashmla_sparse"),
        ("vllm", "h100-sxm", ATTENTION, "fp8_ds_mla", None),
        ("vllm@0.35", "b200", SPARSE, "nvfp4_ds_mla", "flashinfer_mla_sparse"),
        ("vllm", "h100-sxm", ATTENTION, "fp8_inc", None),
    ],
)
def test_each_cache_type_has_its_own_kernels(catalog, engine, device, fields, kv_dtype, kernel):
    query = Query(**fields, kv_format="fp8", kv_dtype=kv_dtype)
    assert catalog(device, engine).choose(query).kernel == kernel


@pytest.mark.parametrize(
    ("engine", "device", "expected"),
    [
        ("vllm", "h100-sxm", {"custom_all_reduce", "triton_gdn_update"}),
        ("vllm@0.35", "h100-sxm", {"flashinfer_all_reduce", "cuda_gdn_verify"}),
        ("vllm@0.35", "l40s", {"custom_all_reduce", "cuda_gdn_verify"}),
    ],
)
def test_the_all_reduce_and_the_check_of_drafts_changed_in_0_35(engine, device, expected):
    groups = plan(QWEN_35B_FP8, device, "verify", tp=2, engine=engine).groups
    assert {one.kernel for one in groups if one.op in ("all_reduce", "gated_delta")} == expected


def test_having_no_rules_is_unknown_and_not_a_refusal():
    def verdict(backend):
        flags = {"engine": "vllm@0.35", "attention_backend": backend}
        return plan("Qwen/Qwen3-8B", "h100-sxm", **flags).verdict

    assert [verdict(name) for name in ("b12x", "flashmla", "flash_attn")] == [
        "unknown",
        "no",
        "yes",
    ]


@pytest.mark.parametrize(
    ("device", "backend", "expected"),
    [
        # `_get_priority_backends` in fused_moe/oracle/mxfp4.py, which is not gpt-oss's list.
        ("b200", None, ("flashinfer_trtllm", "native")),
        ("h200-sxm", None, ("marlin", "weight_only")),
        ("b200", "deep_gemm_mega_moe", ("deepgemm_mega_moe", "native")),
    ],
)
def test_deepseek_v4_has_its_own_list_of_fp4_experts(device, backend, expected):
    flags = {"tp": 8, "expert_parallel": True, "moe_backend": backend}
    groups = plan("deepseek-ai/DeepSeek-V4-Pro", device, **flags).groups
    assert {(one.kernel, one.execution) for one in groups if one.op == "moe"} == {expected}
