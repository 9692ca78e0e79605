"""Find the kernel tree and overlay it on the built-in one."""
