"""Generate kernels/cuda/instructions.toml by asking ptxas and nvcc."""
