"""Find which kernels a CUDA source holds for a class, and ask the compiler."""
