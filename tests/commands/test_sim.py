import gzip
import json
from pathlib import Path

import pytest

from met.commands.sim import dumps
from tests.kernelsim.dumps import SMEM, load, mosaic, start, ttgir, wait

KERNEL = mosaic(
    f"%0 = memref.load %s[%c0] : {SMEM}",
    *("scf.for %i = %c0 to %0 step %c1 : i32 {", start(), wait(), "tpu.novel %i : i32", "}"),
)
ON_TPU = ("--device", "tpu-v5e")
ON_GPU = ("--device", "h100-sxm", "--grid")


@pytest.fixture
def sim(met, tmp_path):
    def run(content, *options):
        path = tmp_path / "kernel.mlir"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return met("sim", path, *options)

    return run


@pytest.mark.parametrize(
    "content",
    [KERNEL, gzip.compress(KERNEL.encode()), KERNEL.replace("\n", "\r\n").encode("utf-16")],
    ids=["plain", "gzip", "windows"],
)
@pytest.mark.parametrize("arg", ["0=1000", "%0 = 1,000"])
def test_json_has_the_contracts_keys(sim, content, arg):
    found = sim(content, *ON_TPU, "--arg", arg, "--format", "json").json
    assert (found["flops"], found["dma_bytes"]) == (0, 1000 * 4096)
    assert found["unknown_ops"] == ["tpu.novel"]
    assert 0 < found["stall_ns"] < found["total_ns"] == found["tree"]["duration_ns"]


def test_the_summary_tree_and_csv_say_where_it_waits(sim):
    def text(form):
        return sim(KERNEL, *ON_TPU, "--arg", "0=1000", "--format", form).out

    assert "bound by waiting for copies" in text("table")
    assert "tpu.novel (1)" in text("table")
    assert "for, 1,000 trips (line 13)" in text("tree")
    assert text("tree").count("\n") < 80
    assert text("csv").splitlines()[1].startswith("DMA_STALL,compute,dma,copy from %hbm,15,,1000,")


def test_a_trace_is_written_but_never_over_the_dump(sim, tmp_path):
    options = (*ON_TPU, "--arg", "0=2", "--trace")
    assert sim(KERNEL, *options, tmp_path / "trace.json").code == 0
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sim(KERNEL, *options, tmp_path / "kernel.mlir").refused("different files")
    assert (tmp_path / "kernel.mlir").read_text() == KERNEL


