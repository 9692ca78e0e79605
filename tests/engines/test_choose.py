import pytest

from met.engines.load import list_engines, load_engine
from met.engines.query import Query
from met.errors import MetError
from met.tree import Tree
from tests.engines import queries as q

ENGINES = ["vllm@0.24", "vllm@0.35", "sglang@0.5.14", "trtllm@1.3"]
OPS = ["gated_delta", "kda", "mamba2", "conv1d", "all_reduce", "all_gather", "all_to_all", "send"]
OPS += ["embedding", "norm", "rope", "activation", "add", "route", "quantise", "elementwise"]


def test_losses_say_why_each_earlier_rule_for_the_format_lost(catalog):
    choice = catalog("b200").choose(q.linear(q.FP8_BLOCK, n=96))
    assert [(each.rule, each.reason) for each in choice.losses] == [
        ("linear.fp8_block.flashinfer_deepgemm", "needs wgmma, which sm_100a lacks"),
        ("linear.fp8_block.deepgemm", "needs N a multiple of 64; here it is 96"),
    ]


@pytest.mark.parametrize("spelling", ["marlin", "MARLIN", " Marlin "])
def test_a_flag_forces_its_backend(catalog, spelling):
    choice = catalog("b200").choose(q.linear(q.NVFP4), spelling)
    assert (choice.kernel, choice.execution) == ("marlin", "weight_only")
    assert choice.losses[0].reason == "--linear-backend marlin rules it out"
    assert catalog("b200").choose(q.linear(q.NVFP4), "auto").execution == "native"


def test_attention_backends_take_vllms_spellings(catalog):
    for spelling in ("TRITON_ATTN", "triton-attn"):
        assert catalog("h100-sxm").choose(q.attention(), spelling).kernel == "triton_attn"


def test_an_unknown_backend_suggests_a_name(catalog):
    with pytest.raises(MetError, match=r"--moe-backend: .*'deepgemm'\nFix: did you mean deep_gemm"):
        catalog("b200").choose(q.moe(q.FP8_BLOCK), "deepgemm")


def test_a_backend_that_cannot_run_the_format_stops_0_24_and_is_ignored_by_0_35(catalog):
    old = catalog("h100-sxm").choose(q.linear(q.FP8_CHANNEL), "machete")
    assert (old.kernel, old.execution) == (None, "none")
    assert old.why == "--linear-backend machete cannot run this fp8/channel linear"
    new = catalog("h100-sxm", "vllm@0.35").choose(q.linear(q.FP8_CHANNEL), "machete")
    assert new.kernel == "cutlass_fp8"


def test_a_flag_leaves_unquantised_layers_and_other_ops_be(catalog):
    assert catalog("b200").choose(q.linear(q.BF16), "marlin").kernel == "torch_linear"
    assert catalog("b200").choose(Query(op="norm"), "anything").kernel == "torch_compile"


def test_an_opt_in_kernel_wins_only_when_forced(catalog):
    query = q.moe(q.MXFP4_GPT_OSS)
    automatic = catalog("h100-sxm").choose(query)
    assert "is picked only when triton_unfused is forced" in [it.reason for it in automatic.losses]
    assert catalog("h100-sxm").choose(query, "triton_unfused").kernel == "triton_mxfp4_unfused"


def test_a_route_has_its_own_arm(catalog):
    routes = {each.id: each for each in catalog("gb10").routes}
    assert routes["batch_over_graph"].eager
    assert routes["mixed_batch"].touches("gated_delta", "multi_seq")
    assert not routes["mixed_batch"].touches("linear", "multi_seq")
    arms = [Query(op="gated_delta", mode="multi_seq", route=it) for it in ("", "mixed_batch")]
    kernels = [catalog("gb10").choose(arm).kernel for arm in arms]
    assert kernels == ["triton_gdn_packed", "triton_gdn_update"]


def test_rocm_converts_fp8_to_fnuz_only_on_gfx942(catalog):
    for query in (q.linear(q.FP8_MODELOPT), q.linear(q.FP8_BLOCK), q.moe(q.FP8_BLOCK)):
        old, new = catalog("mi300x").choose(query), catalog("mi355x").choose(query)
        assert old.execution == new.execution == "native"
        assert "FNUZ" in old.why
        assert "FNUZ" not in new.why


