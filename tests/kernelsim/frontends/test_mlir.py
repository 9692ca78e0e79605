import pytest

from met.errors import MetError
from met.kernelsim.kernel import simulate
from tests.kernelsim.dumps import HBM, SEM, VMEM, loop, matmul, mosaic, run, start, toy, wait, work

PLAIN = mosaic(loop(3, start(), wait(), matmul(16)))


def totals(text):
    found = simulate(text, toy()).analysis
    return found.total_ns, found.flops, found.dma_bytes


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (" target(", "\n    target("),
        (" : vector<16", "\n    : vector<16"),
        ("%m = ", "%m =\n  "),
        ("attributes {", "attributes {\n  "),
        ("module {", '// -----// IR Dump //----- //\n\nmodule @"a//b" { // why'),
        ("xf32>\n", 'xf32> loc("odd ) { name"("/a/k.py":7:1))\n'),
    ],
)
def test_wrapped_commented_and_located_ops_read_the_same(old, new):
    assert old in PLAIN
    assert totals(PLAIN.replace(old, new)) == totals(PLAIN) == (3 * 181, 3 * 16 * 2**15, 3 * 4096)


def test_the_generic_form_reads_the_same():
    generic = f""""builtin.module"() ({{
      "func.func"() <{{sym_name = "k"}}> ({{
      ^bb0(%hbm: {HBM}, %v: {VMEM}, %a: {SEM}):
        %c0 = "arith.constant"() <{{value = 0 : i32}}> : () -> i32
        %c1 = "arith.constant"() <{{value = 1 : i32}}> : () -> i32
        %c3 = "arith.constant"() <{{value = 3 : i32}}> : () -> i32
        "scf.for"(%c0, %c3, %c1) ({{
        ^bb0(%i: i32):
          "tpu.enqueue_dma"(%hbm, %v, %a) : ({HBM}, {VMEM}, {SEM}) -> ()
          "tpu.wait_dma2"(%a, %hbm, %v) : ({SEM}, {HBM}, {VMEM}) -> ()
          {matmul(16)}
          "scf.yield"() : () -> ()
        }}) : (i32, i32, i32) -> ()
        "func.return"() : () -> ()
      }}) {{scratch_operands = 2 : i64}} : () -> ()
    }}) : () -> ()"""
    assert totals(generic) == totals(PLAIN)


def test_a_stall_names_its_source_line_through_aliases():
    aliases = '\n#loc1 = loc("/home/me/k.py":7:1)\n#loc2 = loc("wait"(#loc1))'
    result = simulate(mosaic(start(), wait() + " loc(#loc2)") + aliases, toy())
    assert [stall.source for stall in result.analysis.stalls] == ["k.py:7"]


def test_a_file_cut_anywhere_is_refused():
    for end in range(0, len(PLAIN), 7):
        with pytest.raises(MetError):
            simulate(PLAIN[:end], toy())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PLAIN + "\n" + PLAIN, "more than one dump"),
        (PLAIN + "\n}", "not MLIR"),
        ("module {\nfunc.func @f() {\nreturn\n}\n}", "unknown dialect"),
        ("module {\ntt.func @f() {\ntt.return\n}\n}", "ttgir"),
        (mosaic("%x = arith.addi %c0, %gone : i32"), "%gone is used and never defined"),
        (mosaic("%x = arith.addi %c0 : i32"), "operands and types"),
        (mosaic("func.call @k(%hbm, %v, %a, %b, %sems, %s) : () -> ()"), "calls itself"),
        (mosaic(*["scf.if %c1 {"] * 40, *["}"] * 40), "limit of 32 levels"),
        (mosaic(start() + f" source_semaphore(%b : {SEM})"), "another core"),
    ],
    ids=lambda each: each[:24],
)
def test_a_bad_dump_is_refused_with_its_cause(text, cause):
    with pytest.raises(MetError, match=cause):
        simulate(text, toy())


def test_an_unknown_op_is_listed_and_is_not_free():
    result = run("%x = tpu.novel %c0 : vector<80x128xf32>", "tpu.other %c0 : i32")
    assert result.unknown_ops == {"tpu.novel": 1, "tpu.other": 1}
    assert result.analysis.total_ns == 10
    assert run(work(10)).unknown_ops == {}


def test_a_copy_sized_at_run_time_takes_its_size_from_the_slice():
    rows = "memref<?x128xf32, #tpu.memory_space<any>>"
    body = [
        f"%part = tpu.memref_slice %hbm[%c0, %c0] <%c3> : {HBM} -> {rows}",
        f"tpu.enqueue_dma source(%part : {rows}) target(%v : {rows}) target_semaphore(%a : {SEM})",
    ]
    assert run(*body).analysis.dma_bytes == 3 * 128 * 4
