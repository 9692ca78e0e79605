"""`met kernels`: check a kernel tree, and scan CUDA sources."""
