"""The `kernels` command: its flags, its record and its text."""
