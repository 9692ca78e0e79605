"""Read an engine's kernels, rules and guards, and say what a class can run."""
