"""Compare every reference kernel with NumPy on this machine's GPU: `python -m tools.gpu_check`.

It needs nvcc and NumPy, and nothing else that met depends on, so a bare GPU machine can run it.
"""

import argparse
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from met.cuda.assemble import assembles, guard_macros
from met.cuda.compiler import find_compiler
from met.cuda.driver import Gpu, NoGpuError
from met.cuda.rates import PEAK_PROBES, peak_tflops, read_gb_per_s
from met.errors import MetError
from tools.gpu_check_cases import CASES, Run

KERNELS = Path(__file__).resolve().parents[1] / "kernels"
PROBES = "engines/reference/probes.cu"


def runner(gpu: Gpu, module, kernel: str) -> Run:
    """Launch with NumPy arrays, each of which is copied to the GPU and back."""

    def run(grid, *arguments):
        with ExitStack() as stack:
            values, arrays = [], []
            for each in arguments:
                if isinstance(each, np.ndarray):
                    values.append(stack.enter_context(gpu.memory(each.nbytes)))
                    gpu.write(values[-1], each.tobytes())
                    arrays.append((each, values[-1]))
                else:
                    values.append(each)
            gpu.launch(module, kernel, grid, values)
            for array, pointer in arrays:
                data = gpu.read(pointer, array.nbytes)
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)

    return run


def check(gpu: Gpu, load: Callable, has: Callable[[str], bool]) -> Iterator[tuple[str, str, str]]:
    """Each kernel's verdict, name and figure. `load` builds a source, `has` tries an opcode."""
    for case in CASES:
        if not has(case.instruction):
            yield "skip", case.kernel, f"{gpu.arch} lacks {case.instruction}"
            continue
        error = case.error(runner(gpu, load(case.source), case.kernel))
        yield "ok" if error <= 1 else "FAIL", case.kernel, f"error {error:.2g} of the tolerance"


def check_probes(gpu: Gpu, load: Callable, has: Callable) -> Iterator[tuple[str, str, str]]:
    """A probe checks its own sums, and raises if they are wrong."""
    yield "ok", "read_bandwidth", f"{read_gb_per_s(gpu, load(PROBES)):.0f} GB/s"
    for probe in PEAK_PROBES:
        if has(probe.instruction):
            yield "ok", probe.kernel, f"{peak_tflops(gpu, load(PROBES), probe):.0f} TFLOPS"
        else:
            yield "skip", probe.kernel, f"{gpu.arch} lacks {probe.instruction}"


def check_all(gpu: Gpu) -> int:
    compiler = find_compiler()
    registry = tomllib.loads((KERNELS / "DEVICES.toml").read_text(encoding="utf-8"))
    guards = {each["id"]: each["instruction"] for each in registry["guard"]}
    macros = guard_macros(compiler, gpu.arch, guards)
    modules = {}

    def load(source: str):
        if source not in modules:
            built = compiler.compile(KERNELS / source, gpu.arch, macros)
            if built.cubin is None:
                raise MetError(built.error, file=source, fix="run `met kernels check --compile`")
            modules[source] = gpu.load(built.cubin)
        return modules[source]

    def has(instruction: str) -> bool:
        return not instruction or assembles(compiler, gpu.arch, instruction)

    print(f"{gpu.name} ({gpu.arch})")
    failed = False
    for results in (check(gpu, load, has), check_probes(gpu, load, has)):
        for verdict, kernel, figure in results:
            print(f"{verdict:4} {kernel}: {figure}", flush=True)
            failed |= verdict == "FAIL"
    return int(failed)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--require-gpu", action="store_true", help="exit 2 if there is no GPU")
    options = parser.parse_args(arguments)
    try:
        return check_all(Gpu())
    except NoGpuError as error:
        print(f"No kernel was run: {error.cause}.")
        return 2 if options.require_gpu else 0
    except MetError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
