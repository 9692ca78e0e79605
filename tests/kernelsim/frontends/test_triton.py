import pytest
from msgspec.structs import replace

from met.errors import MetError
from met.hardware.cores import Multiprocessor
from met.hardware.device import Device
from met.kernelsim.kernel import simulate
from tests.kernelsim.dumps import POINTERS, load, ttgir

# With all four SMs busy, 4,096 bytes take 256 ns from DRAM and 64 ns from L2. An add takes 8 ns.
SM = Multiprocessor(
    clock_ghz=1,
    l2_bytes_per_cycle=64,
    l2_latency_ns=100,
    dram_latency_ns=100,
    warps=4,
    launch_ns=0,
    barrier_cycles=0,
    matmul_latency_cycles=0,
    sustained_matmul=1,
    sustained_dram=1,
    dram_run_bytes=0,
)
GPU = Device("toy", "hopper", "sm_90a", "wgmma", 4, 1024, 64, "", {"bf16": 4}, multiprocessor=SM)
TILE = "!ttg.memdesc<10x10xbf16, #shared>"
SIDE = "!ttg.memdesc<128x128xbf16, #shared>"
DOT = (
    "%d = ttng.warp_group_dot %c0, %c0, %c0 {isAsync = true} : "
    f"{SIDE} * {SIDE} -> tensor<128x128xf32>"
)


def run(*body, grid=(4,), args=None, device=GPU):
    return simulate(ttgir(*body), device, args, grid).analysis


@pytest.mark.parametrize(("blocks", "waves"), [(4, 1), (8, 2), (10**9, 250_000_000)])
def test_blocks_run_in_waves_and_totals_cover_the_grid(blocks, waves):
    found = run(load("%x"), grid=(blocks,))
    assert (found.total_ns, found.dma_bytes) == (waves * (1 + 256 + 100 + 8), blocks * 4096)


def test_a_last_wave_that_is_part_full_has_more_of_the_bandwidth():
    assert run(load("%x"), grid=(5,)).stream("dma").busy_ns == 5 * 4096 / 64


def test_a_tile_that_neighbours_share_comes_from_l2():
    assert run(load("%y")).stream("dma").busy_ns == 64
    assert run(load("%y"), grid=(2, 2)).stream("dma").busy_ns == 128
    assert run(load("%x")).stream("dma").busy_ns == 256


def test_blocks_on_one_sm_hide_each_others_latency():
    roomy = replace(GPU, multiprocessor=replace(SM, warps=8))
    # The second copy follows the first at once, so only its own latency and add are left.
    assert run(load("%x"), grid=(8,), device=roomy).total_ns == 1 + 2 * 256 + 100 + 8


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
    alone = run(DOT)
    assert (alone.flops, alone.total_ns) == (4 * 2 * 128**3, 4195 + 1)  # 1,000 FLOPs a ns
    assert run(DOT, "%e = math.exp %c0 : tensor<16000xf32>").total_ns == alone.total_ns
    assert run(DOT, "%e = math.exp %c0 : tensor<64000xf32>").total_ns > alone.total_ns


def test_wgmma_on_a_gpu_without_it_is_refused():
    with pytest.raises(MetError, match="needs wgmma"):
        run(DOT, device=replace(GPU, mma_family="mma_sync"))


def strided(stride):
    return f"""%r = tt.make_range {{end = 1024 : i32, start = 0 : i32}} : tensor<1024xi32>
%s = {stride} tensor<1024xi32>
%o = arith.muli %r, %s : tensor<1024xi32>
%ps = tt.splat %p : !tt.ptr<f32> -> {POINTERS}
%q = tt.addptr %ps, %o : {POINTERS}, tensor<1024xi32>
%v = tt.load %q : {POINTERS}"""


@pytest.mark.parametrize(("stride", "times"), [(1, 1), (2, 2), (8, 8), (1000, 8)])
def test_a_strided_load_moves_whole_sectors(stride, times):
    fixed = run(strided(f"arith.constant dense<{stride}> :"))
    given = run(strided("tt.splat %n : i32 ->"), args={"n": stride})
    assert fixed.stream("dma").busy_ns == given.stream("dma").busy_ns == 64 * times
    assert fixed.loaded_bytes == 4 * 4096


