"""Read what was measured: timing tables and benchmark results."""
