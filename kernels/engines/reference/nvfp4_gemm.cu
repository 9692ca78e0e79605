// NVFP4 weights times NVFP4 activations, on the block-scale MMA of sm_120 and sm_121.
#include "multiply.cuh"
#include "quantise.cuh"

#ifndef MET_NO_FP4_MMA
// Launch a thread for each of the m * padded_k / 16 groups.
extern "C" __global__ void nvfp4_quantise_rows(uint8_t* packed, uint8_t* scales, const bf16* x,
                                               int m, int k, int padded_k, float global_scale) {
  const size_t group = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (group >= size_t(m) * (padded_k / 16)) return;
  float values[16];
  scales[group] = scale_group(values, x, group, k, padded_k, global_scale);
  for (int i = 0; i < 8; ++i) {
    packed[group * 8 + i] = to_e2m1_pair(values[2 * i], values[2 * i + 1]);
  }
}

// `alpha` undoes the global scales of both operands.
extern "C" __global__ void nvfp4_mma_gemm(bf16* y, const uint8_t* x, const uint8_t* x_scales,
                                          const uint8_t* w, const uint8_t* w_scales,
                                          const bf16* bias, int m, int n, int k, float alpha) {
  Tile tile = whole_tile(m, n);
  multiply_nvfp4(tile, x, x_scales, w, w_scales, k);
  store(tile, y, bias, alpha);
}
#endif
