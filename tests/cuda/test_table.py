"""No false yes: PTX, intrinsics and shared memory, against what nvcc says."""

import pytest

from met.cuda.scan import scan
from met.cuda.table import class_for
from tools.cuda_table import verify


@pytest.fixture
def on(registry, tmp_path):
    def judge(text, arch):
        (tmp_path / "a.cu").write_text(text)
        found = scan(tmp_path / "a.cu", class_for(registry, arch)).kernels
        return next(kernel for kernel in found if kernel.name == "k")

    return judge


def kernel(body, before="", parameters="float* p"):
    return f"{before}\n__global__ void k({parameters}) {{ {body} }}"


def test_the_reported_faults_are_mended(met, shared):
    def answers(name, device):
        flags = ("--device", device, "--format", "json")
        found = met("kernels", "scan", shared / "faults" / name, *flags).json["kernels"]
        return [each["available"] for each in found]

    assert answers("ptx_table.cu", "t4") == [False] * 14
    assert answers("ptx_table.cu", "h100-sxm") == [True] * 14
    assert answers("host_macro.cu", "h100-sxm") == [True]


COPY = 'asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(0), "l"(p));'
ROWS = "constexpr int kRows = 64, kColumns = kRows * 4;"
# Each source, with an arch that nvcc refuses it for and one that it builds it for.
CASES = [
    (kernel(f"auto load = [&] {{ {COPY} }}; load();"), "sm_75", "sm_80"),
    (kernel("if (*p) f(p);", f"__device__ void f(float* p) {{ {COPY} }}"), "sm_75", "sm_80"),
    (kernel('asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(*(int*)p));'), "sm_89", "sm_90"),
    (kernel('asm("max.f32 %0, %0, %0, %0;" : "+f"(*p));'), "sm_90a", "sm_100"),
    (
        kernel(
            'asm volatile("{\\n.reg .pred q; // a; b\\nagain: setp.eq.f32 q, %0, %0;\\n"'
            ' "@!q ld.L2::256B.global.f32 %0, [%1]; }" : "+f"(*p) : "l"(p));'
        ),
        "sm_75",
        "sm_80",
    ),
    (kernel("atomicAdd(&out[1], *out);", parameters="float2* __restrict__ out"), "sm_89", "sm_90"),
    (
        kernel("for (int i = 0; i < __reduce_max_sync(~0u, (int)*p); ++i) p[i] = 1;"),
        "sm_75",
        "sm_80",
    ),
    (
        kernel("*p = f(*p);", "__device__ int f(int x) { return x * __reduce_or_sync(~0u, 1u); }"),
        "sm_75",
        "sm_80",
    ),
    (kernel("atomicAdd(p, *p);", "using Wide = float4;", "Wide* p"), "sm_89", "sm_90"),
    (
        kernel(
            "Load load; *p = 1;", f"struct Load {{ float* p; __device__ Load() {{ {COPY} }} }};"
        ),
        "sm_75",
        "sm_80",
    ),
    (
        kernel("F f; f(p);", f"struct F {{ __device__ void operator()(float* p) {{ {COPY} }} }};"),
        "sm_75",
        "sm_80",
    ),
    ("__global__ void __launch_bounds__(32, 1, 2) k(float* p) { *p = 1; }", "sm_89", "sm_90"),
    ("__global__ void __cluster_dims__(2) k(float* p) { *p = 1; }", "sm_89", "sm_90"),
    *(
        (
            kernel(f"{inside} s[0].x = *p; __syncthreads(); *p = s[(int)*p].x;", before),
            "sm_90",
            "sm_90a",
        )
        for inside, before in [
            ("__shared__ __align__(16) float2 s[kRows * kColumns];", ROWS),
            ("__shared__ Tile s[2];", "struct Tile { float x, rest[8192]; };"),
            ("", "using Pair = float2;\n__shared__ Pair s[32768 / sizeof(float)];"),
        ]
    ),
]


@pytest.mark.parametrize(("text", "refusing", "building"), CASES)
def test_the_scan_agrees_with_nvcc(on, nvcc, tmp_path, text, refusing, building):
    assert (on(text, refusing).status, on(text, building).status) == ("error", "yes")
    assert nvcc.compile(tmp_path / "a.cu", refusing, ()).cubin is None
    assert nvcc.compile(tmp_path / "a.cu", building, ()).cubin


@pytest.mark.parametrize(
    "text",
    [
        kernel('asm("frobnicate.b32 %0;" : "+f"(*p));'),
        kernel('asm("add.sideways.f32 %0, %0, %0;" : "+f"(*p));'),
        kernel('asm("cvt.f32.rn.s32.f16 %0, %0;" : "+f"(*p));'),
        kernel('asm(THEIR_OPCODE " %0;" : "+f"(*p));'),
        kernel("*p = __frobnicate(*p);"),
        kernel("cuda::ptx::fence_proxy_async(); *p = 1;"),
        kernel("cute::cluster_sync(); *p = 1;", "#include <cute/tensor.hpp>"),
        kernel("__shared__ Theirs s[4]; *p = s[0].x;"),
        kernel(
            "f(p);",
            f"__device__ void f(int* p) {{ *p = 1; }} __device__ void f(float* p) {{ {COPY} }}",
        ),
        kernel(
            "f<1>(p);",
            f"template <int N> __device__ void f(float* p) {{ *p = 1; if constexpr (N) {COPY} }}",
        ),
    ],
)
def test_what_the_table_or_the_sources_do_not_settle_is_unknown(on, text):
    assert on(text, "sm_75").available is None


@pytest.mark.parametrize(
    "text",
    [
        kernel("float4 v = *(float4*)p; atomicAdd(p, v.x); atomicAdd((float*)&v, 1.f);"),
        kernel("__shared__ float s[12288]; extern __shared__ float more[]; *p = s[1] + more[1];"),
        kernel("__shared__ float unused[99999]; *p = expf(*p);", "#include <torch/all.h>"),
    ],
)
def test_plain_code_stays_available(on, text):
    assert on(text, "sm_75").status == "yes"


def test_a_template_with_a_variant_that_does_not_build_is_partly_available(on):
    text = kernel(f"*p = 1; if constexpr (N) {COPY}", "template <int N>")
    assert (on(text, "sm_75").status, on(text, "sm_80").status) == ("partly", "yes")


@pytest.mark.parametrize("arch", ["sm_80", "sm_120a"])
def test_a_sample_of_the_table_agrees_with_nvcc(nvcc, registry, arch):
    sample = verify.instructions(nvcc, every=199)
    outcome = verify.compare(nvcc, class_for(registry, arch), sample)
    assert outcome.wrong == []
    assert 0 < outcome.accepted < len(sample)
