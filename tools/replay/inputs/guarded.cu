__global__ void everywhere(float* out) { out[threadIdx.x] = 1.0f; }

__global__ void hopper_only(float* out) {
#if __CUDA_ARCH__ >= 900
  out[threadIdx.x] = 2.0f;
#endif
}

#ifdef ENABLE_FP8
__global__ void opted_in(float* out) { out[threadIdx.x] = 3.0f; }
#endif
