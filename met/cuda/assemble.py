"""Ask ptxas which of the registry's instructions an arch has, with one-instruction kernels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import tomli

from met.cuda.compiler import Compiler

# `accepted` means that it assembles, but no disassembler was there to tell native from emulated.
Support = Literal["native", "emulated", "accepted", "rejected"]

_PTX_VERSIONS = ("9.0", "8.8", "8.7", "8.0", "7.8")
_KERNEL = """.visible .entry probe{index}(.param .u64 data) {{
  .reg .b64 at, tile; .reg .b32 r<8>, d<4>; .reg .b16 half; .reg .b8 byte; .reg .pred add;
  ld.param.u64 at, [data];
  ld.global.v4.b32 {{r0, r1, r2, r3}}, [at];
  ld.global.v4.b32 {{r4, r5, r6, r7}}, [at + 16];
  ld.global.v4.b32 {{d0, d1, d2, d3}}, [at + 32];
  ld.global.b64 tile, [at + 48];
  setp.ne.b32 add, r7, 0;
  {body}
  st.global.v4.b32 [at], {{d0, d1, d2, d3}};
}}
"""


@dataclass(frozen=True)
class PtxProbe:
    ptx: str
    sass: str  # a pattern for the hardware instruction


_FILE = Path(__file__).with_name("probes.toml")
PROBES = {
    name: tuple(PtxProbe(**form) for form in forms)
    for name, forms in tomli.loads(_FILE.read_text(encoding="utf-8")).items()
    if name != "schema"
}


@cache
def ptx_version(compiler: Compiler, arch: str) -> str | None:
    """The newest PTX in which an empty kernel assembles: None if ptxas does not know the arch."""
    for version in _PTX_VERSIONS:
        if compiler.assemble(_module(version, arch, [PtxProbe("", "")]), arch).cubin:
            return version
    return None


def assembles(compiler: Compiler, arch: str, instruction: str) -> bool:
    return _assemble(compiler, arch, PROBES[instruction]) is not None


def instruction_support(compiler: Compiler, arch: str) -> dict[str, Support]:
    accepted = [name for name in PROBES if assembles(compiler, arch, name)]
    # The disassembler is slow to start, so it reads all the accepted probes at once.
    probes = [probe for name in accepted for probe in PROBES[name]]
    cubin = _assemble(compiler, arch, probes)
    sass = cubin and compiler.disassemble(cubin)
    parts = re.split(r"^\.text\.probe(\d+):", sass or "", flags=re.MULTILINE)
    code = {probes[int(index)]: text for index, text in zip(parts[1::2], parts[2::2], strict=True)}

    def support(name: str) -> Support:
        if name not in accepted:
            return "rejected"
        if not all(probe in code for probe in PROBES[name]):
            return "accepted"
        native = all(re.search(probe.sass, code[probe]) for probe in PROBES[name])
        return "native" if native else "emulated"

    return {name: support(name) for name in PROBES}


def guard_macros(compiler: Compiler, arch: str, guards: dict[str, str]) -> list[str]:
    """The macros, out of `guards` (macro: instruction), that a build for `arch` must define."""
    return [
        macro
        for macro, instruction in guards.items()
        if instruction in PROBES and not assembles(compiler, arch, instruction)
    ]


def _assemble(compiler: Compiler, arch: str, probes: Sequence[PtxProbe]) -> bytes | None:
    return compiler.assemble(_module(ptx_version(compiler, arch), arch, probes), arch).cubin


def _module(version: str | None, arch: str, probes: Sequence[PtxProbe]) -> str:
    kernels = (_KERNEL.format(index=index, body=probe.ptx) for index, probe in enumerate(probes))
    return f".version {version}\n.target {arch}\n.address_size 64\n" + "".join(kernels)
