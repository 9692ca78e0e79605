"""Deployment files as launches, and launches as deployment files. Nothing here is ever run."""
