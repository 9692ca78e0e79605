// The bandwidth and peak-rate probes of `met device measure`. Launch blocks of 128 threads.
// Each thread writes one result, so that the compiler keeps the work and a test can count it.
#include "ptx.cuh"
#include "ptx_burst.cuh"

extern "C" __global__ void read_bandwidth(uint32_t* sums, const uint4* data, size_t count) {
  const size_t thread = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  uint32_t sum = 0;
#pragma unroll 4
  for (size_t i = thread; i < count; i += size_t(gridDim.x) * blockDim.x) {
    const uint4 value = data[i];
    sum += value.x + value.y + value.z + value.w;
  }
  sums[thread] = sum;
}

// Every operand is `ones`, a word of the format's 1.0, so the results add up to the multiplies
// done. Each chain starts from its own number, or the compiler could merge the chains.
constexpr int kChains = 8;

template <int kCount>
struct Sums {
  float values[kCount];

  __device__ Sums() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = i;
  }

  __device__ void write(float* results) const {
    float total = 0.0f;
#pragma unroll
    for (int i = 0; i < kCount; ++i) total += values[i] - i;
    results[blockIdx.x * blockDim.x + threadIdx.x] = total;
  }
};

#define MET_MMA_PROBE(name, mma, ...)                                          \
  extern "C" __global__ void name(float* results, uint32_t ones, int rounds) { \
    const uint32_t operand[4] = {ones, ones, ones, ones};                      \
    Sums<kChains * 4> sums;                                                    \
    for (int round = 0; round < rounds; ++round) {                             \
      _Pragma("unroll") for (int i = 0; i < kChains; ++i) {                    \
        mma(sums.values + 4 * i, operand, __VA_ARGS__);                        \
      }                                                                        \
    }                                                                          \
    sums.write(results);                                                       \
  }

MET_MMA_PROBE(peak_mma_fp16, mma_fp16, operand)

#ifndef MET_NO_BF16_MMA
MET_MMA_PROBE(peak_mma_bf16, mma_bf16, operand)
#endif

#ifndef MET_NO_FP8_MMA
MET_MMA_PROBE(peak_mma_fp8, mma_fp8, operand)
#endif

#ifndef MET_NO_FP4_MMA
constexpr uint32_t kUnitScales = 0x38383838;
MET_MMA_PROBE(peak_mma_nvfp4, mma_nvfp4, operand, kUnitScales, kUnitScales)
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define MET_WGMMA_PROBE(name, burst)                                           \
  extern "C" __global__ void name(float* results, uint32_t ones, int rounds) { \
    __shared__ __align__(128) uint32_t tile[128 * 8];                          \
    for (int i = threadIdx.x; i < 128 * 8; i += blockDim.x) tile[i] = ones;    \
    publish_tile();                                                            \
    __syncthreads();                                                           \
    Sums<64> sums;                                                             \
    for (int round = 0; round < rounds; ++round) {                             \
      burst(sums.values, describe_tile(tile));                                 \
    }                                                                          \
    sums.write(results);                                                       \
  }

MET_WGMMA_PROBE(peak_wgmma_bf16, wgmma_burst_bf16)
MET_WGMMA_PROBE(peak_wgmma_fp8, wgmma_burst_fp8)
#endif
