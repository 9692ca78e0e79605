"""vLLM's real scheduler as an oracle for the request simulator."""
