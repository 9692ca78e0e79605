"""The scanner on vLLM's and FlashInfer's sources. Expectations come from reading their guards."""

import pytest

from met.cuda.scan import Build
from met.cuda.scan import scan as scan_path
from tools import guarded_sources


def downloaded(fetch):
    try:
        return fetch()
    except guarded_sources.DownloadError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def vllm():
    return downloaded(guarded_sources.vllm_csrc) / "libtorch_stable"


@pytest.fixture(scope="module")
def flashinfer():
    return downloaded(guarded_sources.flashinfer_data)


@pytest.fixture
def on(registry):
    def scan(path, class_id, build=None):
        return {
            each.name: each for each in scan_path(path, registry.classes[class_id], build).kernels
        }

    return scan


def test_the_fused_gemm_is_empty_below_hopper(vllm, on):
    path = vllm / "dsv3_fused_a_gemm.cu"
    assert on(path, "hopper")["fused_a_gemm_kernel"].available is True
    kernel = on(path, "ada")["fused_a_gemm_kernel"]
    assert kernel.available is False
    assert "left empty" in kernel.reason
    assert "__CUDA_ARCH__ >= 900" in kernel.reason


def test_marlin_is_a_stub_below_turing_and_loses_variants_below_ada(vllm, on):
    path = vllm / "quantization/marlin/marlin_template.h"
    volta = on(path, "turing", Build(defines=("__CUDA_ARCH__=700",)))["Marlin"]
    assert (volta.available, "stub" in volta.reason) == (False, True)
    turing, ampere, ada = (on(path, name)["Marlin"] for name in ("turing", "ampere", "ada"))
    assert (turing.available, ampere.available, ada.available) == (True, True, True)
    assert [("kFE4M3fn" in it.reason, "kFloat16" in it.reason) for it in (turing, ampere, ada)] == [
        (True, True),
        (True, False),
        (False, False),
    ]


@pytest.mark.parametrize(
    ("class_id", "working"),
    [
        ("turing", {"sm75_to_sm80"}),
        ("ampere-rtx", {"sm80_to_sm89"}),
        ("ada", {"sm89_to_sm90"}),
        ("hopper", {"sm90_or_later"}),
        ("b300", {"sm90_or_later", "sm100_to_sm120"}),
        ("blackwell-rtx", {"sm90_or_later", "sm120_only", "sm120_family"}),
        ("gb10", {"sm90_or_later", "sm120_family"}),
    ],
)
def test_cutlass_wrappers_trap_outside_their_range(vllm, on, class_id, working):
    found = on(vllm / "cutlass_extensions/common.hpp", class_id)
    assert len(found) == 7
    for name, kernel in found.items():
        assert kernel.available is (name.removeprefix("enable_") in working)
        assert kernel.available or "traps" in kernel.reason


def test_kernels_with_a_split_signature_are_empty_below_blackwell(flashinfer, on):
    path = flashinfer / "csrc/nv_internal/tensorrt_llm/kernels/quantization.cuh"
    hopper, b200 = on(path, "hopper"), on(path, "b200")
    for name in ("quantize_with_block_size", "cvt_fp16_to_fp4_expert"):
        assert (hopper[name].available, b200[name].available) == (False, True)
    with_cutlass = "quantize_with_block_size_tma"  # It calls into headers that are not at hand.
    assert (hopper[with_cutlass].available, b200[with_cutlass].available) == (False, None)
    assert hopper["perTokenQuantization"].available is True


def test_fp8_mma_is_off_below_ada_through_a_derived_macro(flashinfer, on):
    path, name = flashinfer / "include/flashinfer/mma.cuh", "mma_sync_m16n16k32_row_col_f8f8f32"
    ampere = on(path, "ampere")
    assert (ampere[name].available, on(path, "ada")[name].available) == (False, True)
    assert ampere["mma_sync_m16n16k16_row_col_f16f16f32"].available is True


def test_a_file_that_only_cmake_guards_is_caught_by_its_instructions(vllm, on):
    path = vllm / "quantization/fp4/nvfp4_experts_quant.cu"
    hopper = on(path, "hopper")["cvt_fp16_to_fp4"]
    assert (hopper.available, "cvt_e2m1" in hopper.reason) == (False, True)
    assert on(path, "b200")["cvt_fp16_to_fp4"].available is True
