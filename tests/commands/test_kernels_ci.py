"""The scan as a guard in CI: many targets, the committed table, and the build's own commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = (Path(__file__).resolve().parents[2] / "examples/fp8_quantise.cu").read_text()
FALLBACK = SOURCE.replace("#endif", "#else\n  out[0] = 0;\n#endif")
SCAN = ("kernels", "scan", "csrc")
TABLE = """# met kernels scan, schema 1
sm_75    sm_80    sm_89    name
no       no       yes      q.cu: quantise_fp8
-        -        yes      q.cu: quantise_fp8 uses cvt_e4m3
error    yes      yes      q.cu: sum_warp
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("csrc").mkdir()
    Path("csrc/q.cu").write_text(SOURCE)
    return Path("csrc/q.cu")


def answers(outcome, name="quantise_fp8"):
    rows = outcome.json["kernels"]
    return {row["device"] or row["arch"]: row["available"] for row in rows if row["name"] == name}


def test_every_device_and_arch_is_answered(met, source):
    flags = ("--device", "t4", "--device", "l4", "--device", "sm_90", "--arch", "8.6,sm_100f")
    outcome = met(*SCAN, *flags, "--format", "json")
    assert answers(outcome) == {
        "t4": False,
        "l4": True,
        "sm_90": True,
        "sm_86": False,
        "sm_100f": True,
    }
    assert "q.cu: sum_warp on t4: line 15: uses __reduce_add_sync" in met(*SCAN, *flags).out
    assert met(*SCAN, "--arch", "hopper").refused("--arch", "not an arch")
    assert met(*SCAN).refused("--device", "--arch")


def test_sm_90_is_not_sm_90a(met, source):
    source.write_text('__global__ void k() { asm("wgmma.fence.sync.aligned;"); }')
    outcome = met(*SCAN, "--arch", "sm_90,sm_90a", "--format", "json")
    assert answers(outcome, "k") == {"sm_90": False, "sm_90a": True}


def test_the_table_holds_answers_alone_and_names_its_own_targets(met, source):
    assert met(*SCAN, "--arch", "sm_75,sm_80,sm_89", "--out", "t.txt").code == 0
    assert Path("t.txt").read_text() == TABLE
    source.write_text("\n\n" + SOURCE)
    Path("t.txt").write_bytes(TABLE.replace("\n", "\r\n\r\n").encode("utf-16"))
    assert met(*SCAN, "--check", "t.txt").code == 0


@pytest.mark.parametrize("format", ["table", "json"])
@pytest.mark.parametrize(
    ("text", "old", "new", "words"),
    [
        (SOURCE, ">= 890", ">= 900", ("quantise_fp8 on sm_89: yes -> no", ">= 900` (q.cu:6)")),
        (SOURCE, ">= 890", ">= 800", ("on sm_80: no -> error", "cvt_e4m3, which sm_80 lacks")),
        (FALLBACK, ">= 890", ">= 900", ("uses cvt_e4m3 on sm_89: yes -> absent", "no longer")),
        (SOURCE, "sum_warp", "add", ("sum_warp on sm_80: yes -> absent", "absent -> yes")),
    ],
)
def test_check_says_what_changed_and_why(met, source, format, text, old, new, words):
    source.write_text(text)
    met(*SCAN, "--arch", "sm_80,sm_89", "--out", "t", "--format", format)
    committed = Path("t").read_bytes()
    assert met(*SCAN, "--check", "t").code == 0
    source.write_text(text.replace(old, new))
    outcome = met(*SCAN, "--check", "t")
    assert (outcome.code, [word for word in words if word not in outcome.out]) == (1, [])
    assert Path("t").read_bytes() == committed


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TABLE.replace("schema 1", "schema 2"), ("schema 2", "upgrade")),
        (TABLE + "<<<<<<< HEAD\n", ("t.txt:6", "3 answers")),
        ("", ("is not a table",)),
    ],
)
def test_a_broken_table_is_refused(met, source, text, words):
    Path("t.txt").write_text(text)
    assert met(*SCAN, "--check", "t.txt").refused(*words)
    assert met(*SCAN, "--check", "gone.txt").refused("--out")
    assert met(*SCAN, "--check", "t.txt", "--out", "t.txt").refused("--check reads")


def test_the_script_from_init_fails_once_a_guard_breaks(met, source):
    def script():
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = ["sh", "ci/met-check.sh"]
        return subprocess.run(
            command, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )

    assert met("init").code == met("circuit", "matrix").code == script().returncode == 0
    source.write_text(SOURCE.replace(">= 890", ">= 800"))
    done = script()
    assert (done.returncode, "quantise_fp8 on sm_80: no -> error" in done.stdout) == (1, True)


def test_compile_commands_give_macros_includes_and_archs(met, source):
    Path("build/inc").mkdir(parents=True)
    Path("build/inc/config.h").write_text("#define LEAST 890\n")
    Path("build/flags.rsp").write_text('-I"inc" -DFP8=1')
    source.write_text("#include <config.h>\n" + SOURCE.replace(">= 890", ">= LEAST && FP8"))
    Path("csrc/left_out.cu").write_text("__global__ void other(int* p) { *p = 1; }")

    def scan(codes, *flags):
        command = f"nvcc --options-file flags.rsp {codes} -c ../csrc/q.cu"
        entry = {"directory": "build", "file": "../csrc/q.cu", "command": command}
        Path("cc.json").write_text(json.dumps([entry]))
        return met(*SCAN, "--compile-commands", "cc.json", "--format", "json", *flags)

    two = '-gencode arch=compute_80,code=sm_80 "--generate-code=arch=compute_90,code=[sm_90]"'
    assert answers(scan(two)) == {"sm_80": False, "sm_90": True}
    assert answers(scan(two), "other") == {"sm_80": None, "sm_90": None}
    # An L4 has FP8, but runs the cubin of sm_80. A B200 has no image until there is PTX.
    devices = ("--device", "l4", "--device", "b200")
    assert answers(scan(two, *devices)) == {"l4": False, "b200": False}
    assert answers(scan("-arch=sm_89", *devices)) == {"l4": True, "b200": True}
    assert scan('"').refused("cc.json", "[0]")
    Path("cc.json").write_text("[]")
    assert met(*SCAN, "--compile-commands", "cc.json").refused("none of the files")
