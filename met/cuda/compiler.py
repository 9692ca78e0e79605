"""Find NVIDIA's compiler and run it. This needs no GPU, and only the standard library."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from met.errors import MetError, install_extra

TIMEOUT_S = 600
INSTALL = (
    f"put the CUDA toolkit's nvcc on the PATH, or {install_extra('cuda')}; "
    "either needs a host C++ compiler, such as g++"
)


@dataclass(frozen=True)
class Built:
    cubin: bytes | None
    error: str = ""  # the first complaint, if there is no cubin


@dataclass(frozen=True)
class Compiler:
    nvcc: Path
    ptxas: Path
    nvdisasm: Path | None

    def compile(
        self, source: Path, arch: str, macros: Iterable[str], include_dirs: Iterable[Path] = ()
    ) -> Built:
        # With -c, nvcc would also build the arch without its suffix, which has no FP4 or wgmma.
        flags = ["-cubin", "-std=c++17", "-x", "cu", f"-arch={arch}", "-include", "defines.h"]
        with tempfile.TemporaryDirectory() as scratch:
            # nvcc hands its arguments to a shell, so no name from a tree may be among them.
            for index, folder in enumerate(include_dirs):
                Path(scratch, f"root{index}").symlink_to(folder.resolve(), target_is_directory=True)
                flags.append(f"-Iroot{index}")
            given = (macro.partition("=") for macro in sorted(macros))
            defines = "".join(
                f"#define {name} {value if equals else 1}\n" for name, equals, value in given
            )
            Path(scratch, "defines.h").write_text(defines, encoding="utf-8")
            Path(scratch, "unit.cu").write_bytes(b'#include "%s"\n' % bytes(source.resolve()))
            return _build([str(self.nvcc), *flags, "unit.cu"], Path(scratch))

    def assemble(self, ptx: str, arch: str) -> Built:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "probe.ptx").write_text(ptx, encoding="utf-8")
            return _build([str(self.ptxas), f"-arch={arch}", "probe.ptx"], Path(scratch))

    def disassemble(self, cubin: bytes) -> str | None:
        """The SASS of a cubin, if a disassembler is at hand and can read it."""
        if self.nvdisasm is None:
            return None
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "in.cubin").write_bytes(cubin)
            done = _run([str(self.nvdisasm), "-c", "in.cubin"], Path(scratch))
        return None if done.returncode else done.stdout


def find_compiler() -> Compiler:
    """The tools on the PATH, else those of the `cuda` extra's wheels."""
    nvcc = _find("nvcc")
    ptxas = nvcc and _find("ptxas", nvcc.resolve().parent)
    if nvcc is None or ptxas is None:
        raise MetError(f"there is no {'ptxas' if nvcc else 'nvcc'} to compile with", fix=INSTALL)
    return Compiler(nvcc, ptxas, _find("nvdisasm", nvcc.resolve().parent))


def _find(tool: str, beside: Path | None = None) -> Path | None:
    wheels = find_spec("nvidia")
    folders = [
        Path(each, "cu13", "bin") for each in (wheels and wheels.submodule_search_locations) or ()
    ]
    for folder in (*([beside] if beside else []), None, *folders):
        if found := shutil.which(tool, path=folder):
            return Path(found).absolute()
    return None


def _build(command: list[str], scratch: Path) -> Built:
    done = _run([*command, "-o", "out.cubin"], scratch)
    if done.returncode == 0:
        return Built((scratch / "out.cubin").read_bytes())
    lines = done.stdout.splitlines() or [f"exit status {done.returncode}"]
    first = next((line for line in lines if "error" in line or "fatal" in line), lines[0])
    if first.startswith("ptxas"):  # it names a temporary file before the cause
        first = "ptxas: " + first.partition(" : ")[2]
    return Built(None, " ".join(first.split()))


def _run(command: list[str], folder: Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, f"error: not done after {TIMEOUT_S} s")
    except OSError as error:
        raise MetError(f"cannot be run ({error.strerror})", file=command[0], fix=INSTALL) from None
