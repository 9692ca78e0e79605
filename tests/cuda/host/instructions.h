// A model of ptx.cuh and ptx_burst.cuh. Which thread holds which element is given by the layouts
// that NVIDIA's CUTLASS states for each instruction (cute/atom/mma_traits_sm{80,90_gmma,120}.hpp),
// so it shares no index arithmetic with the kernels.
#pragma once
#define MET_PTX_CUH
#define MET_PTX_BURST_CUH

#include "threads.h"

// Maps thread + threads * value to row + rows * column, as a CuTe layout does.
struct Layout {
  std::vector<int> shape, stride;

  int operator()(int index) const {
    int at = 0;
    for (size_t i = 0; i < shape.size(); index /= shape[i++]) at += index % shape[i] * stride[i];
    return at;
  }
};

struct Type {
  int bits, mantissa_bits;

  double decode(uint32_t code) const {
    const int exponent_bits = bits - 1 - mantissa_bits, bias = (1 << (exponent_bits - 1)) - 1;
    const int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1);
    const int mantissa = (code & ((1 << mantissa_bits) - 1)) + (exponent ? 1 << mantissa_bits : 0);
    const double size = std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
    return code >> (bits - 1) & 1 ? -size : size;
  }

  double at(const uint32_t* words, int index) const {
    return decode(words[index * bits / 32] >> index * bits % 32);
  }

  uint8_t encode(double value, int largest_code) const {
    int best = 0;
    for (int code = 1; code <= largest_code; ++code) {
      const double gain = std::abs(decode(best) - std::abs(value)) - std::abs(decode(code) - std::abs(value));
      if (gain > 0 || (gain == 0 && code % 2 == 0)) best = code;
    }
    return best | std::signbit(value) << (bits - 1);
  }
};
constexpr Type kFp16{16, 10}, kBf16{16, 7}, kE4m3{8, 3}, kE2m1{4, 1};

inline void warp_mma(float* d, const uint32_t* a, const uint32_t* b, Type type, int k,
                     const Layout& a_layout, const Layout& b_layout, const uint32_t* scales = {}) {
  static struct { double a[16 * 64], b[8 * 64], a_scales[16][4], b_scales[8][4]; } warps[4];
  static const Layout c_layout{{4, 8, 2, 2}, {32, 1, 16, 8}};
  static const Layout a_scale_row{{2, 2, 8}, {8, 0, 1}}, b_scale_row{{4, 8}, {0, 1}};
  auto& warp = warps[threadIdx.x / 32];
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < k / 2; ++i) warp.a[a_layout(lane + 32 * i)] = type.at(a, i);
  for (int i = 0; i < k / 4; ++i) warp.b[b_layout(lane + 32 * i)] = type.at(b, i);
  for (int i = 0; i < 4; ++i) {  // selector 0: the first two threads of a group, and the first
    if (lane % 4 < 2) warp.a_scales[a_scale_row(lane)][i] = scales ? kE4m3.at(scales, i) : 1;
    if (lane % 4 < 1) warp.b_scales[b_scale_row(lane)][i] = scales ? kE4m3.at(scales + 1, i) : 1;
  }
  __syncwarp();
  for (int i = 0; i < 4; ++i) {
    const int row = c_layout(lane + 32 * i) % 16, column = c_layout(lane + 32 * i) / 16;
    double sum = d[i];
    for (int j = 0; j < k; ++j) {
      const double scale = warp.a_scales[row][j / 16] * warp.b_scales[column][j / 16];
      sum += warp.a[row + 16 * j] * warp.b[column + 8 * j] * scale;
    }
    d[i] = sum;
  }
  __syncwarp();
}

inline void mma_fp16(float* d, const uint32_t* a, const uint32_t* b) {
  static const Layout left{{4, 8, 2, 2}, {32, 1, 16, 8}}, right{{4, 8, 2}, {16, 1, 8}};
  warp_mma(d, a, b, kFp16, 8, left, right);
}

inline void mma_bf16(float* d, const uint32_t* a, const uint32_t* b) {
  static const Layout left{{4, 8, 2, 2, 2}, {32, 1, 16, 8, 128}}, right{{4, 8, 2, 2}, {16, 1, 8, 64}};
  warp_mma(d, a, b, kBf16, 16, left, right);
}

inline void mma_fp8(float* d, const uint32_t* a, const uint32_t* b) {
  static const Layout left{{4, 8, 4, 2, 2}, {64, 1, 16, 8, 256}}, right{{4, 8, 4, 2}, {32, 1, 8, 128}};
  warp_mma(d, a, b, kE4m3, 32, left, right);
}

inline void mma_nvfp4(float* d, const uint32_t* a, const uint32_t* b, uint32_t a_scales,
                      uint32_t b_scales) {
  static const Layout left{{4, 8, 8, 2, 2}, {128, 1, 16, 8, 512}}, right{{4, 8, 8, 2}, {64, 1, 8, 256}};
  const uint32_t scales[] = {a_scales, b_scales};
  warp_mma(d, a, b, kE2m1, 64, left, right, scales);
}

inline uint8_t to_e4m3(float value) { return kE4m3.encode(value, 0x7e); }

inline uint8_t to_e2m1_pair(float low, float high) {
  return kE2m1.encode(low, 7) | kE2m1.encode(high, 7) << 4;
}

inline uint64_t describe_tile(const void* tile) { return reinterpret_cast<uint64_t>(tile); }
inline void publish_tile() {}

// A K-major tile with no swizzle, a leading offset of 128 bytes and a stride of 256.
inline double in_tile(uint64_t tile, Type type, int row, int column) {
  static const Layout chunk{{8, 16, 2}, {1, 256 / 16, 128 / 16}};
  const int per_chunk = 128 / type.bits;
  const uint32_t* words = reinterpret_cast<const uint32_t*>(tile);
  return type.at(words + 4 * chunk(row + 128 * (column / per_chunk)), column % per_chunk);
}

inline const Layout kWarpgroupSums{{4, 8, 4, 2, 2, 16}, {128, 1, 16, 64, 8, 512}};

inline void wgmma_fp8(float* d, const uint32_t* a, uint64_t b) {
  static const Layout a_layout{{4, 8, 4, 4, 2, 2}, {256, 1, 16, 64, 8, 1024}};
  static double left[64 * 32];
  for (int i = 0; i < 16; ++i) left[a_layout(threadIdx.x + 128 * i)] = kE4m3.at(a, i);
  __syncthreads();
  for (int i = 0; i < 16; ++i) {
    const int at = kWarpgroupSums(threadIdx.x + 128 * i);
    d[i] = 0;
    for (int j = 0; j < 32; ++j) d[i] += left[at % 64 + 64 * j] * in_tile(b, kE4m3, at / 64, j);
  }
  __syncthreads();
}

inline void burst(float* d, uint64_t tile, Type type) {
  for (int i = 0; i < 64; ++i) {
    const int at = kWarpgroupSums(threadIdx.x + 128 * i);
    for (int j = 0; j < 256 / type.bits; ++j) {
      d[i] += 16 * in_tile(tile, type, at % 64, j) * in_tile(tile, type, at / 64, j);
    }
  }
}

inline void wgmma_burst_bf16(float* d, uint64_t tile) { burst(d, tile, kBf16); }
inline void wgmma_burst_fp8(float* d, uint64_t tile) { burst(d, tile, kE4m3); }
