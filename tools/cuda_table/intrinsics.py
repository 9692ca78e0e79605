"""Call every device function of CUDA's headers for each arch, and see which calls nvcc builds."""

import re
import subprocess
import tempfile
from pathlib import Path

from met.cuda.compiler import Compiler
from tools.cuda_table.ptx import complaints

_HEADERS = "cuda_fp16 cuda_bf16 cuda_fp8 cuda_fp6 cuda_fp4 cuComplex"
_LIBRARIES = "mma cooperative_groups cuda_pipeline_primitives cuda_awbarrier_primitives"
_SUPPORT = """
namespace cg = cooperative_groups; using namespace nvcuda::wmma;
extern "C" __device__ unsigned __nvvm_get_smem_pointer(void*);
struct Sink { char* p; };
template <class T> __device__ __forceinline__ void operator,(T v, Sink s) { *(T*)s.p = v; }
template <class T> __device__ __forceinline__ T& any(char* p) { return *(T*)p; }
"""
_TYPE_WORDS = ("int", "char", "short", "long", "float", "double", "unsigned", "void")
_FRAGMENT = (
    "fragment<matrix_a, {}, row_major> a; load_matrix_sync(a, ({}*)p, 16); (a.x[0], Sink{{p}})"
)
# Templates and members, which the headers' declarations do not say how to call. A second word in
# a key is the type of an argument.
BY_HAND = {
    "fragment": _FRAGMENT.format("16, 16, 16, half", "half"),
    "fragment __nv_bfloat16": _FRAGMENT.format("16, 16, 16, __nv_bfloat16", "__nv_bfloat16"),
    "fragment nv_bfloat16": _FRAGMENT.format("16, 16, 16, nv_bfloat16", "nv_bfloat16"),
    "fragment tf32": _FRAGMENT.format("16, 16, 8, precision::tf32", "float"),
    "fragment double": _FRAGMENT.format("8, 8, 4, double", "double"),
    "__float_to_tf32": "(__float_to_tf32(*p), Sink{p})",
    "this_cluster": "cg::this_cluster().sync()",
    "cluster_group": "cg::cluster_group::sync()",
    "this_thread_block": "cg::this_thread_block().sync()",
    "this_grid": "*p = cg::this_grid().thread_rank()",
    "__prof_trigger": "__prof_trigger(1)",
    "coalesced_threads": "cg::coalesced_threads().sync()",
    "tiled_partition": "cg::tiled_partition<32>(cg::this_thread_block()).sync()",
    "__pipeline_memcpy_async": "__shared__ int s; __pipeline_memcpy_async(&s, p, 4); *p = s",
    "__pipeline_commit": "__pipeline_commit()",
    "__pipeline_wait_prior": "__pipeline_wait_prior(0)",
    "__mbarrier_init": "__shared__ __mbarrier_t s; __mbarrier_init(&s, 1)",
    "__mbarrier_arrive": "__shared__ __mbarrier_t s; *p = __mbarrier_arrive(&s)",
    "__mbarrier_test_wait": "__shared__ __mbarrier_t s; *p = __mbarrier_test_wait(&s, *p)",
    "__mbarrier_try_wait": "__shared__ __mbarrier_t s; *p = __mbarrier_try_wait(&s, *p, 1)",
    "__cluster_dims__": '} extern "C" __global__ void __cluster_dims__(2) clustered() {',
    "__nvvm_get_smem_pointer": "__shared__ int s; *p = __nvvm_get_smem_pointer(&s)",
    "__builtin_memset": "__builtin_memset(p, 0, 4)",
    "__builtin_bit_cast": "*p = __builtin_bit_cast(int, 1.f)",
    "__builtin_nanf": '(__builtin_nanf(""), Sink{p})',
    "__builtin_assume": "__builtin_assume(*p)",
    "__builtin_assume_aligned": "(__builtin_assume_aligned(p, 16), Sink{p})",
    "__builtin_expect": "*p = __builtin_expect(*p, 1)",
    "__builtin_unreachable": "if (*p) __builtin_unreachable()",
    "__builtin_memcpy": "__builtin_memcpy(p, p + 8, 4)",
    "__builtin_inff": "(__builtin_inff(), Sink{p})",
    "__builtin_huge_valf": "(__builtin_huge_valf(), Sink{p})",
    **{
        f"{name} {kind}": f"({name}(({kind}*)p{f', any<{kind}>(p)' * values}), Sink{{p}})"
        for name, values in (("atomicCAS", 2), ("atomicExch", 1))
        for kind in ("__int128", "__int128_t", "__uint128_t", "int4", "uint4", "float4")
    },
}
# These types are called like functions.
_TYPES = (
    r"\b(?:__nv_(?:fp|bfloat)\w+|__half2?(?:_raw)?|half2?|nv_bfloat162?"
    r"|(?:float|u?int)[234]|dim3)\b"
)


