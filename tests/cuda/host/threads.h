// Enough of CUDA to run a kernel's source on a CPU. A block's threads are fibers, taken in turn.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

using std::min;
struct Index { unsigned x, y; };
struct uint4 { uint32_t x, y, z, w; };
constexpr unsigned kThreads = 128;
inline Index threadIdx, blockIdx, gridDim, blockDim = {kThreads, 1};

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }

inline ucontext_t scheduler, fibers[kThreads];

struct Barrier {
  unsigned arrived = 0, round = 0;

  void wait(unsigned threads) {
    const unsigned mine = round;
    if (++arrived == threads) arrived = 0, ++round;
    while (round == mine) swapcontext(&fibers[threadIdx.x], &scheduler);
  }
};
inline Barrier block_barrier, warp_barriers[kThreads / 32];

inline void __syncthreads() { block_barrier.wait(kThreads); }
inline void __syncwarp() { warp_barriers[threadIdx.x / 32].wait(32); }

inline void run_block(const std::function<void()>& kernel) {
  constexpr size_t kStackBytes = 1 << 16;
  static std::vector<char> stacks(kThreads * kStackBytes);
  static const std::function<void()>* running;
  static bool done[kThreads];
  running = &kernel;
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    done[thread] = false;
    getcontext(&fibers[thread]);
    fibers[thread].uc_stack = {&stacks[thread * kStackBytes], 0, kStackBytes};
    fibers[thread].uc_link = &scheduler;
    makecontext(&fibers[thread], [] { (*running)(), done[threadIdx.x] = true; }, 0);
  }
  while (std::count(done, done + kThreads, false)) {
    for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) {
      if (!done[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
    }
  }
}
