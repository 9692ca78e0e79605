// The shared expert and the output projections have at most 32 whole tiles, for 48 SMs.
#include "../../engines/reference/multiply.cuh"

#ifndef MET_NO_FP8_MMA
extern "C" __global__ void fp8_block_gemm_split_k(bf16* y, const uint8_t* x, const float* x_scales,
                                                  const uint8_t* w, const float* w_scales,
                                                  const bf16* bias, int m, int n, int k) {
  Tile tile = split_tile(m, n);
  multiply_fp8_block(tile, x, x_scales, w, w_scales, k);
  store_split(tile, y, bias, 1.0f);
}
#endif
