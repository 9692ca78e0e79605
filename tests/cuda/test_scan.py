import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from met.cuda.macros import Macros, parse_define
from met.cuda.predefined import predefined
from met.cuda.scan import Build
from met.cuda.scan import scan as scan_path
from met.cuda.source import Directive, read_source, tokenise
from met.tree import BUILT_IN

WORK = "p[0] = 1;"
KERNEL = f"__global__ void k(int* p) {{ {WORK} }}"


def body(text):
    return f"__global__ void k(int* p) {{\n{text}\n}}\n"


@pytest.fixture
def on(registry, tmp_path):
    def scan(text, class_id="hopper", build=None):
        (tmp_path / "a.cu").write_text(text)
        found = scan_path(tmp_path / "a.cu", registry.classes[class_id], build).kernels
        return {each.name: each for each in found}

    return scan


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"#if __CUDA_ARCH__ >= 900\n{KERNEL}\n#endif", "compiled out"),
        (f"#if __CUDA_ARCH__ < 800\n#elif __CUDA_ARCH__ < 900\n#else\n{KERNEL}\n#endif", "out"),
        (f"#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n{KERNEL}\n#endif", "compiled out"),
        (f"#if __CUDA_ARCH_SPECIFIC__ == 900\n{KERNEL}\n#endif", "compiled out"),
        (f"#if __CUDA_HAS_ARCH_SPECIFIC(90)\n{KERNEL}\n#endif", "compiled out"),
        (f"#define AT(n) (__CUDA_ARCH__ >= n##0)\n#if AT(90)\n{KERNEL}\n#endif", "compiled out"),
        (f"#if defined(__CUDA_ARCH__) && \\\n __CUDA_ARCH__ > 899 // why\n{KERNEL}\n#endif", "out"),
        (f"#ifndef MET_NO_FP8_MMA\n{KERNEL}\n#endif", "MET_NO_FP8_MMA"),
        (f"#if __CUDA_ARCH__ >= 900\n{KERNEL}\n#else\n{body('')}#endif", "stub"),
        (f"#if __CUDA_ARCH__ < 900\n#error too old\n#endif\n{KERNEL}", "too old"),
        (body(f"#if __CUDA_ARCH__ >= 900\n{WORK}\n#endif"), "left empty"),
        (
            body(f"int i = threadIdx.x; if (i) return;\n#if __CUDA_ARCH__ >= 900\n{WORK}\n#endif"),
            "empty",
        ),
        (body(f'#if __CUDA_ARCH__ >= 900\n{WORK}\n#else\n(void)p; printf("no");\n#endif'), "empty"),
        (body(f"#if __CUDA_ARCH__ < 900\nreturn;\n#endif\n{WORK}"), "returns at once"),
        (body(f"#if __CUDA_ARCH__ < 900\n__trap();\n#endif\n{WORK}"), "traps"),
        (body(f'{WORK}\n#if __CUDA_ARCH__ < 900\nasm volatile("trap;\\n");\n#endif'), "traps"),
        (body(f'#if __CUDA_ARCH__ < 900\nassert(false && "old");\n#endif\n{WORK}'), "traps"),
        (
            body(
                f"#if __CUDA_ARCH__ < 900\nif (threadIdx.x == 0) __trap();\n#else\n{WORK}\n#endif"
            ),
            "traps",
        ),
        (body(f"if constexpr (__CUDA_ARCH__ >= 900) {{ {WORK} }} else {{ __trap(); }}"), "traps"),
        (body(f"if (__CUDA_ARCH__ < 900) return;\n{WORK}"), "returns at once"),
        (body('asm("wgmma.fence.sync.aligned;");'), "wgmma, which sm_80 lacks"),
        (
            "#if __CUDA_ARCH__ >= 900\n#define NEED()\n#else\n"
            "#define NEED() do { __brkpt(); } while (0)\n#endif\n" + body(f"NEED(); {WORK}"),
            "traps",
        ),
        (
            "template <int N> __device__ void f() {\n#if __CUDA_ARCH__ < 900\n__trap();\n#else\n"
            "g();\n#endif\n}\n" + body(f"for (int i = 0; i < 4; ++i) f<2>(); {WORK}"),
            "calls f, which traps",
        ),
        (
            f"__device__ void f(int* p) {{\n#if __CUDA_ARCH__ >= 900\n{WORK}\n#endif\n}}\n"
            + body("f(p);"),
            "left empty",
        ),
        (
            f"#define MAKE(name) __global__ void name(int* p) {{ {WORK} }}\n"
            "#if __CUDA_ARCH__ >= 900\nMAKE(k)\n#endif",
            "compiled out",
        ),
    ],
)
def test_a_guard_that_hopper_passes_and_ampere_fails_is_read(on, text, words):
    assert on(text, "hopper")["k"].available is True
    kernel = on(text, "ampere")["k"]
    assert kernel.available is False
    assert words in kernel.reason


