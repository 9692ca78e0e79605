"""Schedule an instruction stream on clocks, and read kernel IR."""
