import re
import shutil

import pytest

from met.cuda.compiler import find_compiler
from met.errors import MetError
from met.hardware.device import DeviceClass
from met.tree import BUILT_IN

FP4_KERNEL = """__global__ void fp4(float* d, unsigned a) {
  asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X"
      ".f32.e2m1.e2m1.f32.ue4m3 {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, {%0,%1,%2,%3},"
      " %4, {0, 0}, %4, {0, 0};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a));
}
"""
GUARDED = f"#ifndef MET_NO_FP4_MMA\n{FP4_KERNEL}#endif\n"
RULES = """schema = 1
extends = "vllm"

[[rule]]
id = "ours"
op = "linear"
family = "nvfp4"
kernel = "ours"
why = "it is ours"
source = "fp4.cu"
symbol = "fp4"
guard = "MET_NO_FP4_MMA"
"""
RULE_FILE, SOURCE = "engines/team/KERNEL_FAMILIES.toml", "engines/team/fp4.cu"
# The rows of the measured table, in its order.
INSTRUCTIONS = [
    *(f"mma_sync_{each}" for each in ("f16", "bf16", "e4m3", "s8", "s8_m8", "s4")),
    *(f"mma_sync_{each}" for each in ("f8f6f4", "mxf8f6f4", "nvf4")),
    *("wgmma", "tcgen05", "tcgen05_nvf4", "tcgen05_i8", "cvt_e4m3", "cvt_e2m1"),
]


@pytest.fixture
def check(met, tmp_path, monkeypatch):
    """Check a team's tree, over a built-in one that is cut down to keep the test quick."""
    small = tmp_path / "built-in"
    others = [it.name for it in (BUILT_IN / "engines").iterdir() if it.name != "vllm"]
    shutil.copytree(BUILT_IN, small, ignore=shutil.ignore_patterns(*others, "qwen*", "models"))
    monkeypatch.setattr("met.tree.BUILT_IN", small)

    def run(files, *flags):
        for name, text in ({"DEVICES.toml": "schema = 1\n"} | files).items():
            (tmp_path / "kernels" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "kernels" / name).write_text(text)
        return met("kernels", "check", "--tree", tmp_path / "kernels", *flags)

    return run


def needs_nvcc():
    try:
        return find_compiler()
    except MetError:
        pytest.skip("needs nvcc, on the PATH or from the `cuda` extra")


def test_the_built_in_tree_has_no_contradiction(met):
    outcome = met("kernels", "check", "--format", "json")
    assert (outcome.code, outcome.json["findings"]) == (0, [])
    assert outcome.json["checked"]["sources"] >= 9


def test_an_h100_that_claims_nvfp4_is_named(check):
    claim = 'schema = 1\n\n[[device]]\nid = "h100-sxm"\npeak_tflops = { nvfp4 = 3958 }\n'
    outcome = check({"DEVICES.toml": claim})
    assert outcome.code == 1
    assert "DEVICES.toml:4: h100-sxm: claims a peak for nvfp4" in outcome.out
    outcome = check({"DEVICES.toml": claim + 'mma_family = "mma_sync"\n'})
    assert outcome.code == 1
    assert (
        "h100-sxm: claims mma_sync_nvf4, which contradicts the build of class hopper" in outcome.out
    )
    assert "h200" not in outcome.out


def test_a_broken_class_chain_names_its_devices(check):
    outcome = check({"hopper/HARDWARE.toml": 'schema = 1\nparent = "adda"\n'})
    assert outcome.code == 1
    assert "hopper/HARDWARE.toml:2: h100-sxm, " in outcome.out


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({SOURCE: FP4_KERNEL}, ("h100-sxm", "fp4 is not guarded", "#ifndef MET_NO_FP4_MMA")),
        ({SOURCE: GUARDED.replace("void fp4", "void fp4s")}, ("no kernel 'fp4'", "fp4s?")),
        (
            {SOURCE: GUARDED.replace("#ifndef MET_NO_FP4_MMA", "#if __CUDA_ARCH__ == 1200")},
            ("gb10: rule ours names fp4, which cannot run",),
        ),
        (
            {SOURCE: f"#include <theirs.h>\n#if THEIRS\n{GUARDED}#endif\n"},
            ("gb10", "may not exist", "theirs.h"),
        ),
        (
            {RULE_FILE: RULES + RULES.split("\n\n")[1].replace('id = "ours"', 'id = "second"')},
            ("rule second: cannot be reached", "shadowed by ours"),
        ),
        ({"gb11/big/MODEL.toml": "schema = 1\n"}, ("class gb11", "gb10")),
    ],
)
def test_a_rule_or_source_that_lies_is_found(check, files, words):
    outcome = check({RULE_FILE: RULES, SOURCE: GUARDED} | files)
    assert outcome.code == 1
    assert [word for word in words if word not in outcome.out] == [], outcome.out


