// The NVFP4 GEMM on Hopper's FP8 units. It takes the same operands as nvfp4_gemm.cu.
//
// Every E2M1 value is exact in E4M3. A group's dot product is a multiple of 0.25 up to 576, which
// takes 12 bits, so wgmma's short FP8 accumulator holds it exactly. Scales are applied in FP32.
// This is wgmma because ptxas turns an E4M3 mma.sync into FP16 instructions on sm_90.
#include "quantise.cuh"
#include "tile.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Hopper cannot convert to E2M1, so this rounds by comparison, to the same codes.
extern "C" __global__ void nvfp4_quantise_rows_by_comparison(uint8_t* packed, uint8_t* scales,
                                                             const bf16* x, int m, int k,
                                                             int padded_k, float global_scale) {
  const size_t group = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (group >= size_t(m) * (padded_k / 16)) return;
  float values[16];
  scales[group] = scale_group(values, x, group, k, padded_k, global_scale);
  for (int i = 0; i < 8; ++i) {
    packed[group * 8 + i] = to_e2m1(values[2 * i]) | to_e2m1(values[2 * i + 1]) << 4;
  }
}

// Widens two groups of each of the tile's tokens into the layout that `describe_tile` names.
__device__ inline void stage_tokens(uint32_t* staged, const Tile& tile, const uint8_t* x, int k,
                                    int first_group) {
  const int token = threadIdx.x / 4, eighth = threadIdx.x % 4;
  const uint32_t nibbles = word_at(x, tile.token(token), k / 2, first_group * 8 + eighth * 4);
  const int word = token / 8 * 64 + eighth / 2 * 32 + token % 8 * 4 + eighth % 2 * 2;
  staged[word] = e2m1_to_e4m3(nibbles);
  staged[word + 1] = e2m1_to_e4m3(nibbles >> 16);
  publish_tile();
}

extern "C" __global__ void nvfp4_via_fp8_gemm(bf16* y, const uint8_t* x, const uint8_t* x_scales,
                                              const uint8_t* w, const uint8_t* w_scales,
                                              const bf16* bias, int m, int n, int k, float alpha) {
  __shared__ __align__(128) uint32_t staged[kTokens * 8];
  Tile tile = whole_tile(m, n);
  const int groups = k / 16;
  for (int first_group = 0; first_group < groups; first_group += 2) {
    stage_tokens(staged, tile, x, k, first_group);
    __syncthreads();
    // One product spans two groups, so each takes a turn with the other's weights at zero.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int group = first_group + half;
      uint32_t a[4] = {};
      for (int i = 0; i < 2; ++i) {
        const uint32_t nibbles =
            word_at(w, tile.output(tile.group + i * 8), k / 2, group * 8 + tile.place / 2 * 4);
        a[half * 2 + i] = e2m1_to_e4m3(nibbles >> tile.place % 2 * 16);
      }
      float dots[kTokenTiles * 4] = {};
      wgmma_fp8(dots, a, describe_tile(staged));
#pragma unroll
      for (int i = 0; i < kTokenTiles * 4; ++i) {
        const uint8_t w_scale = w_scales[tile.output(tile.row_of(i)) * groups + group];
        const uint8_t x_scale = x_scales[tile.token(tile.column_of(i)) * groups + group];
        tile.sums[i] += dots[i] * (from_e4m3_scale(w_scale) * from_e4m3_scale(x_scale));
      }
    }
    __syncthreads();
  }
  store(tile, y, bias, alpha);
}
#endif
