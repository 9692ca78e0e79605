// The main loop of each format. The engine's GEMMs and the kernel targets' share them.
#pragma once

#include "ptx.cuh"
#include "tile.cuh"

#ifndef MET_NO_BF16_MMA
// k is a multiple of 16.
__device__ inline void multiply_bf16(Tile& tile, const bf16* x, const bf16* w, int k) {
  for (int step = tile.first_step; step < k / 16; step += tile.stride) {
    uint32_t a[4], b[2];
    load_weights(a, tile, w, k * 2, step);
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      load_tokens(b, tile, x, k * 2, step, j);
      mma_bf16(tile.sums + 4 * j, a, b);
    }
  }
}
#endif

#ifndef MET_NO_FP8_MMA
__device__ inline void step_fp8(float* sums, const Tile& tile, const uint8_t* x, const uint8_t* w,
                                int k, int step) {
  uint32_t a[4], b[2];
  load_weights(a, tile, w, k, step);
#pragma unroll
  for (int j = 0; j < kTokenTiles; ++j) {
    load_tokens(b, tile, x, k, step, j);
    mma_fp8(sums + 4 * j, a, b);
  }
}

// k is a multiple of 128. `x_scales` is [m][k / 128], and `w_scales` [n / 128][k / 128].
__device__ inline void multiply_fp8_block(Tile& tile, const uint8_t* x, const float* x_scales,
                                          const uint8_t* w, const float* w_scales, int k) {
  const int blocks = k / 128;
  for (int block = tile.first_step; block < blocks; block += tile.stride) {
    float sums[kTokenTiles * 4] = {};
    for (int step = block * 4; step < block * 4 + 4; ++step) step_fp8(sums, tile, x, w, k, step);
    const float w_scale = w_scales[tile.output(0) / 128 * blocks + block];
#pragma unroll
    for (int i = 0; i < kTokenTiles * 4; ++i) {
      tile.sums[i] += sums[i] * w_scale * x_scales[tile.token(tile.column_of(i)) * blocks + block];
    }
  }
}
#endif

#ifndef MET_NO_FP4_MMA
// k is a multiple of 64. Values are packed low bits first, and scales are [rows][k / 16] E4M3.
__device__ inline void multiply_nvfp4(Tile& tile, const uint8_t* x, const uint8_t* x_scales,
                                      const uint8_t* w, const uint8_t* w_scales, int k) {
  // The MMA takes row r's scales from the first thread of group r, and row r + 8's from the second.
  const size_t scale_row = tile.output(tile.group + tile.place % 2 * 8);
  for (int step = tile.first_step; step < k / 64; step += tile.stride) {
    uint32_t a[4], b[2];
    load_weights(a, tile, w, k / 2, step);
    const uint32_t a_scales = word_at(w_scales, scale_row, k / 16, step * 4);
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      load_tokens(b, tile, x, k / 2, step, j);
      const uint32_t b_scales = word_at(x_scales, tile.token(j * 8 + tile.group), k / 16, step * 4);
      mma_nvfp4(tile.sums + 4 * j, a, b, a_scales, b_scales);
    }
  }
}
#endif
