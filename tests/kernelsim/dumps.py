"""Small dumps written for the tests, and a device whose round figures can be worked by hand."""

from msgspec.structs import replace

from met.hardware.cores import TensorCore
from met.hardware.device import Device
from met.kernelsim.kernel import simulate
from met.timeline.events import unrolled

# One cycle is 1 ns. A register takes 1 ns to load, store or add, and 64 ns to copy.
CORE = TensorCore(
    clock_ghz=1.0,
    vmem_mib=1,
    mxus=1,
    mxu_width=128,
    mxu_latency_cycles=100,
    vector_slots=1,
    load_slots=1,
    store_slots=1,
    xlu_slots=1,
    scalar_slots=1,
    latch_cycles=0,
    window_cycles=0,
    dma_latency_cycles=0,
)
TOY = Device("toy", "tpu-v4", "tpu_v4", "mxu", 1, 1024, 64, "test", {"bf16": 32.768})
REGISTER_BYTES = 4096

HBM = "memref<8x128xf32, #tpu.memory_space<any>>"
VMEM = "memref<8x128xf32, #tpu.memory_space<vmem>>"
SMEM = "memref<4xi32, #tpu.memory_space<smem>>"
SEM = "memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>"
SEMS = "memref<8x!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>"


def toy(**costs):
    return replace(TOY, tensor_core=replace(CORE, **costs))


def mosaic(*body):
    """A kernel with no windows: `%a` and `%b` are semaphores, and `%cN` is the constant N."""
    constants = [f"%c{n} = arith.constant {n} : i32" for n in range(9)]
    return "\n".join(
        [
            "module {",
            f"func.func @k(%hbm: {HBM}, %v: {VMEM}, %a: {SEM}, %b: {SEM}, %sems: {SEMS}, "
            f"%s: {SMEM}) attributes {{scratch_operands = 5 : i64}} {{",
            *constants,
            *body,
            "return",
            "}",
            "}",
        ]
    )


def start(sem="%a"):
    return (
        f"tpu.enqueue_dma source(%hbm : {HBM}) target(%v : {VMEM}) target_semaphore({sem} : {SEM})"
    )


def wait(sem="%a"):
    return f"tpu.wait_dma2 semaphore({sem} : {SEM}) src(%hbm : {HBM}) dst(%v : {VMEM})"


def work(ns):
    return f"%w = tpu.iota : vector<{8 * ns}x128xi32>"


def matmul(rows):
    """One ns a row, and 2 x 128 x 128 FLOPs."""
    types = f"vector<{rows}x128xbf16>, vector<128x128xbf16> -> vector<{rows}x128xf32>"
    return f"%m = tpu.matmul %c0, %c0 : {types}"


def loop(trips, *body, index="%i"):
    bound = f"{index}_trips = arith.constant {trips} : i32"
    return "\n".join(
        [bound, f"scf.for {index} = %c0 to {index}_trips step %c1 : i32 {{", *body, "}"]
    )


def run(*body, args=None, **costs):
    return simulate(mosaic(*body), toy(**costs), args)


def events(tree):
    return [(event.kind, at, event.duration_ns) for event, at in unrolled(tree)]


def windowed(grid, index_map, mode="", prefetch=False):
    """Each step reads a register, works for 100 ns and writes one. The output follows `%i`."""
    table = f"%t: {SMEM}, " if prefetch else ""
    window = "{{{}transform_indices = @{}, window_bounds = array<i64: 8, 128>}}"
    indices = f"%i: i32, %j: i32, {table}".rstrip(", ")
    return f"""module {{
func.func @k(%i: i32, %j: i32, {table}%x: {VMEM}, %y: {VMEM}) attributes {{
    iteration_bounds = array<i64: {grid}>, scalar_prefetch = {int(prefetch)} : i64,
    window_params = [{window.format(mode, "in")}, {window.format("", "out")}]}} {{
  {work(100)}
  tpu.vector_store %y[%i, %i], %w : {VMEM}, vector<8x128xf32>,
  return
}}
func.func @in({indices}) -> (i32, i32) {{
  {index_map}
}}
func.func @out({indices}) -> (i32, i32) {{
  return %i, %i : i32, i32
}}
}}"""


POINTERS = "tensor<1024x!tt.ptr<f32>>"


def ttgir(*body):
    """`%x` and `%y` are the block's ids, and `%p` is a pointer."""
    return "\n".join(
        [
            'module attributes {"ttg.num-warps" = 4 : i32, ttg.target = "cuda:90"} {',
            "tt.func public @k(%p: !tt.ptr<f32>, %n: i32) {",
            "%c0 = arith.constant 0 : i32",
            "%c1 = arith.constant 1 : i32",
            "%x = tt.get_program_id x : i32",
            "%y = tt.get_program_id y : i32",
            *body,
            "tt.return",
            "}",
            "}",
        ]
    )


def load(offset, mask=""):
    """4,096 bytes, which are then used."""
    return f"""%q = tt.addptr %p, {offset} : !tt.ptr<f32>, i32
%qs = tt.splat %q : !tt.ptr<f32> -> {POINTERS}
%v = tt.load %qs{mask} : {POINTERS}
%u = arith.addf %v, %v : tensor<1024xf32>"""
