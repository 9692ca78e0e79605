"""vLLM's own parser, checks and cache sizing, on a GPU that is not there."""
