// The inline PTX of the GEMMs, each behind the guard of its instruction.
// The tests replace this header with a model of the instructions that runs on a CPU.
#ifndef MET_PTX_CUH
#define MET_PTX_CUH

#include <stdint.h>

#define MET_ACCUMULATORS(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MET_FRAGMENTS(a, b) "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])

__device__ inline void mma_fp16(float* d, const uint32_t* a, const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : MET_ACCUMULATORS(d, 0)
      : "r"(a[0]), "r"(a[1]), "r"(b[0]));
}

#ifndef MET_NO_BF16_MMA
__device__ inline void mma_bf16(float* d, const uint32_t* a, const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : MET_ACCUMULATORS(d, 0)
      : MET_FRAGMENTS(a, b));
}
#endif

#ifndef MET_NO_FP8_MMA
__device__ inline void mma_fp8(float* d, const uint32_t* a, const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : MET_ACCUMULATORS(d, 0)
      : MET_FRAGMENTS(a, b));
}

// Rounds to nearest even, and saturates at 448.
__device__ inline uint8_t to_e4m3(float value) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return pair & 0xff;
}
#endif

#ifndef MET_NO_FP4_MMA
// Each scale word holds the four E4M3 scales of one row's 64 elements.
__device__ inline void mma_nvfp4(float* d, const uint32_t* a, const uint32_t* b, uint32_t a_scales,
                                 uint32_t b_scales) {
  asm volatile(
      "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X"
      ".f32.e2m1.e2m1.f32.ue4m3 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {0, 0}, %11, {0, 0};"
      : MET_ACCUMULATORS(d, 0)
      : MET_FRAGMENTS(a, b), "r"(a_scales), "r"(b_scales));
}

// PTX puts its first operand in the upper four bits.
__device__ inline uint8_t to_e2m1_pair(float low, float high) {
  uint32_t word;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %2, %1;"
      "  mov.b32 %0, {pair, pair, pair, pair}; }"
      : "=r"(word)
      : "f"(low), "f"(high));
  return word & 0xff;
}
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Describes a tile of 32-byte rows in shared memory, stored as [row / 8][half][row % 8][16 bytes].
__device__ inline uint64_t describe_tile(const void* tile) {
  constexpr uint64_t kHalfBytes = 128, kEightRowsBytes = 256;
  const uint64_t address = __cvta_generic_to_shared(tile) & 0x3ffff;
  return address >> 4 | (kHalfBytes >> 4) << 16 | (kEightRowsBytes >> 4) << 32;
}

// Makes this thread's writes to shared memory visible to wgmma.
__device__ inline void publish_tile() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// d = a * b, for 64 rows of `a` across the block's four warps and 32 rows of `b`.
__device__ inline void wgmma_fp8(float* d, const uint32_t* a, uint64_t b) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, 0, 0; wgmma.fence.sync.aligned;"
      "  wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 "
      "  {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, add, 1, 1;"
      "  wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"
      : MET_ACCUMULATORS(d, 0), MET_ACCUMULATORS(d, 4), MET_ACCUMULATORS(d, 8),
        MET_ACCUMULATORS(d, 12)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
      : "memory");
}
#endif

#endif
