#include "multiply.cuh"

#ifndef MET_NO_BF16_MMA
extern "C" __global__ void bf16_gemm(bf16* y, const bf16* x, const bf16* w, const bf16* bias, int m,
                                     int n, int k) {
  Tile tile = whole_tile(m, n);
  multiply_bf16(tile, x, w, k);
  store(tile, y, bias, 1.0f);
}
#endif
