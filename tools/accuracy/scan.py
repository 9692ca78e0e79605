"""`met kernels scan` against nvcc on its table and FlashInfer, and against cuobjdump on wheels."""

import re
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

from met.cuda.binary import read_binaries
from met.cuda.compiler import Compiler, find_compiler
from met.cuda.scan import Build, scan
from met.cuda.table import class_for
from met.hardware.registry import Registry, load_registry
from met.tree import Tree
from tools import guarded_sources
from tools.cuda_table import ptx, verify
from tools.cuda_table.answers import ask_each

# These need neither CUTLASS nor cuBLAS, and compile in seconds. Most have guards or inline PTX.
SAMPLE = (
    *("fp4_kv_quantization.cu", "fp4_kv_dequantization.cu", "concat_mla.cu", "quantization.cu"),
    *("trtllm_alltoall_prepare.cu", "tinygemm2.cu"),
    "nv_internal/tensorrt_llm/kernels/preQuantScaleKernel.cu",
)
SAMPLE_ARCHS = ("sm_75", "sm_89", "sm_100a")
_DEFINES = ("ENABLE_BF16", "ENABLE_FP8", "FLASHINFER_ENABLE_F16", "FLASHINFER_ENABLE_BF16")
_BATCH = 2000
_WORKS = re.compile(r"\b(st|atom|red|multimem|cp|nanosleep)\.|\bcall|globaltimer")


def section() -> str:
    compiler, registry = find_compiler(), load_registry(Tree())
    return f"""## Kernel scan

| Check | Result |
|---|---|
| {table_row(compiler, registry)} |
| {flashinfer_row(compiler, registry)} |
| {wheels_row()} |
"""


def table_row(compiler: Compiler, registry: Registry) -> str:
    texts, wrong = verify.instructions(compiler), []
    classes = [each for each in registry.classes.values() if each.nvcc_builds]
    accepting = ask_each(ptx.accepted, compiler, [each.arch for each in classes], texts)
    for batch in (texts[at : at + _BATCH] for at in range(0, len(texts), _BATCH)):
        for each, said in zip(classes, verify.answers(classes, batch), strict=True):
            pairs = zip(batch, said, strict=True)
            wrong += [text for text, answer in pairs if answer != (each.arch in accepting[text])]
    sample = texts[::200]
    differing = [text for each in classes for text in verify.compare(compiler, each, sample).wrong]
    print(*wrong[:20], *differing[:20], sep="\n", file=sys.stderr)
    return (
        f"A kernel for each of the table's {len(texts):,} forms of PTX, on {len(classes)} classes, "
        f"against ptxas's checks; {len(sample)} of the kernels also go through nvcc | "
        f"{len(wrong)} answers differ, and {len(differing)} in the sample"
    )


def flashinfer_row(compiler: Compiler, registry: Registry) -> str:
    data = guarded_sources.flashinfer_data()
    folders = (data / "include", data / "csrc", data / "csrc/nv_internal")
    folders += (data / "csrc/nv_internal/include", guarded_sources.tvm_ffi_include())
    tally = Counter()
    for name, arch in ((name, arch) for name in SAMPLE for arch in SAMPLE_ARCHS):
        source, build = data / "csrc" / name, Build(_DEFINES, (), folders)
        rows = [
            r for r in scan(source, class_for(registry, arch), build).kernels if r.kind == "kernel"
        ]
        entries = _entries(compiler, source, arch, build)
        if entries is None:
            tally["refused files"] += 1
            tally["missed files"] += all(row.status == "yes" for row in rows)
            continue
        for row in rows:
            mangled = f"{len(row.name)}{row.name}"
            if found := [
                v for entry, v in entries.items() if mangled in entry or entry == row.name
            ]:
                works = [writes for writes, _ in found]
                stops = all(traps or not writes for writes, traps in found)
                agrees = {"yes": all(works), "partly": any(works)}.get(row.status, stops)
                kind = (
                    "unknown"
                    if row.available is None
                    else "right"
                    if agrees
                    else f"false {row.available}"
                )
                tally[kind] += 1
                if kind != "right":
                    print(name, arch, row, works, file=sys.stderr)
    verdicts = sum(tally[kind] for kind in ("right", "unknown", "false True", "false False"))
    return (
        f"{len(SAMPLE)} files of FlashInfer 0.6.12 on {', '.join(SAMPLE_ARCHS)}: each kernel that "
        "they instantiate, by whether its PTX assembles, writes anything or traps | "
        f"Of {verdicts} answers, {tally['right']} are right, {tally['unknown']} unknown, "
        f"{tally['false True']} a false yes and {tally['false False']} a false no. "
        f"C++ errors stop {tally['refused files']} builds, "
        f"and the scan sees nothing amiss in {tally['missed files']} of those"
    )


def _entries(compiler: Compiler, source: Path, arch: str, build: Build) -> dict[str, tuple] | None:
    """Whether each kernel assembles and writes, and whether it can trap; None on a C++ error."""
    cache = guarded_sources.CACHE / "ptx" / f"{source.stem}.{arch}.ptx"
    if not cache.exists():
        flags = [*(f"-D{name}" for name in build.defines), *(f"-I{d}" for d in build.include_dirs)]
        command = [compiler.nvcc, "-w", "-std=c++17", "--expt-relaxed-constexpr", f"-arch={arch}"]
        cache.parent.mkdir(exist_ok=True)
        subprocess.run([*command, *flags, "-ptx", source, "-o", cache], check=False)
    if not cache.exists():
        return None
    text = cache.read_text()
    refused, entries = ptx.complaints(compiler, text, arch), {}
    for found in re.finditer(r"(?ms)\.entry (\w+)\(.*?(?=\.entry|\Z)", text):
        first = text.count("\n", 0, found.start()) + 1
        assembles = refused.isdisjoint(range(first, first + found[0].count("\n")))
        entries[found[1]] = (assembles and bool(_WORKS.search(found[0])), "trap;" in found[0])
    return entries


def wheels_row() -> str:
    wheels, files, wrong = guarded_sources.gpu_wheels(), 0, 0
    for wheel in wheels:
        ours = {
            found.name.partition(".whl/")[2]: {(i.is_ptx, i.arch) for m in found.modules for i in m}
            for found in read_binaries(wheel)
        }
        with zipfile.ZipFile(wheel) as archive:
            for name in (name for name in archive.namelist() if re.search(r"\.so[.\d]*$", name)):
                with tempfile.TemporaryDirectory() as scratch:
                    command = [guarded_sources.cuobjdump(), archive.extract(name, scratch)]
                    dump = subprocess.run(
                        command, capture_output=True, text=True, check=False
                    ).stdout
                listed = re.findall(r"Fatbin (elf|ptx) code:\s+=+\s+arch = (\w+)", dump)
                files += bool(listed)
                wrong += ours.get(name, set()) != {(kind == "ptx", arch) for kind, arch in listed}
    names = " and ".join(" ".join(wheel.name.split("-")[:2]) for wheel in wheels)
    return f"The archs of the {files} CUDA libraries in {names}, against cuobjdump | {wrong} differ"
