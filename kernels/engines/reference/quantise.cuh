// What the two NVFP4 row quantisers share. One thread takes one group of 16 values.
#pragma once

#include "numbers.cuh"
#include "ptx.cuh"

#ifndef MET_NO_FP8_MMA
// Fills `values` with the group scaled into E2M1's range, and returns its E4M3 scale.
// A row of `k` values is padded with zeros to `padded_k`.
__device__ inline uint8_t scale_group(float* values, const bf16* x, size_t group, int k,
                                      int padded_k, float global_scale) {
  const size_t row = group / (padded_k / 16);
  const int first = group % (padded_k / 16) * 16;
  float largest = 0.0f;
  for (int i = 0; i < 16; ++i) {
    values[i] = first + i < k ? from_bf16(x[row * k + first + i]) : 0.0f;
    largest = fmaxf(largest, fabsf(values[i]));
  }
  const uint8_t scale = to_e4m3(largest / 6.0f * global_scale);
  const float inverse = scale ? global_scale / from_e4m3_scale(scale) : 0.0f;
  for (int i = 0; i < 16; ++i) values[i] *= inverse;
  return scale;
}
#endif
