// E4M3 weights times E4M3 activations, with FP32 scales.
#include "multiply.cuh"

#ifndef MET_NO_FP8_MMA
// k is a multiple of 32. A stride is 1 for a scale per token or channel, and 0 for one per tensor.
extern "C" __global__ void fp8_gemm(bf16* y, const uint8_t* x, const float* x_scales,
                                    const uint8_t* w, const float* w_scales, const bf16* bias,
                                    int m, int n, int k, int x_scale_stride, int w_scale_stride) {
  Tile tile = whole_tile(m, n);
  for (int step = 0; step < k / 32; ++step) step_fp8(tile.sums, tile, x, w, k, step);
#pragma unroll
  for (int i = 0; i < kTokenTiles * 4; ++i) {
    tile.sums[i] *= x_scales[tile.token(tile.column_of(i)) * x_scale_stride] *
                    w_scales[tile.output(tile.row_of(i)) * w_scale_stride];
  }
  store(tile, y, bias, 1.0f);
}

extern "C" __global__ void fp8_block_gemm(bf16* y, const uint8_t* x, const float* x_scales,
                                          const uint8_t* w, const float* w_scales, const bf16* bias,
                                          int m, int n, int k) {
  Tile tile = whole_tile(m, n);
  multiply_fp8_block(tile, x, x_scales, w, w_scales, k);
  store(tile, y, bias, 1.0f);
}
#endif
