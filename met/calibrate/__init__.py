"""Fit the kernel and serving models to measurements, and score them."""