def test_a_tile_stays_in_l2_from_wave_to_wave_if_l2_is_large_enough():
    def dram_ns(l2_mb):
        found = run(load("%x"), grid=(4, 4), device=replace(GPU, l2_mb=l2_mb))
        return next(unit.busy_ns for unit in found.units if unit.unit == "dram")

    assert (dram_ns(1), dram_ns(0.01)) == (256, 4 * 256)


def test_each_block_reads_its_own_length_from_memory():
    body = [
        "%at = tt.addptr %p, %x : !tt.ptr<i32>, i32",
        "%length = tt.load %at : !tt.ptr<i32>",
        *("scf.for %i = %c0 to %length step %c1 : i32 {", load("%x"), "}"),
    ]

    def tiles(**args):
        return run(*body, args=args).loaded_bytes // 4096

    assert tiles(p=5) == 20
    assert tiles(**{"p[1]": 9, "p": 1}) == 12
    assert tiles(**{"p[0]": 2, "p[1]": 4}) == 2 + 4 + 3 + 3
    with pytest.raises(MetError) as raised:
        tiles()
    assert "--arg p=N" in raised.value.fix


@pytest.mark.parametrize(
    ("body", "grid", "code"),
    [
        ("%a = ttg.local_alloc : () -> !ttg.memdesc<164x1024xi8>", (1,), "shared_memory_limit"),
        ("%a = ttng.tmem_alloc : () -> !ttg.memdesc<128x513xf32>", (1,), "tensor_memory_limit"),
        ("%a = arith.addi %c0, %c0 : i32", (1, 65536), "grid_limit"),
    ],
)
def test_a_kernel_just_past_a_limit_cannot_launch_and_has_no_time(body, grid, code):
    device = replace(GPU, multiprocessor=replace(SM, tensor_memory_kib=256))
    use = "ttg.local_dealloc %a : i32"
    past = simulate(ttgir(body, use), device, grid=grid)
    assert (past.launchable, past.total_ns, past.findings[0].code) == (False, None, code)
    body = body.replace("164", "163").replace("513", "512")
    assert simulate(ttgir(body, use), device, grid=[min(n, 65535) for n in grid]).launchable


def test_buffers_that_are_never_live_together_share_memory():
    allocate = [f"%{name} = ttg.local_alloc : () -> !ttg.memdesc<100x1024xi8>" for name in "ab"]
    free = [f"ttg.local_dealloc %{name} : i32" for name in "ab"]
    in_turn = ttgir(allocate[0], free[0], allocate[1], free[1])
    assert simulate(in_turn, GPU, grid=(1,)).launchable
    assert simulate(ttgir(*allocate, *free), GPU, grid=(1,)).launchable is False
    convert = "%v = ttg.convert_layout %c0 : tensor<65536xf16> -> tensor<65536xf16>"
    assert simulate(ttgir(allocate[0], convert, free[0]), GPU, grid=(1,)).launchable is None


def test_a_gpu_with_no_known_limits_leaves_the_launch_unknown():
    assert simulate(ttgir(), replace(GPU, multiprocessor=None), grid=(1,)).launchable is None


def specialised(arrives):
    """A partition copies 4,096 bytes, and the default warps wait for them and then add."""
    barrier = "!ttg.memdesc<1xi64>"
    return ttgir(
        f"%b = ttg.local_alloc : () -> {barrier}",
        f"ttng.init_barrier %b, 1 : {barrier}",
        "ttg.warp_specialize(%b, %p, %x, %c1)",
        "default {",
        f"ttng.wait_barrier %b, %c0 : {barrier}",
        "%u = arith.addf %c0, %c0 : tensor<1024xf32>",
        "ttg.warp_yield",
        "}",
        f"partition0(%m: {barrier}, %d: i32, %at: i32, %on: i1) num_warps(1) {{",
        f"ttng.barrier_expect %m, 4096, %on : {barrier}" if arrives else "",
        "ttng.async_tma_copy_global_to_local %d[%at] %m, %m, %on : !ttg.memdesc<1024xf32>",
        "ttg.warp_return",
        "} : () -> ()",
    )


def test_a_partition_waits_for_the_copy_that_another_makes():
    result = simulate(specialised(arrives=True), GPU, grid=(4,))
    assert (result.total_ns, result.findings) == (256 + 100 + 1 + 8, ())
    unmet = simulate(specialised(arrives=False), GPU, grid=(4,))
    assert [finding.code for finding in unmet.findings] == ["barrier_unmet"]
