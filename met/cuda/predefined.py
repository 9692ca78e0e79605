"""What the compiler defines for a class, and which names and headers are its own."""

import re

from met.hardware.device import DeviceClass

TOOLKIT = "CUDA 13.0"

_HOST = {"__cplusplus": "201703L", "__GNUC__": "12", "__linux__": "1"}
_NVCC = {
    "__CUDACC__": "1",
    "__NVCC__": "1",
    "__CUDACC_VER_MAJOR__": "13",
    "__CUDACC_VER_MINOR__": "0",
    "__CUDACC_VER_BUILD__": "88",
    "CUDART_VERSION": "13000",
    "CUDA_VERSION": "13000",
}
_ARCH_TESTS = {
    "__CUDA_ARCH_HAS_FEATURE__(name)": "__CUDA_ARCH_FEAT_##name",
    "__CUDA_HAS_ARCH_SPECIFIC(n)": "(__CUDA_ARCH_SPECIFIC__ == n * 10)",
    "__CUDA_HAS_ARCH_FAMILY_SPECIFIC(n)": (
        "(__CUDA_ARCH_FAMILY_SPECIFIC__ >= n * 10 && __CUDA_ARCH_FAMILY_SPECIFIC__ < n * 10 + 100)"
    ),
}
# USE_ROCM is not hipcc's, but every build of PyTorch and its extensions sets it on AMD alone.
_HIPCC = (
    "__HIPCC__ __HIP__ __HIP_DEVICE_COMPILE__ __HIP_PLATFORM_AMD__ __AMDGCN__ __clang__ USE_ROCM"
)
# These name compilers and targets. If `predefined` does not set one, nothing else does.
SETTLED_PREFIXES = (
    "__CUDA_ARCH",
    "__CUDA__",
    "__CUDACC__",
    "__CUDACC_RTC__",
    "__CUDACC_VER_",
    "__NVCC__",
    "__HIP",
    "__gfx",
    "__GFX",
    "__AMDGCN",
    "__clang__",
    "__APPLE__",
    "__INTELLISENSE__",
    "__CLION_IDE__",
    "_MSC_VER",
    "_WIN",
    "USE_ROCM",
    "CUDA_VERSION",
    "CUDART_VERSION",
)
# The compiler or its headers may define these, in ways that we do not model.
TOOLCHAIN_PREFIXES = (
    "__",
    "_CCCL",
    "CCCL_",
    "CUB_",
    "THRUST_",
    "CUBLAS_VER",
    "HIP_",
    "ROCM_",
    "NV_",
)
_STANDARD_HEADER = re.compile(
    r"(cuda|cub|thrust|hip|hipcub|rocprim|nv|crt|sys|cooperative_groups)/.*"
    r"|(cuda|cuda_(runtime(_api)?|device_runtime_api|fp\d+|bf16|pipeline\w*|awbarrier\w*)"
    r"|nvrtc|cudaTypedefs|cublas(_v2|Lt)?|curand(_kernel)?|cooperative_groups|mma|math_constants"
    r"|device_(launch_parameters|functions)|(vector|driver|builtin)_types|std(io|lib|int|def|arg)"
    r"|stdbool|assert|math|float|limits|string|inttypes|time|errno|unistd|pthread|dlfcn)\.h"
)


def predefined(device_class: DeviceClass) -> dict[str, str]:
    """The macros of the device pass, by name; a function-like one with its parameters."""
    macros = _HOST | dict.fromkeys(sorted(device_class.macros), "1")
    arch, capability = device_class.arch or "", device_class.capability
    if device_class.vendor == "amd":
        return macros | dict.fromkeys([*_HIPCC.split(), f"__{arch}__", f"__GFX{arch[3:-2]}__"], "1")
    if capability is None:
        return macros
    number = str(capability * 10)
    macros |= _NVCC | {"__CUDA_ARCH__": number, "__CUDA_ARCH_LIST__": number}
    if arch.endswith(("a", "f")):
        macros["__CUDA_ARCH_FAMILY_SPECIFIC__"] = number
    if arch.endswith("a"):
        macros |= {"__CUDA_ARCH_SPECIFIC__": number, f"__CUDA_ARCH_FEAT_SM{capability}_ALL": "1"}
    return macros | _ARCH_TESTS


def is_toolchain_header(name: str, *, angled: bool) -> bool:
    """True for a header of C, C++, CUDA or HIP, whose absence leaves no guard in doubt."""
    return (angled and name.replace("_", "").isalnum()) or bool(_STANDARD_HEADER.fullmatch(name))
