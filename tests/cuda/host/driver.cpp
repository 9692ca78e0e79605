// A stand-in for libcuda that runs the kernels' sources on the CPU. Every launch takes 25 ms.
// The test writes kernels.inc: an #include for each source, and KERNELS(X) with each kernel's name.
#include <cstdlib>
#include <map>
#include <string>
#include <utility>

#include "instructions.h"
#include "kernels.inc"

using Kernel = std::function<void(void**)>;

template <typename... Parameters, size_t... I>
Kernel unpack(void (*kernel)(Parameters...), std::index_sequence<I...>) {
  return [kernel](void** values) { kernel(*static_cast<Parameters*>(values[I])...); };
}

template <typename... Parameters>
Kernel unpack(void (*kernel)(Parameters...)) {
  return unpack(kernel, std::index_sequence_for<Parameters...>());
}

#define ENTRY(name) {#name, unpack(name)},
static std::map<std::string, Kernel> kernels = {KERNELS(ENTRY)};

extern "C" {
int compute_capability = 121, init_status = 0;

int cuInit(unsigned) { return init_status; }
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_STAND_IN", 0; }
int cuDeviceGet(int* device, int) { return *device = 0; }
int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
int cuCtxSetCurrent(void*) { return 0; }
int cuDeviceGetName(char* name, int size, int) { return strncpy(name, "Host GPU", size), 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = size_t(8) << 30, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  const std::map<int, int> attributes = {
      {16, 1}, {38, 1 << 18}, {75, compute_capability / 10}, {76, compute_capability % 10}};
  return *value = attributes.at(attribute), 0;
}
int cuMemAlloc_v2(void** pointer, size_t bytes) { return *pointer = malloc(bytes), 0; }
int cuMemFree_v2(void* pointer) { return free(pointer), 0; }
int cuMemsetD8_v2(void* pointer, unsigned char fill, size_t bytes) {
  return memset(pointer, fill, bytes), 0;
}
int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }
int cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }
int cuModuleLoadData(void**, const void*) { return 0; }
int cuModuleGetFunction(Kernel** function, void*, const char* name) {
  return kernels.count(name) ? (*function = &kernels[name], 0) : 500;
}
int cuEventCreate(void**, unsigned) { return 0; }
int cuEventRecord(void*, void*) { return 0; }
int cuEventSynchronize(void*) { return 0; }
int cuEventElapsedTime(float* ms, void*, void*) { return *ms = 25, 0; }
int cuEventDestroy_v2(void*) { return 0; }
int cuLaunchKernel(Kernel* kernel, unsigned x, unsigned y, unsigned, unsigned threads, unsigned,
                   unsigned, unsigned, void*, void** values, void**) {
  if (threads != kThreads) return 1;
  gridDim = {x, y};
  for (blockIdx.y = 0; blockIdx.y < y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < x; ++blockIdx.x) run_block([&] { (*kernel)(values); });
  }
  return 0;
}
}
