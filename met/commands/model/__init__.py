"""`met model`: list, show and pin checkpoints."""