def test_the_same_tree_passes_while_it_tells_the_truth(check):
    assert check({RULE_FILE: RULES, SOURCE: GUARDED}).code == 0


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, ("KERNEL_FAMILIES.toml:5", "fp4.cu")),
        ({SOURCE: f'\n#include "gone.cuh"\n{GUARDED}'}, ("fp4.cu:2", "gone.cuh")),
        ({SOURCE: GUARDED.replace("#endif", "")}, ("fp4.cu:1", "never closed")),
    ],
)
def test_bad_input_is_named_with_file_and_line(check, files, words):
    assert check({RULE_FILE: RULES} | files).refused(*words)


def test_with_no_compiler_it_says_how_to_get_one(check, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("met.cuda.compiler.find_spec", lambda name: None)
    assert check({}, "--compile").refused("no nvcc", 'pip install ".[cuda]"')


def test_the_compiler_catches_a_removed_guard_and_a_class_that_lies(check, tmp_path, monkeypatch):
    needs_nvcc()
    monkeypatch.setattr("met.cuda.compiler.Compiler.disassemble", lambda *_: None)
    hopper = (
        'schema = 1\ninstructions = ["wgmma", "mma_sync_nvf4"]\nundefines = ["MET_NO_FP4_MMA"]\n'
    )
    files = {"hopper/HARDWARE.toml": hopper, "$(a) b.cu": GUARDED}
    assert "fp4 is not guarded" in check(files).out  # the table knows better than the class
    outcome = check(files, "--compile", "--format", "json")
    assert outcome.code == 1
    assert [(it["subject"][:8], it["file"]) for it in outcome.json["findings"]] == [
        ("h100-sxm", "$(a) b.cu"),
        ("h100-sxm", "hopper/HARDWARE.toml"),
        ("h100-sxm", "$(a) b.cu"),
    ]
    assert "ptxas rejects it" in outcome.out
    assert "with no nvdisasm" in outcome.json["notes"][0]
    assert "does not compile for sm_90a: ptxas: " in outcome.out
    assert str(tmp_path) not in outcome.out


def test_the_compiler_takes_includes_and_macros(check, tmp_path, monkeypatch):
    needs_nvcc()
    monkeypatch.setattr("met.cuda.claims.instruction_support", lambda *_: {})
    monkeypatch.setattr(DeviceClass, "nvcc_builds", property(lambda self: self.id == "hopper"))
    (tmp_path / "include/torch").mkdir(parents=True)
    (tmp_path / "include/torch/all.h").write_text("constexpr int kOne = ONE;\n")
    files = {"a.cu": "#include <torch/all.h>\n__global__ void k(int* p) { *p = kOne; }"}
    assert check(files, "--compile").refused("a.cu", "torch/all.h", "-I DIR")
    assert check(files, "--compile", "-I", tmp_path / "include").code == 1
    assert check(files, "--compile", "-I", tmp_path / "include", "-D", "ONE=1").code == 0


def test_a_reference_kernel_without_its_fp4_guard_does_not_compile(registry, tmp_path):
    compiler, hopper = needs_nvcc(), registry.classes["hopper"]
    source = shutil.copytree(BUILT_IN / "engines/reference", tmp_path / "copy") / "nvfp4_gemm.cu"
    assert compiler.compile(source, hopper.arch, hopper.macros).cubin
    source.write_text(source.read_text().replace("#ifndef MET_NO_FP4_MMA", "#if 1"))
    assert "nvfp4_gemm.cu" in compiler.compile(source, hopper.arch, hopper.macros).error


def test_ptxas_reproduces_the_measured_instruction_table(check, shared):
    compiler = needs_nvcc()
    section = (shared / "reference/devices.md").read_text().split("## 4.")[1].split("## 5.")[0]
    lines = [line for line in section.splitlines() if re.match(r"\| ", line)]
    header, *rows = [[cell.strip(" *") for cell in line.split("|")[2:-2]] for line in lines]
    words = (
        {"Y": "native", "E": "emulated"} if compiler.nvdisasm else dict.fromkeys("YE", "accepted")
    )
    expected = {
        f"sm_{arch}": {
            name: words.get(row[column], "rejected")
            for name, row in zip(INSTRUCTIONS, rows, strict=True)
        }
        for column, arch in enumerate(header)
    }
    outcome = check({}, "--compile", "--format", "json")
    assert (outcome.code, outcome.json["instructions"]) == (0, expected)
