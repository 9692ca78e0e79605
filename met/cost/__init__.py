"""Price kernels: their roofline, their fitted time and the conformal bound on it."""
