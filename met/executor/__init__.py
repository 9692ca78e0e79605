"""Run a circuit on a modelled device, with diagnostics."""
