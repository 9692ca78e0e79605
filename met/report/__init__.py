"""Render results. Computes nothing."""
