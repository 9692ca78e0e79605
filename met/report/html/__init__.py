"""Self-contained pages: one module for each, and the pieces that they share."""
