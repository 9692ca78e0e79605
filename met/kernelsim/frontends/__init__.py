"""Read a compiler dump, and lower it to a `KernelIr`."""
