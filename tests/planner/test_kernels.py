"""What real checkpoints run on, end to end."""

import pytest

from met.tree import BUILT_IN
from tests.plans import LLAMA_8B, QWEN_27B, QWEN_35B_FP8, QWEN_35B_NVFP4, plan, stored_as

STEPS = [("decode", 1), ("multi_seq", 16), ("multi_seq", 128), ("verify", 4)]


def test_the_27b_is_weight_only_on_hopper_though_the_silicon_could_emulate():
    for group in stored_as(plan(QWEN_27B, "h100-sxm"), "nvfp4"):
        assert (group.kernel, group.execution, group.gap) == ("marlin", "weight_only", "fallback")
        assert (group.device_execution, group.count) == ("exact_fp8_emulation", 56)


@pytest.mark.parametrize(
    ("checkpoint", "device", "element", "execution"),
    [
        (QWEN_27B, "b200", "nvfp4", "native"),
        (QWEN_27B, "gb10", "nvfp4", "native"),
        (QWEN_27B, "rtx-5090", "nvfp4", "native"),
        (QWEN_35B_NVFP4, "gb10", "nvfp4", "weight_only"),
        (QWEN_35B_FP8, "h100-sxm", "fp8", "native"),
        (QWEN_35B_FP8, "a100-sxm-80", "fp8", "weight_only"),
    ],
)
def test_a_format_is_native_only_where_kernel_and_silicon_have_it(
    checkpoint, device, element, execution
):
    for group in stored_as(plan(checkpoint, device), element):
        assert group.execution == execution
        assert ("marlin" in group.kernel) == (execution == "weight_only")


def test_modelopt_fp8_does_not_load_on_an_a100():
    document = plan("nvidia/Llama-3.1-70B-Instruct-FP8", "a100-sxm-80")
    assert not document.runs and document.time.estimate_us is None
    assert {group.gap for group in stored_as(document, "fp8")} == {"missing"}
    assert "does not run" in document.notes[0] and "ModelOpt" in document.notes[0]
    assert plan("nvidia/Llama-3.1-70B-Instruct-FP8", "h100-sxm").runs


def test_only_a_kernel_that_quantises_has_a_rounding_step():
    def roundings(device):
        return {
            group.site
            for group in plan(QWEN_27B, device).groups
            if group.op == "quantise" and "nvfp4" in group.activation_format
        }

    assert roundings("b200") == {"mlp.gate_up_proj.input", "mlp.down_proj.input"}
    assert not roundings("h100-sxm")


def test_a_backend_flag_forces_its_kernel():
    forced = plan(QWEN_27B, "b200", attention_backend="TRITON_ATTN")
    assert ["triton" in group.kernel for group in forced.groups if group.op == "attention"] == [
        True
    ]
    assert forced.digest != plan(QWEN_27B, "b200").digest


def test_a_device_without_bf16_runs_in_fp16():
    assert {group.activation_format for group in plan("Qwen/Qwen3-0.6B", "t4").groups} == {"fp16"}


def test_the_digest_ignores_everything_but_kernels_and_formats():
    digest = plan(LLAMA_8B, "h100-sxm").digest
    assert plan(LLAMA_8B, "h20", context=77, gpu_memory_utilization=0.5).digest == digest
    assert plan(LLAMA_8B, "h100-sxm", kv_dtype="fp8").digest != digest


def assert_emulates_fp4(document, layers):
    groups = [each for each in stored_as(document, "nvfp4") if "nvfp4" in each.activation_format]
    assert {each.count for each in groups} == {layers}
    executions = {(each.execution, each.device_execution) for each in groups}
    assert executions == {("exact_fp8_emulation", "exact_fp8_emulation")}


def fp4_mma_kernels():
    """What the Blackwell classes run NVFP4 activations on."""
    return {
        group.kernel
        for device in ("gb10", "b200")
        for engine in ("vllm", "reference")
        for group in stored_as(plan(QWEN_27B, device, engine=engine), "nvfp4")
    }


@pytest.mark.parametrize("device", ["h100-sxm", "h200-sxm"])
@pytest.mark.parametrize(("precision", "layers"), [("declared", 56), ("recipe", 64)])
def test_hopper_never_selects_an_fp4_mma_kernel(registry, device, precision, layers):
    forbidden = fp4_mma_kernels()
    assert len(forbidden) >= 3
    assert not {"nvfp4", "mxfp4"} & registry.devices[device].peak_tflops.keys()
    for mode, rows in STEPS:
        for engine in ("vllm", "reference"):
            document = plan(QWEN_27B, device, mode, rows, engine=engine, precision=precision)
            assert not forbidden & {group.kernel for group in document.groups}
        assert_emulates_fp4(document, layers)


def test_a_registry_that_claims_fp4_on_hopper_fails_that_assertion(tmp_path):
    claim = 'schema = 1\n[[device]]\nid = "h100-sxm"\npeak_tflops = { nvfp4 = 3958 }\n'
    (tmp_path / "DEVICES.toml").write_text(claim)
    with pytest.raises(AssertionError):
        assert_emulates_fp4(plan(QWEN_27B, "h100-sxm", engine="reference", tree=tmp_path), 56)
    assert_emulates_fp4(plan(QWEN_27B, "h100-sxm", engine="reference", tree=BUILT_IN), 56)


@pytest.mark.parametrize(("mode", "rows"), [*STEPS, ("draft", 1)])
def test_h100_and_h200_differ_only_in_bandwidth_and_capacity(mode, rows):
    h100, h200 = (
        plan(QWEN_35B_FP8, device, mode, rows, engine="reference", precision="recipe")
        for device in ("h100-sxm", "h200-sxm")
    )
    assert h100.digest == h200.digest
    assert [each.gap for each in h100.groups] == [each.gap for each in h200.groups]
    assert h100.memory.weights_bytes == h200.memory.weights_bytes
    assert h100.memory.request_cache_bytes == h200.memory.request_cache_bytes
    assert h200.time.roofline_us < h100.time.roofline_us
    assert h200.memory.kv_cache_bytes > h100.memory.kv_cache_bytes


@pytest.mark.parametrize("checkpoint", [QWEN_27B, QWEN_35B_FP8])
def test_each_recipe_changes_a_format_and_the_digest(checkpoint):
    declared, recipe = (plan(checkpoint, "gb10", precision=each) for each in ("declared", "recipe"))
    assert declared.digest != recipe.digest and declared.target == recipe.target != "(none)"
    before, after = (
        {(g.site, g.weight_format) for g in each.groups} for each in (declared, recipe)
    )
    assert before != after


def test_an_architecture_that_the_release_lacks_is_noted(shared):
    def noted(engine):
        notes = plan(shared / "checkpoints/moonshotai--Kimi-K3", "b200", engine=engine).notes
        return any("does not list the architecture" in note for note in notes)

    assert noted("vllm@0.24") and not noted("vllm@0.35")


def test_a_device_that_contradicts_its_class_is_noted(tmp_path):
    (tmp_path / "DEVICES.toml").write_text('schema = 1\n[[device]]\nid = "l4"\narch = "sm_80"\n')
    for tree, noted in ((tmp_path, True), (None, False)):
        codes = [finding.code for finding in plan(LLAMA_8B, "l4", tree=tree).findings]
        assert ("device_contradicts_class" in codes) == noted