@pytest.mark.parametrize("grid", ["3,2", "3x2", "(3, 2, 1)"])
def test_a_grid_is_read_as_people_write_it(sim, grid):
    outcome = sim(ttgir(load("%x")), "--device", "h100-sxm", "--grid", grid, "--format", "json")
    assert outcome.json["dma_bytes"] == 6 * 4096


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("", ON_TPU, "is empty"),
        (KERNEL[:-4], ON_TPU, "truncated"),
        (gzip.compress(KERNEL.encode())[:-20], ON_TPU, "truncated"),
        ("import jax\n", ON_TPU, "not MLIR"),
        (b"ML\xefR\0", ON_TPU, "bytecode"),
        (KERNEL, ON_TPU, "pass --arg %0=N"),
        (KERNEL, (*ON_TPU, "--arg", "0=many"), "whole number"),
        (KERNEL, (*ON_TPU, "--arg", "0=1", "--arg", "%0=2"), "two values"),
        (KERNEL, ("--device", "h100-sxm"), "is not a TPU"),
        (ttgir(), (*ON_TPU, "--grid", "1"), "is not a GPU"),
        (ttgir(), ("--device", "h100-sxm"), "--grid"),
        (ttgir(f"%v = tt.load %p : tensor<{2**70}xf32>"), (*ON_GPU, "1"), "kernel.mlir:7"),
        (ttgir(), ("--device", "h100-sxm", "--grid", "0,4"), "above zero"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_bad_input_exits_2_with_its_cause(sim, content, options, words):
    assert sim(content, *options).refused(words)


def test_size_limits_hold_for_plain_and_unpacked_text(sim, monkeypatch):
    monkeypatch.setattr(dumps, "MAX_DUMP_BYTES", 1 << 20)
    big = KERNEL.encode() + b"\n" * (1 << 20)
    assert sim(big, *ON_TPU).refused("larger than the limit")
    assert sim(gzip.compress(big), *ON_TPU).refused("unpacks to more")


@pytest.mark.parametrize(("chip", "device"), [("v5e", "tpu-v6e"), ("v7x", "tpu-v4")])
def test_llo_for_the_other_mxu_family_is_refused(met, shared, chip, device):
    path = shared / "kernel-ir" / chip / "dma_double.llo.mlir"
    assert met("sim", path, "--device", device).refused("MXUs", chip)


def test_what_a_program_printed_around_the_module_is_skipped(sim):
    printed = f"The kernel jaxpr:\n{{ lambda ; a:i32[]. let\n  in () }}\n\n{KERNEL}\nDone in 3 s\n"
    found = sim(printed, *ON_TPU, "--arg", "0=2", "--format", "json").json
    assert found["dma_bytes"] == 2 * 4096
    assert sim(printed, *ON_TPU).refused("kernel.mlir:17")
    assert sim(printed + KERNEL, *ON_TPU).refused("Fix:")


def test_one_error_names_every_operand_that_steers_the_kernel(sim):
    kernel = mosaic(
        *(f"%{name}0 = memref.load %{name}[%c0] : {SMEM}" for name in "stu"),
        "%first = arith.cmpi ne, %t0, %c0 : i32",
        *("scf.for %i = %c0 to %s0 step %c1 : i32 {", "scf.if %first {", start(), "}", wait(), "}"),
    )
    kernel = kernel.replace("@k(", f"@k(%t: {SMEM}, %u: {SMEM}, ").replace("= 5 :", "= 0 :")
    assert sim(kernel, *ON_TPU).refused("kernel: --arg t=N --arg s=N\n")
    assert sim(kernel, *ON_TPU, "--arg", "t=1", "--arg", "s=[2,0,0,0]", "--format", "json").json
    assert sim(kernel, *ON_TPU, "--arg", "t=0", "--arg", "s=2").refused("did not take the arm")


EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
LARGE, SMALL = EXAMPLES / "matmul.ttgir", EXAMPLES / "matmul_small.ttgir"
ON_H100 = ("--device", "h100-sxm", "--format", "json")


def test_a_gpus_time_is_that_of_its_timeline_and_lies_between_its_roofline_and_bound(met):
    found = met("sim", LARGE, "--grid", 1024, *ON_H100).json
    assert found["roofline_ns"] < found["total_ns"] < found["upper_ns"]
    assert (found["total_ns"], found["launchable"]) == (found["tree"]["duration_ns"], True)
    elsewhere = met("sim", LARGE, "--grid", 1024, "--device", "h20", "--format", "json").json
    assert "outside_fit" in [finding["code"] for finding in elsewhere["findings"]]


def test_dumps_are_ranked_and_one_that_cannot_launch_comes_last(met, tmp_path):
    huge = tmp_path / "huge.ttgir"
    huge.write_text(LARGE.read_text().replace("memdesc<4x", "memdesc<9x"))
    grids = ("--grid", 1024, "--grid", 4096, "--grid", 1024)
    ranking = met("sim", huge, SMALL, LARGE, *grids, *ON_H100).json["ranking"]
    found = [(row["rank"], Path(row["file"])) for row in ranking]
    assert found == [(1, LARGE), (2, SMALL), (None, huge)]
    assert met("sim", huge, SMALL, *grids, *ON_H100).refused("3 times, for 2 files")
    for format in ("table", "tree", "html"):
        shown = met("sim", huge, "--grid", 1, "--device", "h100-sxm", "--format", format)
        assert "cannot launch" in shown.out


def test_a_fit_on_a_teams_timings_moves_the_times_in_its_tree(met, tmp_path, monkeypatch):
    def total_us(path, grid):
        return met("sim", path, "--grid", grid, *ON_H100).json["total_ns"] / 1e3

    monkeypatch.chdir(tmp_path)
    met("init")
    before_us = total_us(LARGE, 896)
    runs = [(path, grid) for path in (LARGE, SMALL) for grid in (256, 512, 768, 1024)]
    rows = [f"{path};{grid};{1.5 * total_us(path, grid):.0f}\r\n" for path, grid in runs]
    Path("times.csv").write_text("\ufeffFile;Grid;Measured_us\r\n" + "".join(rows))
    (fitted,) = met("sim", "times.csv", "--fit", "kernels", *ON_H100).json["fits"]
    assert fitted["left_out_error"] < 0.1
    assert total_us(LARGE, 896) == pytest.approx(1.5 * before_us, rel=0.1)
    assert met("sim", LARGE, "--grid", 1, "--fit", "kernels", *ON_H100).refused("no measured time")
    Path("kernels/calibration/sim.json").write_text('{"schema": 2}')
    assert met("sim", LARGE, "--grid", 1, *ON_H100).refused("sim.json")
