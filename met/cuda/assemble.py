"""Ask ptxas which of the registry's instructions an arch has, with one-instruction kernels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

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
_D = "{d0, d1, d2, d3}"
_SCALES = ", r6, {0, 0}, r7, {0, 0}"


@dataclass(frozen=True)
class PtxProbe:
    ptx: str
    sass: str  # a pattern for the hardware instruction


def _mma(
    form: str, sass: str, operands: str = "{r0, r1, r2, r3}, {r4, r5}", tail: str = ""
) -> PtxProbe:
    shape, _, types = form.partition(".")
    sums = "{d0, d1}" if shape.startswith("m8") else _D
    return PtxProbe(
        f"mma.sync.aligned.{shape}.row.col.{types} {sums}, {operands}, {sums}{tail};", sass
    )


def _wgmma(form: str, tail: str, sass: str) -> PtxProbe:
    return PtxProbe(
        "wgmma.fence.sync.aligned;"
        f" wgmma.mma_async.sync.aligned.{form} {_D}, tile, tile, add{tail};"
        " wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
        sass,
    )


def _tcgen05(kind: str, sass: str, scales: str = "") -> PtxProbe:
    return PtxProbe(
        f"tcgen05.mma.cta_group::1.kind::{kind} [r0], tile, tile, r1{scales}, add;", sass
    )


# An instruction with several forms counts only if the arch has them all.
PROBES: dict[str, tuple[PtxProbe, ...]] = {
    "mma_sync_f16": (_mma("m16n8k8.f32.f16.f16.f32", "HMMA", "{r0, r1}, {r4}"),),
    "mma_sync_bf16": (_mma("m16n8k16.f32.bf16.bf16.f32", r"HMMA\S*BF16"),),
    "mma_sync_e4m3": (_mma("m16n8k32.f32.e4m3.e4m3.f32", "QMMA"),),
    "mma_sync_s8": (_mma("m16n8k32.s32.s8.s8.s32", "IMMA"),),
    "mma_sync_s8_m8": (_mma("m8n8k16.s32.s8.s8.s32", "IMMA", "{r0}, {r4}"),),
    "mma_sync_s4": (_mma("m16n8k64.s32.s4.s4.s32", r"IMMA\S*S4"),),
    "mma_sync_f8f6f4": (_mma("m16n8k32.kind::f8f6f4.f32.e2m1.e4m3.f32", "QMMA"),),
    "mma_sync_mxf8f6f4": (
        _mma(
            "m16n8k32.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e2m1.e4m3.f32.ue8m0",
            r"QMMA\.SF",
            tail=_SCALES,
        ),
    ),
    "mma_sync_nvf4": tuple(
        _mma(
            f"m16n8k64.kind::mxf4nvf4.block_scale.scale_vec::{size}.f32.e2m1.e2m1.f32.{scale}",
            r"OMMA\.SF",
            tail=_SCALES,
        )
        for size, scale in (("4X", "ue4m3"), ("2X", "ue8m0"))
    ),
    "wgmma": (
        _wgmma("m64n8k16.f32.bf16.bf16", ", 1, 1, 0, 0", "HGMMA"),
        _wgmma("m64n8k32.f32.e4m3.e4m3", ", 1, 1", "QGMMA"),
        _wgmma("m64n8k32.s32.s8.s8", "", "IGMMA"),
    ),
    "tcgen05": (_tcgen05("f16", "UTCHMMA"), _tcgen05("f8f6f4", "UTCQMMA")),
    "tcgen05_nvf4": (_tcgen05("mxf4nvf4.block_scale.block16", "UTCOMMA", ", [r2], [r3]"),),
    "tcgen05_i8": (_tcgen05("i8", "UTCIMMA"),),
    "cvt_e4m3": (
        PtxProbe("cvt.rn.satfinite.e4m3x2.f32 half, r0, r1; mov.b32 d0, {half, half};", "F2FP"),
    ),
    "cvt_e2m1": (
        PtxProbe(
            "cvt.rn.satfinite.e2m1x2.f32 byte, r0, r1; mov.b32 d0, {byte, byte, byte, byte};",
            "F2FP",
        ),
        PtxProbe("cvt.u8.u32 byte, r0; cvt.rn.f16x2.e2m1x2 d0, byte;", "F2FP"),
    ),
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
