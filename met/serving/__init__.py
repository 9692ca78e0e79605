"""Model continuous batching, and search over deployments."""
