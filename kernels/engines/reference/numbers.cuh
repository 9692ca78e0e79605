// Number formats as bits, so that the kernels need no header of the toolkit.
#pragma once

#include <stdint.h>

using bf16 = uint16_t;

__device__ inline float from_bf16(bf16 bits) { return __uint_as_float(uint32_t(bits) << 16); }

// Rounds to nearest even.
__device__ inline bf16 to_bf16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A scale is never negative. The product moves E4M3's exponent bias to FP32's, subnormals too.
__device__ inline float from_e4m3_scale(uint8_t bits) {
  return __uint_as_float(uint32_t(bits & 0x7f) << 20) * 0x1p120f;
}

// Rounds to the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6; a tie goes to the even code.
__device__ inline uint8_t to_e2m1(float value) {
  const float size = fabsf(value);
  const int code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                   (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
  return code | (__float_as_uint(value) >> 28 & 8);
}

// Four E2M1 values, lowest bits first, as the four E4M3 bytes of the same values.
__device__ inline uint32_t e2m1_to_e4m3(uint32_t nibbles) {
  constexpr uint64_t kMagnitudes = 0x4c4844403c383000;
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t code = nibbles >> 4 * i;
    bytes |= (uint32_t(kMagnitudes >> 8 * (code & 7) & 0xff) | (code & 8) << 4) << 8 * i;
  }
  return bytes;
}
