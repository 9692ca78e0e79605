"""Compile kernels of our own with Triton, which needs no GPU, and keep what the tests need.

Each dump is stored with the shared memory, registers and spills that Triton and ptxas gave it.
Run it with `python -m tools.triton_dumps`, after `pip install triton==3.9.0`.
"""

# mypy: ignore-errors
# Triton reads the annotations of a kernel, so its arguments cannot have Python's.
import gzip
import json
import re
import subprocess
import tempfile
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "tests/kernelsim/triton_dumps.json.gz"
EXAMPLES = {"matmul_90_128x128x64_s4_w8": "matmul", "matmul_90_64x64x32_s2_w4": "matmul_small"}
SIZE = tl.constexpr(4096)


@triton.jit
def matmul(a, b, c, rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr):
    block = tl.program_id(0)
    m = block % (SIZE // rows) * rows + tl.arange(0, rows)[:, None]
    n = block // (SIZE // rows) * columns + tl.arange(0, columns)[None, :]
    left = a + m * SIZE + tl.arange(0, depth)[None, :]
    right = b + n * SIZE + tl.arange(0, depth)[:, None]
    total = tl.zeros((rows, columns), tl.float32)
    for _ in range(SIZE // depth):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += depth
        right += depth
    tl.store(c + m * SIZE + n, total.to(tl.float16))


@triton.jit
def attention(q, k, v, out, rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr):
    head = tl.program_id(1).to(tl.int64) * SIZE * depth
    m = tl.program_id(0) * rows + tl.arange(0, rows)
    d = tl.arange(0, depth)
    queries = tl.load(q + head + m[:, None] * depth + d[None, :])
    top = tl.full((rows,), -float("inf"), tl.float32)
    mass = tl.zeros((rows,), tl.float32)
    total = tl.zeros((rows, depth), tl.float32)
    for start in range(0, SIZE, columns):
        n = start + tl.arange(0, columns)
        scores = tl.dot(queries, tl.load(k + head + n[None, :] * depth + d[:, None]))
        new_top = tl.maximum(top, tl.max(scores, 1) * 0.18)
        weights = tl.exp2(scores * 0.18 - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        mass = mass * shrink + tl.sum(weights, 1)
        tile = tl.load(v + head + n[:, None] * depth + d[None, :])
        total = tl.dot(weights.to(tl.float16), tile, total * shrink[:, None])
        top = new_top
    tl.store(out + head + m[:, None] * depth + d[None, :], (total / mass[:, None]).to(tl.float16))


# The kernel, the arch, the tile, the stages and the warps.
CASES = [
    (attention, 80, (128, 64, 64), 3, 4),
    (attention, 90, (128, 64, 128), 3, 8),
    (attention, 90, (128, 128, 128), 3, 8),
    (attention, 90, (256, 128, 128), 2, 4),
    (matmul, 80, (128, 128, 32), 4, 4),
    (matmul, 80, (128, 256, 64), 3, 8),
    (matmul, 80, (128, 256, 32), 3, 4),
    (matmul, 89, (128, 128, 64), 5, 4),
    (matmul, 90, (64, 64, 32), 2, 4),
    (matmul, 90, (128, 128, 64), 4, 8),
    (matmul, 90, (128, 128, 64), 1, 4),
    (matmul, 90, (256, 128, 64), 3, 16),
    (matmul, 90, (128, 256, 128), 3, 8),
    (matmul, 100, (128, 256, 64), 4, 8),
]


def compiled(kernel, arch, tile, stages, warps):
    pointers, sizes = kernel.arg_names[:-3], dict(zip(kernel.arg_names[-3:], tile, strict=True))
    signature = dict.fromkeys(pointers, "*fp16") | dict.fromkeys(sizes, "constexpr")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    built = triton.compile(
        triton.compiler.ASTSource(kernel, signature, sizes, aligned),
        target=GPUTarget("cuda", arch, 32),
        options={"num_stages": stages, "num_warps": warps},
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(built.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        # A location keeps its file's name, without the folders of the machine that compiled it.
        "ttgir": re.sub(r'loc\("[^"]*/', 'loc("', built.asm["ttgir"]),
        "shared_bytes": built.metadata.shared,
        "registers": registers,
        "spilled_bytes": stack_bytes,
    }


if __name__ == "__main__":
    dumps = {}
    for kernel, arch, tile, stages, warps in CASES:
        name = f"{kernel.__name__}_{arch}_{'x'.join(map(str, tile))}_s{stages}_w{warps}"
        dumps[name] = compiled(kernel, arch, tile, stages, warps)
    STORED.write_bytes(gzip.compress(json.dumps(dumps).encode(), mtime=0))
    for name, example in EXAMPLES.items():
        (ROOT / f"examples/{example}.ttgir").write_text(dumps[name]["ttgir"])
