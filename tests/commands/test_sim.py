import gzip
import json

import pytest

from met.commands.sim import command
from tests.kernelsim.dumps import SMEM, load, mosaic, start, ttgir, wait

KERNEL = mosaic(
    f"%0 = memref.load %s[%c0] : {SMEM}",
    *("scf.for %i = %c0 to %0 step %c1 : i32 {", start(), wait(), "tpu.novel %i : i32", "}"),
)
ON_TPU = ("--device", "tpu-v5e")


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
        (ttgir(), ("--device", "h100-sxm", "--grid", "0,4"), "above zero"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_bad_input_exits_2_with_its_cause(sim, content, options, words):
    assert sim(content, *options).refused(words)


def test_size_limits_hold_for_plain_and_unpacked_text(sim, monkeypatch):
    monkeypatch.setattr(command, "MAX_DUMP_BYTES", 1 << 20)
    big = KERNEL.encode() + b"\n" * (1 << 20)
    assert sim(big, *ON_TPU).refused("larger than the limit")
    assert sim(gzip.compress(big), *ON_TPU).refused("unpacks to more")


@pytest.mark.parametrize(("chip", "device"), [("v5e", "tpu-v6e"), ("v7x", "tpu-v4")])
def test_llo_for_the_other_mxu_family_is_refused(met, shared, chip, device):
    path = shared / "kernel-ir" / chip / "dma_double.llo.mlir"
    assert met("sim", path, "--device", device).refused("MXUs", chip)