def _nvcc(compiler: Compiler, source: str, *flags: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "in.cu").write_text(source)
        command = [compiler.nvcc, "-w", "-std=c++17", *flags, "in.cu", "-o", "out"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
        return ("" if done.returncode else Path(scratch, "out").read_text()), done.stderr


def _includes(headers: str) -> str:
    return "".join(f"#include <{name}.h>\n" for name in headers.split())


def probes(compiler: Compiler) -> list[tuple[str, str]]:
    """A key and a kernel's body for each overload that the headers declare."""
    text, _ = _nvcc(compiler, _includes(_HEADERS), "-E", "-arch=sm_100")
    text = re.sub(r"__attribute__ ?\(\(device\)\)|__location__\(device\)", " @ ", text)
    text = re.sub(r"(?m)^#.*|__attribute__ ?\(\((?:[^()]|\([^()]*\))*\)\)", " ", text)
    found = {(name, f"using T = {name}"): None for name in re.findall(_TYPES, text)}
    for name, listed in re.findall(r"@[\w\s*&@]*?[\s*&](\w+)\s*\(([^()]*)\)", text):
        types = [_type_of(each) for each in listed.split(",") if each.strip() not in ("", "void")]
        if name.startswith(("__", "atomic", "cudaGridDep", "cudaTrigger", "h2")):
            arguments = ", ".join(f"any<{kind}>(p + {16 * at})" for at, kind in enumerate(types))
            first = re.findall(r"\w+", types[0])[-1] if types else ""
            found[f"{name} {first}".strip(), f"({name}({arguments}), Sink{{p}})"] = None
        elif not name.startswith(("cuda", "operator")):
            # The maths library is slow to build, and is the same for every arch.
            found[name, f"using ::{name}"] = None
    return [*found, *BY_HAND.items()]


def _type_of(parameter: str) -> str:
    words = re.findall(r"[\w:]+|\*", parameter.partition("=")[0])
    words = [word for word in words if word not in ("const", "__restrict", "__restrict__")]
    named = len(words) > 1 and words[-1] not in (*_TYPE_WORDS, "*")
    return " ".join(words[:-1] if named else words)


def built(compiler: Compiler, arch: str, bodies: list[str]) -> set[str]:
    """The bodies that compile and assemble, and that call no stand-in for a missing feature."""
    head = _includes(f"{_HEADERS} {_LIBRARIES}") + _SUPPORT + "#line 1\n"
    kept = dict(enumerate(bodies, 1))
    while True:
        kernels = (
            f'extern "C" __global__ void k{line}(char* p) {{ {kept[line]}; }}'
            if line in kept
            else ""
            for line in range(1, len(bodies) + 1)
        )
        flags = ("-ptx", f"-arch={arch}", "-Xcudafe", "--error_limit=100000")
        ptx, errors = _nvcc(compiler, head + "\n".join(kernels), *flags)
        if ptx:
            break
        refused = {
            int(line) for line in re.findall(r"(?:in\.cu\(|at line )(\d+)(?:\)| of in)", errors)
        }
        if not refused & kept.keys():
            raise RuntimeError(f"nvcc names no line for {arch}: {errors[-1000:]}")
        kept = {line: body for line, body in kept.items() if line not in refused}
    refused, kernel = complaints(compiler, ptx, arch), 0
    for number, line in enumerate(ptx.split("\n"), 1):
        if entry := re.search(r"\.entry k(\d+)\(|\.func", line):
            kernel = int(entry[1] or 0)
        if number in refused and not kernel:
            raise RuntimeError(f"ptxas refuses a line outside every kernel on {arch}: {line}")
        if number in refused or re.search(r"\btrap;|not_supported|_unsupported", line):
            kept.pop(kernel, None)
    return set(kept.values())


def shared_limit_bytes(compiler: Compiler, arch: str) -> int:
    """The most static shared memory that a kernel may have, which ptxas names as it refuses."""
    kernel = ".entry k() { .shared .b8 s[1000000]; .reg .b32 r; ld.volatile.shared.b32 r, [s]; }"
    error = compiler.assemble(f".version 9.0\n.target {arch}\n{kernel}", arch).error
    return int(re.search(r"(0x\w+) max", error)[1], 16)
