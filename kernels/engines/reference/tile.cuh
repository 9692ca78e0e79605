// The tiling that every GEMM here shares: y[m][n] = x[m][k] * w[n][k] + bias[n].
//
// A warp holds 16 outputs (the MMA's A rows) of 32 tokens (four B tiles of 8). Launch 128 threads
// on a grid of (m / 32, n / 64), or (m / 32, n / 16) for a split tile, rounded up.
// One MMA step reads 32 bytes of each row, whatever the format.
#pragma once

#include "numbers.cuh"

constexpr int kWarps = 4, kWarpOutputs = 16, kTokens = 32, kTokenTiles = 4, kStepBytes = 32;

struct Tile {
  int m, n;
  int first_token, first_output;
  int first_step, stride;  // this warp's share of k
  int group, place;        // PTX's groupID and threadID_in_group
  float sums[kTokenTiles * 4];

  // Loads past an edge are clamped to it; `store` drops their results.
  __device__ size_t output(int row) const { return min(first_output + row, n - 1); }
  __device__ size_t token(int column) const { return min(first_token + column, m - 1); }
  __device__ int row_of(int sum) const { return group + (sum & 2) * 4; }
  __device__ int column_of(int sum) const { return sum / 4 * 8 + place * 2 + (sum & 1); }
};

// Each warp has outputs of its own, and all of k.
__device__ inline Tile whole_tile(int m, int n) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_output = (blockIdx.y * kWarps + warp) * kWarpOutputs;
  return {m, n, int(blockIdx.x) * kTokens, first_output, 0, 1, lane / 4, lane % 4, {}};
}

// The warps share outputs and take turns along k: four times the blocks, for a narrow matrix.
__device__ inline Tile split_tile(int m, int n) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_output = blockIdx.y * kWarpOutputs;
  return {m, n, int(blockIdx.x) * kTokens, first_output, warp, kWarps, lane / 4, lane % 4, {}};
}

__device__ inline uint32_t word_at(const void* matrix, size_t row, int row_bytes, int byte) {
  return *reinterpret_cast<const uint32_t*>(static_cast<const uint8_t*>(matrix) + row * row_bytes +
                                            byte);
}

__device__ inline void load_weights(uint32_t* a, const Tile& tile, const void* w, int row_bytes,
                                    int step) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int byte = step * kStepBytes + i / 2 * 16 + tile.place * 4;
    a[i] = word_at(w, tile.output(tile.group + i % 2 * 8), row_bytes, byte);
  }
}

__device__ inline void load_tokens(uint32_t* b, const Tile& tile, const void* x, int row_bytes,
                                   int step, int token_tile) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int byte = step * kStepBytes + i * 16 + tile.place * 4;
    b[i] = word_at(x, tile.token(token_tile * 8 + tile.group), row_bytes, byte);
  }
}

// `bias` may be null.
__device__ inline void store(const Tile& tile, bf16* y, const bf16* bias, float scale) {
#pragma unroll
  for (int i = 0; i < kTokenTiles * 4; ++i) {
    const int output = tile.first_output + tile.row_of(i);
    const int token = tile.first_token + tile.column_of(i);
    if (output < tile.n && token < tile.m) {
      const float offset = bias ? from_bf16(bias[output]) : 0.0f;
      y[size_t(token) * tile.n + output] = to_bf16(tile.sums[i] * scale + offset);
    }
  }
}

// Adds up the warps' shares of a split tile, in a fixed order.
__device__ inline void store_split(Tile& tile, bf16* y, const bf16* bias, float scale) {
  __shared__ float shares[kTokenTiles * 4][kWarps * 32];
#pragma unroll
  for (int i = 0; i < kTokenTiles * 4; ++i) shares[i][threadIdx.x] = tile.sums[i];
  __syncthreads();
  if (threadIdx.x >= 32) return;
#pragma unroll
  for (int i = 0; i < kTokenTiles * 4; ++i) {
    for (int warp = 1; warp < kWarps; ++warp) tile.sums[i] += shares[i][warp * 32 + threadIdx.x];
  }
  store(tile, y, bias, scale);
}