@pytest.mark.parametrize(
    "signature",
    [
        'extern "C" __global__ void __launch_bounds__(128, 1) k(int* p)',
        "__launch_bounds__(f(2)) __global__ static void k(int* p)",
        "template <class T, int N = (3 > 2)> __global__ std::enable_if_t<(N > 0)> k(T* p)",
        "template <> __global__ void k<pair<int, int>>(int* p = Thing{1})",
        "__global__ MY_BOUNDS(4) void __cluster_dims__(2, 1, 1) k(struct P* p)",
        "__global__ auto k(int* p) -> decltype(f())",
        "CUTLASS_GLOBAL void\n#if 1\n__launch_bounds__(512) k(\n#else\nk(\n#endif\nint* p)",
    ],
)
def test_a_kernel_is_named_whatever_surrounds_its_name(on, signature):
    found = on(f"namespace a::b {{ {signature} {{ {WORK} }} }}")
    assert {name: each.available for name, each in found.items()} == {"k": True}


def test_comments_strings_and_declarations_define_nothing(on):
    text = (
        "/*\n#if 0\n__global__ void a() {}*/ // __global__ void b() {} \\\n#endif\n"
        "auto s = R\"x(\n#endif\n__global__ void c() {})x\"; char q = '\"'; int n = 1'000;\n"
        "__global__ void d(int*);\ntemplate __global__ void e<int>(int*);\n" + KERNEL
    )
    assert [(each.name, each.line) for each in on(text).values()] == [("k", 10)]


def test_namesakes_in_two_namespaces_are_kept_apart(on):
    found = on(f"namespace x {{ {KERNEL} }}\nnamespace y {{\n#if 0\n{KERNEL}\n#endif\n}}")
    assert {name: each.available for name, each in found.items()} == {"x::k": True, "y::k": False}


def test_a_bounds_check_or_a_default_case_that_traps_is_no_guard(on):
    assert on(body(f"if (!p) __trap(); {WORK}"))["k"].available is True
    assert on(body(f"switch (*p) {{ case 1: {WORK} break; default: assert(0); }}"))["k"].available
    assert on(body(f"if (*p) {{ {WORK} return; }} __trap();"))["k"].available is True


@pytest.mark.parametrize(
    "text",
    [
        body(f"setup();\n#if __CUDA_ARCH__ < 900\nreturn;\n#endif\n{WORK}"),
        body(f"auto block = this_block();\n#if __CUDA_ARCH__ >= 900\n{WORK}\n#endif"),
        body(f"#if __CUDA_ARCH__ >= 900\n{WORK}\n#else\nTHEIR_FALLBACK(p);\n#endif"),
        "#if __CUDA_ARCH__ >= 900\n__device__ void f() { g(); }\n#endif\n" + body("f();"),
    ],
)
def test_what_a_guard_leaves_is_unknown_if_it_cannot_be_read(on, text):
    assert (on(text, "hopper")["k"].available, on(text, "ampere")["k"].available) == (True, None)


def test_a_fast_path_that_returns_is_no_stub(on):
    text = body(f"#if __CUDA_ARCH__ >= 900\n{WORK} return;\n#endif\n{WORK}")
    assert (on(text, "hopper")["k"].available, on(text, "ampere")["k"].available) == (True, True)


def test_only_a_guard_that_hangs_on_a_missing_include_is_unknown(on, tmp_path):
    text = (
        f'#include <cuda_fp16.h>\n#include "config.h"\n#if HAS_FP8\n{KERNEL}\n#endif\n'
        f"#if HAS_FP8 && __CUDA_ARCH__ >= 1000\n__global__ void late(int* p) {{ {WORK} }}\n#endif\n"
        f"#ifdef HAS_FP8\n#define DERIVED 1\n#endif\n"
        f"__global__ void derived(int* p) {{\n#if DERIVED\n{WORK}\n#endif\n}}\n"
        f"__global__ void either(int* p) {{\n#if HAS_FP8\n{WORK}\n#else\n{WORK}\n#endif\n}}\n"
    )
    found = on(text)
    answers = {name: each.available for name, each in found.items()}
    assert answers == {"k": None, "late": False, "derived": None, "either": True}
    assert "config.h (a.cu:2)" in found["k"].reason
    assert "config.h" in found["derived"].reason
    assert on(text, build=Build(defines=("HAS_FP8",)))["k"].available is True
    assert on(text, build=Build(undefines=("HAS_FP8",)))["k"].available is False
    (tmp_path / "config.h").write_text("#pragma once\n#define HAS_FP8 (__CUDA_ARCH__ >= 890)\n")
    assert (on(text)["derived"].available, on(text, "ampere")["k"].available) == (True, False)


def test_an_unknown_guard_may_split_a_signature_or_a_block(on):
    text = (
        '#include "config.h"\n__global__ void\n#if WIDE\n__launch_bounds__(512) k(\n#else\nk(\n'
        f"#endif\nint* p) {{\n#if WIDE\nif (p) {{\n#else\nif (*p) {{\n#endif\n{WORK} }} }}\n"
        f"__global__ void next(int* p) {{ {WORK} }}"
    )
    assert {name: each.available for name, each in on(text).items()} == {"k": True, "next": True}


