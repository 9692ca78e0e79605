"""Load cubins and launch kernels through the CUDA driver, with the standard library alone."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from typing import Any

from met.errors import MetError

LIBRARY = "libcuda.so.1"
BLOCK_THREADS = 128  # every reference kernel is written for this
# From cuda.h: CUdevice_attribute, and the CUresults that mean there is no usable GPU.
_SMS, _L2_BYTES, _MAJOR, _MINOR = 16, 38, 75, 76
_STUB_LIBRARY, _NO_DEVICE = 34, 100

# A device pointer is a c_uint64. A bare int is passed as C's int, and a float as C's float.
Argument = int | float | c_uint64


class NoGpuError(MetError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"there is no NVIDIA GPU here ({cause})",
            fix="run this on the machine with the GPU; `nvidia-smi` should list it",
        )


class Gpu:
    """The first GPU that CUDA shows. CUDA_VISIBLE_DEVICES, the driver's own, picks another."""

    def __init__(self, library: str = LIBRARY) -> None:
        try:
            self._cuda = ctypes.CDLL(library)
        except OSError:
            raise NoGpuError("the CUDA driver is not installed") from None
        if self._cuda.cuInit(0) in (_STUB_LIBRARY, _NO_DEVICE):
            raise NoGpuError("the CUDA driver finds no device")
        self._call("cuInit", 0)
        self._device, context = c_int(), c_void_p()
        self._call("cuDeviceGet", byref(self._device), 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), self._device)
        self._call("cuCtxSetCurrent", context)
        name, memory = ctypes.create_string_buffer(256), c_size_t()
        self._call("cuDeviceGetName", name, len(name), self._device)
        self._call("cuDeviceTotalMem_v2", byref(memory), self._device)
        self.name, self.memory_bytes = name.value.decode(errors="replace"), memory.value
        self.sms, self.l2_bytes = self._attribute(_SMS), self._attribute(_L2_BYTES)
        major, minor = self._attribute(_MAJOR), self._attribute(_MINOR)
        self.arch = f"sm_{major}{minor}{'a' if major >= 9 else ''}"

    def load(self, cubin: bytes) -> c_void_p:
        module = c_void_p()
        self._call("cuModuleLoadData", byref(module), cubin)
        return module

    @contextmanager
    def memory(self, size_bytes: int, fill: int = 0) -> Iterator[c_uint64]:
        pointer = c_uint64()
        self._call("cuMemAlloc_v2", byref(pointer), c_size_t(size_bytes))
        try:
            self._call("cuMemsetD8_v2", pointer, c_ubyte(fill), c_size_t(size_bytes))
            yield pointer
        finally:
            self._cuda.cuMemFree_v2(pointer)

    def write(self, pointer: c_uint64, data: bytes) -> None:
        self._call("cuMemcpyHtoD_v2", pointer, data, c_size_t(len(data)))

    def read(self, pointer: c_uint64, size_bytes: int) -> bytes:
        data = ctypes.create_string_buffer(size_bytes)
        self._call("cuMemcpyDtoH_v2", data, pointer, c_size_t(size_bytes))
        return data.raw

    def launch(
        self, module: c_void_p, kernel: str, grid: tuple[int, int], arguments: Sequence[Argument]
    ) -> float:
        """Run a kernel to its end, and return the seconds that it took on the GPU's clock."""
        function, start, stop, elapsed_ms = c_void_p(), c_void_p(), c_void_p(), c_float()
        self._call("cuModuleGetFunction", byref(function), module, kernel.encode())
        values = [_as_c(each) for each in arguments]
        addresses = (c_void_p * len(values))(*map(ctypes.addressof, values))
        for event in (start, stop):
            self._call("cuEventCreate", byref(event), 0)
        self._call("cuEventRecord", start, None)
        shape = (*grid, 1, BLOCK_THREADS, 1, 1)
        self._call("cuLaunchKernel", function, *shape, 0, None, addresses, None)
        self._call("cuEventRecord", stop, None)
        self._call("cuEventSynchronize", stop)
        self._call("cuEventElapsedTime", byref(elapsed_ms), start, stop)
        for event in (start, stop):
            self._call("cuEventDestroy_v2", event)
        return elapsed_ms.value / 1e3

    def _attribute(self, attribute: int) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), attribute, self._device)
        return value.value

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._cuda, function)(*arguments):
            name = c_char_p()
            self._cuda.cuGetErrorName(status, byref(name))
            error = name.value.decode() if name.value else status
            raise MetError(
                f"the CUDA driver's {function} failed with {error}",
                fix="check with `nvidia-smi` that the GPU is idle, and its driver as new as nvcc",
            )


def _as_c(argument: Argument) -> c_int | c_float | c_uint64:
    if isinstance(argument, int):
        return c_int(argument)
    return c_float(argument) if isinstance(argument, float) else argument
