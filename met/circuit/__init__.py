"""Build a model's op graph from shared blocks, and shard it."""
