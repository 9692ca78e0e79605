import pytest
from msgspec.structs import replace

from met.errors import MetError
from met.hardware.cores import Multiprocessor
from met.hardware.device import Device
from met.kernelsim.kernel import simulate
from tests.kernelsim.dumps import POINTERS, load, ttgir

# With all four SMs busy, 4,096 bytes take 256 ns from DRAM and 64 ns from L2. An add takes 8 ns.
SM = Multiprocessor(
    clock_ghz=1, l2_bytes_per_cycle=64, l2_latency_ns=100, dram_latency_ns=100, warps=4
)
GPU = Device("toy", "hopper", "sm_90a", "wgmma", 4, 1024, 64, "", {"bf16": 4}, multiprocessor=SM)
TILE = "!ttg.memdesc<10x10xbf16, #shared>"
DOT = f"%d = ttng.warp_group_dot %c0, %c0, %c0 {{isAsync = true}} : {TILE} * {TILE}"


def run(*body, grid=(4,), args=None, device=GPU):
    return simulate(ttgir(*body), device, args, grid).analysis


@pytest.mark.parametrize(("blocks", "waves"), [(4, 1), (5, 2), (8, 2), (10**9, 250_000_000)])
def test_blocks_run_in_waves_and_totals_cover_the_grid(blocks, waves):
    found = run(load("%x"), grid=(blocks,))
    assert (found.total_ns, found.dma_bytes) == (waves * (1 + 256 + 100 + 8), blocks * 4096)


def test_a_tile_that_neighbours_share_comes_from_l2():
    assert run(load("%y")).stream("dma").busy_ns == 64
    assert run(load("%y"), grid=(2, 2)).stream("dma").busy_ns == 128
    assert run(load("%x")).stream("dma").busy_ns == 256


def test_blocks_on_one_sm_hide_each_others_latency():
    roomy = replace(GPU, multiprocessor=replace(SM, warps=8))
    assert run(load("%x"), grid=(8,), device=roomy).total_ns == 2 * (1 + 256 + 50 + 8)


def test_uneven_blocks_are_dealt_to_whichever_sm_is_free():
    triangle = ["scf.for %i = %c0 to %x step %c1 : i32 {", load("%x"), "}"]
    found = run(*triangle, grid=(8,))
    assert (found.dma_bytes, found.total_ns) == (28 * 4096, (3 + 7) * 365)


def test_an_early_return_and_a_false_mask_load_nothing():
    test = "%in = arith.cmpi slt, %x, %n : i32"
    early = [test, "cf.cond_br %in, ^bb2, ^bb1", "^bb1:", "tt.return", "^bb2:", load("%x")]
    masked = [test, "%m = tt.splat %in : i1 -> tensor<1024xi1>", load("%x", ", %m")]
    for body in (early, masked):
        assert run(*body, args={"n": 3}).dma_bytes == 3 * 4096
        assert run(*body).dma_bytes == 4 * 4096


def test_a_mask_that_is_false_only_in_part_counts_whole():
    lanes = "%r = tt.make_range {end = 1024 : i32, start = 0 : i32} : tensor<1024xi32>"
    mask = "%m = arith.cmpi sgt, %r, %c0 : tensor<1024xi32>"
    assert run(lanes, mask, load("%x", ", %m")).dma_bytes == 4 * 4096


@pytest.mark.parametrize(("pending", "stall_ns"), [(0, 228), (1, 164), (2, 0)])
def test_an_async_wait_lets_the_newest_groups_stay_pending(pending, stall_ns):
    group = [f"%t = ttg.async_copy_global_to_local %p, %c0 : {POINTERS}", "ttg.async_commit_group"]
    found = run(*group, *group, f"ttg.async_wait {{num = {pending} : i32}}")
    assert sum(stall.total_ns for stall in found.stalls if stall.line == 11) == stall_ns


def test_a_tma_copy_is_waited_for_through_its_barrier():
    def stall_ns(barrier):
        allocate = [f"%{name} = ttg.local_alloc : () -> {TILE}" for name in "ab"]
        copy = "ttng.async_tma_copy_global_to_local %p[%x] %c0, %a, %c1 : !ttg.memdesc<1024xf32>"
        return run(*allocate, copy, f"ttng.wait_barrier {barrier}, %c0 : {TILE}").dma_stall_ns

    assert (stall_ns("%a"), stall_ns("%b")) == (356, 0)


def test_an_asynchronous_matmul_runs_beside_compute():
    found = run(DOT.replace("10x10", "100x100"), "%e = math.exp %c0 : tensor<16000xf32>")
    assert (found.flops, found.total_ns, found.stall_ns) == (4 * 2 * 100**3, 2001, 1000)


def test_wgmma_on_a_gpu_without_it_is_refused():
    with pytest.raises(MetError, match="needs wgmma"):
        run(DOT, device=replace(GPU, mma_family="mma_sync"))
