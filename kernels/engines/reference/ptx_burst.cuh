// The inline PTX of Hopper's peak-rate probes. The tests replace it as they do ptx.cuh.
#ifndef MET_PTX_BURST_CUH
#define MET_PTX_BURST_CUH

#include "ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define MET_SIXTEEN(d, i) \
  MET_ACCUMULATORS(d, i), MET_ACCUMULATORS(d, i + 4), MET_ACCUMULATORS(d, i + 8), \
      MET_ACCUMULATORS(d, i + 12)
#define MET_FOUR_TIMES(text) text text text text
// Sixteen m64n128 products of a tile with itself, then a wait.
#define MET_WGMMA_BURST(shape, tail, d, tile)                                                   \
  asm volatile("{ .reg .pred add; setp.eq.b32 add, 0, 0; wgmma.fence.sync.aligned;"             \
               MET_FOUR_TIMES(MET_FOUR_TIMES(                                                   \
                   "wgmma.mma_async.sync.aligned." shape " "                                    \
                   "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                    \
                   "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"           \
                   "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"           \
                   "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "         \
                   "%64, %64, add, " tail ";"))                                                 \
               "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"            \
               : MET_SIXTEEN(d, 0), MET_SIXTEEN(d, 16), MET_SIXTEEN(d, 32), MET_SIXTEEN(d, 48)  \
               : "l"(tile)                                                                      \
               : "memory")

__device__ inline void wgmma_burst_bf16(float* d, uint64_t tile) {
  MET_WGMMA_BURST("m64n128k16.f32.bf16.bf16", "1, 1, 0, 0", d, tile);
}

__device__ inline void wgmma_burst_fp8(float* d, uint64_t tile) {
  MET_WGMMA_BURST("m64n128k32.f32.e4m3.e4m3", "1, 1", d, tile);
}
#endif

#endif