@pytest.mark.parametrize(
    ("query", "kernel"),
    [
        (q.linear(q.AWQ), "triton_w4a16"),
        (q.linear(q.NVFP4), "emulation"),
        (q.moe(q.BF16), "triton"),
        (q.moe(q.MXFP4_GPT_OSS, activation="swiglu_oai"), "triton_mxfp4"),
        (q.attention(), "rocm_attn"),
        (q.mla(), "triton_mla"),
        (Query(op="all_gather"), "rccl"),
    ],
)
def test_rocm_never_gets_a_cuda_kernel(catalog, query, kernel):
    for device in ("mi300x", "mi325x", "mi355x"):
        assert catalog(device).choose(query).kernel == kernel


def test_a_vendor_with_no_rules_says_so(catalog):
    choice = catalog("mi300x", "trtllm").choose(q.linear(q.BF16))
    assert (choice.kernel, choice.why) == (None, "TensorRT-LLM runs only on NVIDIA GPUs")


@pytest.mark.parametrize(
    ("engine", "device", "query", "label"),
    [
        ("sglang", "h100-sxm", q.attention(192), "fa3"),
        ("sglang", "b200", q.attention(64, sinks=True), "trtllm_mha"),
        ("sglang", "b200", q.attention(256, model_type="qwen3_5_text"), "triton"),
        ("sglang", "rtx-pro-6000", q.attention(), "flashinfer"),
        ("sglang", "rtx-pro-6000", q.attention(64, sinks=True), "triton"),
        ("sglang", "b200", q.mla(model_type="deepseek_v3"), "trtllm_mla"),
        ("sglang", "h100-sxm", q.linear(q.FP8_BLOCK), "sglang_deepgemm_gemm_nt_f8f8bf16"),
        ("sglang", "b200", q.moe(q.BF16, model_type="mixtral"), "sglang_fused_moe_triton"),
        ("sglang", "b200", q.moe(q.BF16, model_type="qwen3_moe"), "sglang_flashinfer_trtllm_moe"),
        ("sglang", "rtx-pro-6000", q.moe(q.NVFP4), "sglang_flashinfer_cutlass_moe"),
        ("sglang", "rtx-pro-6000", q.moe(q.MXFP4_GPT_OSS), "sglang_marlin_moe"),
        ("trtllm", "b200", q.linear(q.FP8_BLOCK), "deepgemm"),
        ("trtllm", "h100-sxm", q.linear(q.FP8_BLOCK), "torch_flow"),
        ("trtllm", "h100-sxm", q.moe(q.FP8_BLOCK), "moe_torch_flow_cutlass"),
        ("trtllm", "rtx-pro-6000", q.moe(q.FP8_BLOCK), "moe_torch_flow_triton_fp8_block"),
        ("trtllm", "b200", q.attention(512), "torch_flow_flashinfer"),
    ],
)
def test_other_engines_pick_the_kernel_that_was_timed(catalog, engine, device, query, label):
    assert label in catalog(device, engine).choose(query).timed_as


@pytest.mark.parametrize("engine", ENGINES)
def test_every_plain_op_has_a_kernel_and_every_reason_fits_a_line(catalog, registry, engine):
    assert all(catalog("l4", engine).choose(Query(op=op)).kernel for op in OPS)
    loaded = load_engine(Tree(), registry, engine)
    reasons = [each.why for each in loaded.gates]
    for rule in loaded.rules:
        reasons += [rule.outcome.why, *(outcome.why for _, outcome in rule.cases)]
    assert [each for each in reasons if len(each) > 70] == []


def test_engines_are_found_by_name_or_version(catalog):
    assert set(ENGINES) <= set(list_engines(Tree()))
    for name in ("vllm", "vLLM", "vllm@0.24", "vllm@0.24.0", "vllm@v0.24.0"):
        assert catalog("l4", name).engine == "vllm@0.24"
    assert [catalog("l4", it).timings for it in ENGINES] == ["vllm", "vllm", "sglang", "trtllm"]
    with pytest.raises(MetError, match=r"Fix: use vllm@0\.24 or vllm@0\.35"):
        catalog("l4", "vllm@newer")
    with pytest.raises(MetError, match="did you mean sglang"):
        catalog("l4", "sglnag")
