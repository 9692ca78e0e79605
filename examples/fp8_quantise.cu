// Two small kernels, for `met kernels scan`.
#include <cuda_fp16.h>

// FP8 conversion is one instruction from Ada on. Older archs get an empty kernel.
__global__ void quantise_fp8(const float2* in, unsigned short* out) {
#if __CUDA_ARCH__ >= 890
  const float2 pair = in[threadIdx.x];
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
      : "=h"(out[threadIdx.x])
      : "f"(pair.y), "f"(pair.x));
#endif
}

// This one has no guard, so nvcc refuses it below Ampere.
__global__ void sum_warp(unsigned* values) {
  values[threadIdx.x] = __reduce_add_sync(~0u, values[threadIdx.x]);
}
