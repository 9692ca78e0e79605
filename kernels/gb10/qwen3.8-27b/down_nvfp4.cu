// The down projection is 5120 by 17408: 80 long whole tiles, which 48 SMs cannot share evenly.
#include "../../engines/reference/multiply.cuh"

#ifndef MET_NO_FP4_MMA
extern "C" __global__ void nvfp4_mma_gemm_split_k(bf16* y, const uint8_t* x,
                                                  const uint8_t* x_scales, const uint8_t* w,
                                                  const uint8_t* w_scales, const bf16* bias, int m,
                                                  int n, int k, float alpha) {
  Tile tile = split_tile(m, n);
  multiply_nvfp4(tile, x, x_scales, w, w_scales, k);
  store_split(tile, y, bias, alpha);
}
#endif
