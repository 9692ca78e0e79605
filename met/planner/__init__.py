"""Choose kernels, fit memory and digest the choices. Knows no time."""
