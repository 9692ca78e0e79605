"""The PTX behind each instruction of the registry: how to spot it in a source."""

import re

_MMA = r"\bmma\.sync\S*"
# The first match names an instruction, so a narrower pattern comes before a wider one.
_PATTERNS = {
    "tcgen05_nvf4": r"\btcgen05\.mma\S*kind::mxf4",
    "tcgen05_i8": r"\btcgen05\.mma\S*kind::i8",
    "tcgen05": r"\btcgen05\.",
    "wgmma": r"\bwgmma\.",
    "mma_sync_nvf4": _MMA + "kind::mxf4",
    "mma_sync_mxf8f6f4": _MMA + "kind::mxf8f6f4",
    "mma_sync_f8f6f4": _MMA + r"\.e(2m1|2m3|3m2)",
    "mma_sync_e4m3": _MMA + r"\.e(4m3|5m2)",
    "mma_sync_bf16": _MMA + r"\.bf16",
    "mma_sync_s4": _MMA + r"m16n8k\S*\.[su]4",
    "mma_sync_s8": _MMA + r"m16n8k\S*\.[su]8",
    "mma_sync_s8_m8": _MMA + r"m8n8k16",
    "mma_sync_f16": _MMA + r"\.f16",
    "cvt_e2m1": r"\bcvt\.\S*e2m1x",
    "cvt_e4m3": r"\bcvt\.\S*e(4m3|5m2)x",
}


def instructions_in(ptx: str) -> list[str]:
    """The registry's instructions that a piece of inline PTX uses."""
    opcodes = re.findall(r"\b(?:w?g?mma|tcgen05|cvt)\.[\w.:]{1,200}", ptx)
    named = (
        next((name for name, pattern in _PATTERNS.items() if re.match(pattern, opcode)), "")
        for opcode in opcodes
    )
    return [name for name in dict.fromkeys(named) if name]
