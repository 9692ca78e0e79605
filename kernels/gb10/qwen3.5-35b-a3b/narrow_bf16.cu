// The router, shared expert and output projections have at most 32 whole tiles, for 48 SMs.
#include "../../engines/reference/multiply.cuh"

#ifndef MET_NO_BF16_MMA
extern "C" __global__ void bf16_gemm_split_k(bf16* y, const bf16* x, const bf16* w,
                                             const bf16* bias, int m, int n, int k) {
  Tile tile = split_tile(m, n);
  multiply_bf16(tile, x, w, k);
  store_split(tile, y, bias, 1.0f);
}
#endif
