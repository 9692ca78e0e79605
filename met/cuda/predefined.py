"""What the compiler defines for a class, and which names and headers are its own."""

import re

from msgspec import Struct

from met.files import KERNELS, convert, read_versioned_toml
from met.hardware.device import DeviceClass

TOOLKIT = "CUDA 13.0"


class _Toolchain(Struct, frozen=True):
    """The file explains each key."""

    settled_prefixes: tuple[str, ...]
    toolchain_prefixes: tuple[str, ...]
    standard_headers: tuple[str, ...]
    portable_headers: tuple[str, ...]
    traps: frozenset[str]
    idle: frozenset[str]
    keywords: frozenset[str]
    ptx_namespaces: frozenset[str]
    macros: dict[str, dict[str, str]]
    opcodes: dict[str, str]
    type_bytes: dict[str, list[str]]


_FILE = KERNELS / "cuda" / "toolchain.toml"
TOOLCHAIN = convert(read_versioned_toml(_FILE), _Toolchain, _FILE)
_STANDARD_HEADER = re.compile("|".join(TOOLCHAIN.standard_headers))


def predefined(device_class: DeviceClass) -> dict[str, str]:
    """The macros of the device pass, by name; a function-like one with its parameters."""
    macros = TOOLCHAIN.macros["host"] | dict.fromkeys(sorted(device_class.macros), "1")
    arch, capability = device_class.arch or "", device_class.capability
    if device_class.vendor == "amd":
        return macros | TOOLCHAIN.macros["amd"] | {f"__{arch}__": "1", f"__GFX{arch[3:-2]}__": "1"}
    if capability is None:
        return macros
    number = str(capability * 10)
    macros |= TOOLCHAIN.macros["nvidia"] | {"__CUDA_ARCH__": number, "__CUDA_ARCH_LIST__": number}
    if arch.endswith(("a", "f")):
        macros["__CUDA_ARCH_FAMILY_SPECIFIC__"] = number
    if arch.endswith("a"):
        macros |= {"__CUDA_ARCH_SPECIFIC__": number, f"__CUDA_ARCH_FEAT_SM{capability}_ALL": "1"}
    return macros


def is_toolchain_header(name: str, *, angled: bool) -> bool:
    """True for a header of C, C++, CUDA or HIP, whose absence leaves no guard in doubt."""
    return (angled and name.replace("_", "").isalnum()) or bool(_STANDARD_HEADER.fullmatch(name))