def test_a_macro_that_nothing_defines_is_unset_and_the_reason_says_so(on):
    kernel = on(f"#ifdef MY_FLAG\n{KERNEL}\n#endif")["k"]
    assert (kernel.available, "MY_FLAG taken as unset" in kernel.reason) == (False, True)
    assert on(f"#ifdef __SOME_COMPILER__\n{KERNEL}\n#endif")["k"].available is None


def test_amd_classes_read_as_hip(on):
    text = (
        f"#if defined(USE_ROCM) && defined(__gfx942__) && !defined(__CUDA_ARCH__)\n{KERNEL}\n#endif"
    )
    answers = [on(text, name)["k"].available for name in ("cdna3", "cdna4", "hopper")]
    assert answers == [True, False, False]


def test_the_arch_macros_are_those_that_nvcc_passes(nvcc, registry, tmp_path):
    (tmp_path / "a.cu").touch()
    for each in (it for it in registry.classes.values() if it.nvcc_builds):
        command = [nvcc.nvcc, "-cubin", "-dryrun", f"-arch={each.arch}", tmp_path / "a.cu"]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        passed = re.findall(r"-D(__CUDA_ARCH\w+)(?:=(\d+))?", printed)
        ours = {k: v for k, v in predefined(each).items() if re.fullmatch(r"__CUDA_ARCH\w+", k)}
        assert ours == {name: value or "1" for name, value in passed}


def cpp(text):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    command = ["g++", "-E", "-P", "-w", "-std=c++20", "-xc++", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


ATOMS = ["A", "B", "NONE", "TWICE(A)", "defined A", "defined(NONE)", "0", "010", "0x10L", "true"]
SIGNS = ["&&", "||", "==", "!=", "<", ">=", "+", "-", "*", "&", "|", "^", "/ 3 +", "% 5 -"]
EXPRESSIONS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from(SIGNS), inner),
        st.builds("{}({})".format, st.sampled_from(["!", " -", "~", ""]), inner),
        st.builds("({} ? {} : {})".format, inner, inner, inner),
    ),
    max_leaves=6,
)
BLOCKS = st.recursive(
    st.sampled_from(["KERNEL\n", "#undef A\nKERNEL\n", "#undef B\n#define B 7\nKERNEL\n"]),
    lambda inner: st.builds(
        "#if {}\n{}#elif {}\n{}#else\n{}#endif\nKERNEL\n".format,
        *(EXPRESSIONS, inner, EXPRESSIONS, inner, inner),
    ),
    max_leaves=8,
)


@given(BLOCKS)
def test_conditionals_keep_what_the_c_preprocessor_keeps(registry, tmp_path_factory, block):
    numbers = iter(range(1000))
    text = "#define A 3\n#define B (A - 5)\n#define TWICE(x) (x + x)\n" + re.sub(
        "KERNEL", lambda _: KERNEL.replace(" k(", f" k{next(numbers)}("), block
    )
    path = tmp_path_factory.getbasetemp() / "random.cu"
    path.write_text(text)
    kept = set(re.findall(r"k\d+", cpp(text)))
    found = {
        each.name: each.available for each in scan_path(path, registry.classes["hopper"]).kernels
    }
    assert found == {name: name in kept for name in re.findall(r"k\d+", text)}


def test_macros_expand_as_in_the_c_preprocessor(tmp_path):
    text = """#define CAT(a, b) a ## b
#define XCAT(a, b) CAT(a, b)
#define N 4
#define STR(x) #x
#define SELF SELF + N
#define PING(x) PONG(x) + PING
#define PONG(x) PING(x)
#define CALL(f, ...) f(0 __VA_OPT__(,) __VA_ARGS__)
#define GNU(f, rest...) f(1, ## rest)
#define ALIAS CAT
#define NONE()
CAT(k, N) XCAT(k, N) CAT(, x) CAT(y, ) STR(N) SELF PING(1) CALL(g) CALL(g, (1, 2), N)
GNU(h, N) ALIAS(a,
 b) CAT NONE() XCAT(XCAT(a, b), c)
"""
    (tmp_path / "a.h").write_text(text)
    *defines, code = read_source(tmp_path / "a.h")
    assert all(isinstance(each, Directive) for each in defines)
    macros = Macros({each.tokens[0]: parse_define(each) for each in defines})
    expanded = [each for each in macros.expand_code(code.tokens) if isinstance(each, str)]
    assert expanded == tokenise(" ".join(cpp(text).split()))


def test_gb10_has_fp4_mma_kernels_that_hopper_compiles_out(met):
    def scanned(device):
        found = met("kernels", "scan", BUILT_IN, "--device", device, "--format", "json").json
        return {each["name"]: each for each in found["kernels"] if each["kind"] == "kernel"}

    gb10, h100 = scanned("gb10"), scanned("h100-sxm")
    fp4 = [name for name, each in gb10.items() if "mma_sync_nvf4" in each["instructions"]]
    assert len(fp4) >= 2
    assert {(gb10[name]["available"], h100[name]["available"]) for name in fp4} == {(True, False)}
