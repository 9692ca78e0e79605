"""Read an engine's flags, variables and architectures from its wheel, without running it."""
