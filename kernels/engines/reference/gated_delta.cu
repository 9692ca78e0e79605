// One decode step of the gated delta rule, for heads of 128 and an FP32 state.
// Launch 128 threads on a grid of (sequences, value heads). A thread owns one column of a state.
#include "numbers.cuh"

constexpr int kHead = 128;

// q and k are [sequences][key_heads][128], and v and out [sequences][value heads][128].
// `gates` is [sequences][value heads][2]: the log of the decay, and the write strength beta.
// `states` is [slots][value heads][key 128][value 128].
__device__ inline void step_state(bf16* out, float* states, const bf16* q, const bf16* k,
                                  const bf16* v, const float* gates, int key_heads, int slot) {
  __shared__ float query[kHead], key[kHead];
  const int column = threadIdx.x, heads = gridDim.y;
  const size_t head = size_t(blockIdx.x) * heads + blockIdx.y;
  const size_t key_head = size_t(blockIdx.x) * key_heads + blockIdx.y / (heads / key_heads);
  query[column] = from_bf16(q[key_head * kHead + column]);
  key[column] = from_bf16(k[key_head * kHead + column]);
  __syncthreads();

  float* state = states + (size_t(slot) * heads + blockIdx.y) * kHead * kHead + column;
  const float decay = expf(gates[head * 2]), beta = gates[head * 2 + 1];
  float recalled = 0.0f, query_squares = 1e-6f, key_squares = 1e-6f;
#pragma unroll 8
  for (int i = 0; i < kHead; ++i) {
    recalled += state[i * kHead] * decay * key[i];
    query_squares += query[i] * query[i];
    key_squares += key[i] * key[i];
  }
  const float key_norm = sqrtf(key_squares);
  const float delta = (from_bf16(v[head * kHead + column]) - recalled / key_norm) * beta / key_norm;
  float answer = 0.0f;
#pragma unroll 8
  for (int i = 0; i < kHead; ++i) {
    const float updated = state[i * kHead] * decay + key[i] * delta;
    state[i * kHead] = updated;
    answer += updated * query[i];
  }
  out[head * kHead + column] = to_bf16(answer / sqrtf(query_squares * kHead));
}

// The batch's states lie side by side, from `first_slot`.
extern "C" __global__ void gated_delta_step(bf16* out, float* states, const bf16* q, const bf16* k,
                                            const bf16* v, const float* gates, int key_heads,
                                            int first_slot) {
  step_state(out, states, q, k, v, gates, key_heads, first_slot + blockIdx.x);
}

// The batch's states are scattered, and `slots` says where.
extern "C" __global__ void gated_delta_step_gather(bf16* out, float* states, const bf16* q,
                                                   const bf16* k, const bf16* v, const float* gates,
                                                   int key_heads, const int* slots) {
  step_state(out, states, q, k, v, gates, key_heads, slots[blockIdx.x]);
}
